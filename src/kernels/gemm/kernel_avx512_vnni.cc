#ifdef __x86_64__

#include <hwy/base.h>
#include <immintrin.h>

#include "kernels/gemm/kernel.h"

HWY_PUSH_ATTRIBUTES("avx512f,avx512bw,avx512vnni")
#include "kernels/gemm/tile.h"

namespace bitwright {
namespace {

using Ints = Lanes<std::int32_t, 16>;

__m512i raw(Ints lanes) { return reinterpret_cast<__m512i>(lanes); }

struct ByteDot {
  using Vector = Ints;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;
  static Ints add(Ints sums, Ints left, Ints right) {
    return reinterpret_cast<Ints>(_mm512_dpbusd_epi32(raw(sums), raw(left), raw(right)));
  }
};

struct WordDot {
  using Vector = Ints;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;
  static Ints add(Ints sums, Ints left, Ints right) {
    return reinterpret_cast<Ints>(_mm512_dpwssd_epi32(raw(sums), raw(left), raw(right)));
  }
};

constexpr GemmKernel kKernels[] = {
    Tiles<ByteDot>::kernel("avx512-vnni int8", Isa::avx512_vnni, Lane::u8i8x4),
    Tiles<WordDot>::kernel("avx512-vnni int16", Isa::avx512_vnni, Lane::i16x2),
};

}  // namespace

extern constexpr std::span<const GemmKernel> kAvx512VnniKernels = kKernels;

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
