// The changes that the algorithms make to the float graph, which keep its annotations true.
#pragma once

#include "quantize/plan/annotate.h"

namespace bitwright {

/// A layer, and what has been multiplied into its weights.
struct TunedLayer {
  Annotation* annotation;
  std::vector<float> input_factors = {};   ///< by channel, or none
  std::vector<float> output_factors = {};  ///< by output, or none
};

/// Divides the input of each layer that has `input_factors` by them, and multiplies its weights. Where that
/// is exact, whatever computes the input does the division, which may give a layer `output_factors`.
/// Otherwise it is a Mul. Every value that changes gets a new name. `layers` are all those of `annotations`.
void apply_smoothing(Graph& graph, Annotations& annotations, std::span<TunedLayer> layers);

/// What the layer's input is multiplied by, to divide its channels by `factors`.
Tensor input_multipliers(const Layer& layer, std::span<const float> factors);

/// Adds float32 [outputs] to the bias of a linear layer or a convolution, which gets one if it has none.
void add_to_bias(Editor& editor, Layer& layer, const Tensor& terms);

}  // namespace bitwright
