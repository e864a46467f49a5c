// A layer's constant weights, as the model stores them, and packing them for the kernels.
#pragma once

#include "kernels/conv/filters.h"
#include "ops/op.h"

namespace bitwright {

enum class LayerKind : std::uint8_t { linear, conv, conv_transpose };

struct LayerWeights {
  /// float32, or integer codes of up to 8 bits. A linear layer's are a matrix; a convolution's have ONNX's
  /// layout.
  Constant values;
  /// The axis of a linear layer's matrix that runs over its outputs.
  Index output_axis = 0;
  /// For codes: one scale, or one for each output, or with `block` a matrix laid out as the values are.
  /// A linear layer's float32 values may have one, or one for each output, too.
  std::optional<Constant> scales = {};
  std::optional<Constant> zero_points = {};  ///< of the codes' type; one, or shaped as the scales
  Index block = 0;                           ///< how many values along the summed axis share a scale
};

/// Throws if the weights do not suit the kind of layer or the number of groups.
FilterShape filter_shape(LayerKind kind, const Shape& weights, Index output_axis, Index groups);

/// Whether the codes of a linear layer or a convolution can be multiplied as integers. This may load them.
bool suits_integer_kernels(LayerKind kind, const LayerWeights& weights, const FilterShape& shape);

std::unique_ptr<Filters> pack_layer_weights(LayerKind kind, const LayerWeights& weights,
                                            const FilterShape& shape, LeftType left);

}  // namespace bitwright
