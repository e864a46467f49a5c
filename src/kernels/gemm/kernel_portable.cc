#include "kernels/gemm/plain_dots.h"

namespace bitwright {
namespace {

constexpr GemmKernel kKernels[] = {
    Tiles<PlainDot<Lane::f32, 4, 4, 2>>::float_kernel("portable f32", Isa::portable),
    Tiles<PlainDot<Lane::i16x2, 4, 4, 2>>::kernel("portable int16", Isa::portable, Lane::i16x2),
};

}  // namespace

extern constexpr std::span<const GemmKernel> kPortableKernels = kKernels;

}  // namespace bitwright
