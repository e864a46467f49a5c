// Choosing one weight's codes, and the correction of its layer's bias.
#pragma once

#include "ops/packed_matrix.h"
#include "quantize/algorithms/statistics.h"
#include "quantize/plan/algorithm_settings.h"

namespace bitwright {

/// What is known of the input of a linear layer or a convolution.
struct InputEvidence {
  const LayerInputView& view;
  InputStatistics statistics;
  std::optional<Constant> products;  ///< for GPTQ
  /// Empty, or for each channel what smoothing has divided it by since these were gathered.
  std::span<const float> factors;
};

/// The parts of the packed `matrix`, by `PackedPart` and without those that the format lacks. `matrix` is
/// finite and laid out as a file holds it. `evidence` is null if `algorithms` need no statistics.
std::vector<Tensor> choose_codes(const Format& format, const Constant& matrix, const Algorithms& algorithms,
                                 const InputEvidence* evidence, ThreadPool& pool);

/// Gives a matrix of this shape the parts from `choose_codes`.
PackedMatrix with_parts(const Format& format, const Constant& matrix, std::span<const Constant> parts);

/// float32 [outputs]: how much rounding `matrix` to `packed` takes from each output, on average.
/// `input_means` are by column, from before smoothing divided the channels by `factors`.
Tensor lost_means(const Constant& matrix, const PackedMatrix& packed, const LayerInputView& view,
                  const Tensor& input_means, std::span<const float> factors);

/// The most that these hold at once, for a matrix of `weights` values. `depth` is 0 without GPTQ.
std::size_t rounding_bytes(Index weights, Index depth, Index groups, int threads);

}  // namespace bitwright
