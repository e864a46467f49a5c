// Convolution of codes without an unfolded copy. For a block of output pixels, a table holds the address of
// the input pixel under each tap, or that of a pixel of padding, and the tiles read through it. Only pixels
// of a few channels, such as a first layer's, are gathered.
#pragma once

#include "kernels/conv/byte_tiles.h"
#include "kernels/conv/filters.h"

namespace bitwright {

bool suits_direct(const FilterShape& shape, const ByteKernels& kernels);
/// The weights have no zero points.
std::unique_ptr<Filters> pack_direct_filters(QuantizedWeights weights, const FilterShape& shape,
                                             const ByteKernels& kernels);

}  // namespace bitwright
