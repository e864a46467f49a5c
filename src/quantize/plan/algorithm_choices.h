// Which algorithms have a meaning for a layer, and which are worth trying on it.
#pragma once

#include "quantize/plan/annotate.h"

namespace bitwright {

/// Sets `algorithms`, less those that have no meaning for the layer and its formats, and the observer that
/// clipping implies.
void use_algorithms(Annotation& annotation, const Algorithms& algorithms);

struct AlgorithmTrial {
  Algorithms algorithms;
  double fixed_work = 0;    ///< in the time of as many multiply-adds of a float GEMM
  double work_per_row = 0;  ///< for each token or output pixel of the samples
  /// Smoothing costs a Mul where it cannot be folded. Like GPTQ, it unties a weight that layers share.
  bool may_add_a_step = false;
};

/// The sets that are worth trying on a layer with these formats, the cheapest first.
std::vector<AlgorithmTrial> algorithms_to_try(const Annotation& annotation);

}  // namespace bitwright
