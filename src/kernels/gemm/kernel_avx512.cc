#ifdef __x86_64__

#include <hwy/base.h>
#include <immintrin.h>

#include "kernels/gemm/kernel.h"

HWY_PUSH_ATTRIBUTES("avx512f,avx512bw")
#include "kernels/gemm/tile.h"

namespace bitwright {
namespace {

// Tiles of 6 x 4 vectors use 29 to 31 of the 32 registers, and make 10 loads for 24 products.

struct FloatDot {
  using Vector = Lanes<float, 16>;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;
  static Vector add(Vector sums, Vector left, Vector right) { return _mm512_fmadd_ps(left, right, sums); }
};

using Ints = Lanes<std::uint32_t, 16>;

__m512i raw(Ints lanes) { return reinterpret_cast<__m512i>(lanes); }

// The empty asm keeps GCC from gathering products first, and spilling them.
Ints add_in_order(Ints sums, __m512i products) {
  sums += reinterpret_cast<Ints>(products);
  asm volatile("" : "+v"(sums));
  return sums;
}

struct WordDot {
  using Vector = Ints;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;
  static Ints add(Ints sums, Ints left, Ints right) {
    return add_in_order(sums, _mm512_madd_epi16(raw(left), raw(right)));
  }
};

// Exact because the weights are trimmed (see Remainder).
struct ByteDot {
  using Vector = Ints;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;
  static Ints add(Ints sums, Ints left, Ints right) {
    const __m512i pairs = _mm512_maddubs_epi16(raw(left), raw(right));
    return add_in_order(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
  }
};

}  // namespace

extern constexpr GemmKernel kAvx512F32 = Tiles<FloatDot>::float_kernel("avx512 f32", Isa::avx512);
extern constexpr GemmKernel kAvx512Int16 = Tiles<WordDot>::kernel("avx512 int16", Isa::avx512, Lane::i16x2);
extern constexpr GemmKernel kAvx512Int8 = Tiles<ByteDot>::trimming_kernel("avx512 int8", Isa::avx512);

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
