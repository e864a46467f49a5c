// 3x3 convolution by Winograd's F(m x m, 3x3). A tile of m x m outputs takes (m + 2)^2 products for each pair
// of channels: 2.25 times fewer than the direct form for m = 2, and 4 times fewer for m = 4.
//
// Floats use m = 2 alone. It is about as accurate as the direct form, and no output is touched by an input
// outside its own window; m = 4 has neither property.
//
// Codes are widened to int16, and both sizes are exact. The weights' transform is scaled until it is whole,
// so the outputs come out as 4 or 576 times the sums. Those may overflow, but only wrap around, which keeps
// their low 32 bits. 576 is 9 * 64, and 9 has an inverse modulo 2^32, so 26 bits of each sum are recovered.
// Packing proves from the weights that no input can need more.
#pragma once

#include "kernels/conv/filters.h"

namespace bitwright {

/// These give null where another form would be faster, or where this one might not be exact.
std::unique_ptr<Filters> pack_winograd_filters(RightMatrix<float> weights, const FilterShape& shape);
/// For a left operand of codes.
std::unique_ptr<Filters> pack_winograd_filters(const QuantizedWeights& weights, const FilterShape& shape);

}  // namespace bitwright
