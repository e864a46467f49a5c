#include "kernels/gemm/nibble_tile.h"

namespace bitwright {

extern constexpr GemmKernel kPortableInt4 =
    NibbleTiles<PlainNibbleDot<4, 2, 2, true>>::kernel("portable int4", Isa::portable);

}  // namespace bitwright
