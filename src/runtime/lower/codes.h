// Reading QuantizeLinear and DequantizeLinear, for the passes that rewrite them.
#pragma once

#include "runtime/lower/passes.h"

namespace bitwright {

/// The node's scale, if it is one float32 constant whose reciprocal is finite, since the kernels multiply by
/// it.
std::optional<float> scale_of(const Editor& editor, const Node& node);

/// The type of the node's codes; undefined unless it has one constant zero point, or none.
DType code_type(const Editor& editor, const Node& node, const KnownTypes& types);

/// Whether a bias with this scale is in the units of the integer sums, to within its writer's rounding.
bool is_scale_of_sums(float scale, float input_scale, float weight_scale);

/// The scaling of a DequantizeLinear, if it is one constant, with int16 codes.
std::optional<Scaling> word_scaling(const Editor& editor, const Node& node);

/// The int32 codes behind `value`, if they can join the layer's integer sums as its bias.
std::optional<Constant> integer_bias(const Editor& editor, const std::string& value, const LayerSpec& spec);

}  // namespace bitwright
