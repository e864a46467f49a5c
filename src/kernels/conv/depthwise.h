// Convolutions whose groups are too narrow for a matrix product: depthwise ones, and those with a few
// channels in a group. Output channels lie in the lanes.
//
// For each vector of channels, the pixels under a tile of outputs are copied into the first-level cache as
// floats, with their padding. They are ordered so that every tap reads neighbouring vectors, whatever the
// strides and dilations, and one loop then serves every window. Codes go the same way: floats hold their sums
// exactly, and one FMA does the work of the two instructions that 16-bit lanes would need for two products.
#pragma once

#include "kernels/conv/filters.h"

namespace bitwright {

bool suits_depthwise(const FilterShape& shape);
std::unique_ptr<Filters> pack_depthwise_filters(RightMatrix<float> weights, const FilterShape& shape);
/// For a left operand of codes.
std::unique_ptr<Filters> pack_depthwise_filters(const QuantizedWeights& weights, const FilterShape& shape);

}  // namespace bitwright
