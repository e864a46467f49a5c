// Arrays of float32, bfloat16 or float16, as the functions on arrays take and return them.
#pragma once

#include <string_view>

#include "base/shape.h"

namespace bitwright {

/// Throws unless `dtype` is one of the three. The message names `what`.
void require_float_type(DType dtype, std::string_view what);

void widen_floats(DType dtype, const std::byte* elements, float* values, Index n);
/// Rounds to nearest, with ties to even.
void narrow_floats(DType dtype, const float* values, std::byte* elements, Index n);
/// The tensor itself if it has that type already.
Tensor converted_floats(const Tensor& tensor, DType dtype);

/// Larger blocks are not recycled, which bounds what an idle thread holds on to.
inline constexpr std::size_t kMostRecycledBytes = std::size_t{64} << 20;

/// Unset elements, in memory that this thread's earlier results have let go, if there is any.
Tensor recycled_tensor(DType dtype, const Shape& shape);

}  // namespace bitwright
