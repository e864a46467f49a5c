#ifdef __x86_64__

#include <hwy/base.h>
#include <immintrin.h>

#include "kernels/gemm/nibbles.h"

HWY_PUSH_ATTRIBUTES("avx2,fma")
#include "kernels/gemm/nibble_tile.h"

namespace bitwright {
namespace {

// 19 instructions for a group of 32 values in 8 columns.
struct NibbleDot {
  using Ints = Lanes<std::int32_t, 8>;
  using Floats = Lanes<float, 8>;
  static constexpr int kRows = 3;
  static constexpr int kVectors = 2;
  static constexpr int kFewRows = 2;
  static constexpr bool kHasShortSums = true;
  static constexpr int kLeftOffset = 0;

  static __m256i raw(Ints lanes) { return reinterpret_cast<__m256i>(lanes); }
  // The empty asm keeps GCC from gathering products first, and spilling them.
  static Ints in_order(__m256i sums) {
    asm volatile("" : "+x"(sums));
    return reinterpret_cast<Ints>(sums);
  }

  static Ints add(Ints sums, Ints left, Ints right) {
    return in_order(_mm256_add_epi16(raw(sums), _mm256_maddubs_epi16(raw(left), raw(right))));
  }
  static Ints widen(Ints sums) { return in_order(_mm256_madd_epi16(raw(sums), _mm256_set1_epi16(1))); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
};

}  // namespace

extern constexpr GemmKernel kAvx2Int4 = NibbleTiles<NibbleDot>::kernel("avx2 int4", Isa::avx2);

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
