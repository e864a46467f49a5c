// The step before a split linear layer.
#pragma once

#include "ops/op.h"

namespace bitwright {

/// Turns each run along the last axis into [hi | hi | lo | 1 | 0...]; see `split_width`.
/// Attribute: `depth`, the size that the axis must have.
std::unique_ptr<Op> make_split_operand(Attributes& attributes);

/// The matrix that the operand is multiplied by, [outputs, w_hi | w_lo | w_hi | bias | 0...], from float32
/// weights [outputs, depth] and a bias [outputs].
Tensor split_weights(const Tensor& weights, const Tensor& bias);

}  // namespace bitwright
