#ifdef __x86_64__

#include <hwy/base.h>
#include <immintrin.h>

#include "kernels/gemm/kernel.h"

HWY_PUSH_ATTRIBUTES("avx2,fma")
#include "kernels/gemm/tile.h"

namespace bitwright {
namespace {

using Ints = Lanes<std::uint32_t, 8>;

__m256i raw(Ints lanes) { return reinterpret_cast<__m256i>(lanes); }

// The empty asm pins each addition in its place. Left alone, GCC gathers the products of several steps first,
// and runs out of registers.
Ints add_in_order(Ints sums, __m256i products) {
  sums += reinterpret_cast<Ints>(products);
  asm volatile("" : "+x"(sums));
  return sums;
}

struct FloatDot {
  using Vector = Lanes<float, 8>;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 2;
  static Vector add(Vector sums, Vector left, Vector right) { return _mm256_fmadd_ps(left, right, sums); }
};

// Two instructions for 16 products.
struct WordDot {
  using Vector = Ints;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 2;
  static Ints add(Ints sums, Ints left, Ints right) {
    return add_in_order(sums, _mm256_madd_epi16(raw(left), raw(right)));
  }
};

// Three instructions for 32 products; exact because the weights are trimmed (see Remainder).
struct ByteDot {
  using Vector = Ints;
  static constexpr int kRows = 5;  // the vector of ones takes a register
  static constexpr int kVectors = 2;
  static Ints add(Ints sums, Ints left, Ints right) {
    const __m256i pairs = _mm256_maddubs_epi16(raw(left), raw(right));
    return add_in_order(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
};

}  // namespace

extern constexpr GemmKernel kAvx2F32 = Tiles<FloatDot>::float_kernel("avx2 f32", Isa::avx2);
extern constexpr GemmKernel kAvx2Int16 = Tiles<WordDot>::kernel("avx2 int16", Isa::avx2, Lane::i16x2);
extern constexpr GemmKernel kAvx2Int8 = Tiles<ByteDot>::trimming_kernel("avx2 int8", Isa::avx2);

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
