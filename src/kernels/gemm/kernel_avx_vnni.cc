#ifdef __x86_64__

#include <hwy/base.h>
#include <immintrin.h>

#include "kernels/gemm/kernel.h"

HWY_PUSH_ATTRIBUTES("avx2,avxvnni")
#include "kernels/gemm/tile.h"

namespace bitwright {
namespace {

using Ints = Lanes<std::int32_t, 8>;

__m256i raw(Ints lanes) { return reinterpret_cast<__m256i>(lanes); }

// Twelve sums cover two instructions a cycle that take five cycles each.
struct ByteDot {
  using Vector = Ints;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 2;
  static Ints add(Ints sums, Ints left, Ints right) {
    return reinterpret_cast<Ints>(_mm256_dpbusd_avx_epi32(raw(sums), raw(left), raw(right)));
  }
};

struct WordDot {
  using Vector = Ints;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 2;
  static Ints add(Ints sums, Ints left, Ints right) {
    return reinterpret_cast<Ints>(_mm256_dpwssd_avx_epi32(raw(sums), raw(left), raw(right)));
  }
};

constexpr GemmKernel kKernels[] = {
    Tiles<ByteDot>::kernel("avx-vnni int8", Isa::avx_vnni, Lane::u8i8x4),
    Tiles<WordDot>::kernel("avx-vnni int16", Isa::avx_vnni, Lane::i16x2),
};

}  // namespace

extern constexpr std::span<const GemmKernel> kAvxVnniKernels = kKernels;

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
