#ifdef __x86_64__

#include <hwy/base.h>
#include <immintrin.h>

#include "kernels/gemm/kernel.h"

HWY_PUSH_ATTRIBUTES("avx512f,avx512bw,avx512bf16")
#include "kernels/gemm/tile.h"

namespace bitwright {
namespace {

struct PairDot {
  using Vector = Lanes<float, 16>;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;
  static Vector add(Vector sums, Vector left, Vector right) {
    return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(left), reinterpret_cast<__m512bh>(right));
  }
};

constexpr GemmKernel kKernels[] = {
    Tiles<PairDot>::kernel("avx512 bf16", Isa::avx512_bf16, Lane::bf16x2),
};

}  // namespace

extern constexpr std::span<const GemmKernel> kAvx512Bf16Kernels = kKernels;

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
