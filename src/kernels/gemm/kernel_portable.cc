#include "kernels/gemm/plain_dots.h"

namespace bitwright {

extern constexpr GemmKernel kPortableF32 =
    Tiles<PlainDot<Lane::f32, 4, 4, 2>>::float_kernel("portable f32", Isa::portable);
extern constexpr GemmKernel kPortableInt16 =
    Tiles<PlainDot<Lane::i16x2, 4, 4, 2>>::kernel("portable int16", Isa::portable, Lane::i16x2);

}  // namespace bitwright
