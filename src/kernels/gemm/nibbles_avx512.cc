#ifdef __x86_64__

#include <hwy/base.h>
#include <immintrin.h>

#include "kernels/gemm/nibbles.h"

HWY_PUSH_ATTRIBUTES("avx512f,avx512bw")
#include "kernels/gemm/nibble_tile.h"

namespace bitwright {
namespace {

// 19 instructions for a group of 32 values in 16 columns.
struct NibbleDot {
  using Ints = Lanes<std::int32_t, 16>;
  using Floats = Lanes<float, 16>;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 2;
  static constexpr int kFewRows = 4;
  static constexpr bool kHasShortSums = true;
  static constexpr int kLeftOffset = 0;

  static __m512i raw(Ints lanes) { return reinterpret_cast<__m512i>(lanes); }
  // The empty asm keeps GCC from gathering products first, and spilling them.
  static Ints in_order(__m512i sums) {
    asm volatile("" : "+v"(sums));
    return reinterpret_cast<Ints>(sums);
  }

  static Ints add(Ints sums, Ints left, Ints right) {
    return in_order(_mm512_add_epi16(raw(sums), _mm512_maddubs_epi16(raw(left), raw(right))));
  }
  static Ints widen(Ints sums) { return in_order(_mm512_madd_epi16(raw(sums), _mm512_set1_epi16(1))); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
};

}  // namespace

extern constexpr GemmKernel kAvx512Int4 = NibbleTiles<NibbleDot>::kernel("avx512 int4", Isa::avx512);

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
