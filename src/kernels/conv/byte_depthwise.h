// Depthwise convolution of codes on the dot product of bytes. For a run of output pixels, the input lines
// under it are interleaved four at a time, so that a lane holds one channel of four pixels that lie above one
// another. One instruction then takes four taps: a 3x3 window needs three.
#pragma once

#include "kernels/conv/byte_tiles.h"
#include "kernels/conv/filters.h"

namespace bitwright {

bool suits_byte_depthwise(const FilterShape& shape);
/// The weights have no zero points.
std::unique_ptr<Filters> pack_byte_depthwise_filters(const QuantizedWeights& weights,
                                                     const FilterShape& shape, const ByteKernels& kernels);

}  // namespace bitwright
