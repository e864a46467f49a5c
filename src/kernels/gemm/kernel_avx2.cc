#ifdef __x86_64__

#include <hwy/base.h>
#include <immintrin.h>

#include "kernels/gemm/remainders.h"

HWY_PUSH_ATTRIBUTES("avx2,fma")
#include "kernels/gemm/remainder_tile.h"

namespace bitwright {
namespace {

using Ints = Lanes<std::uint32_t, 8>;

__m256i raw(Ints lanes) { return reinterpret_cast<__m256i>(lanes); }
Ints ints(__m256i bits) { return reinterpret_cast<Ints>(bits); }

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
    // The tile takes every register. With intrinsics, GCC loads the weights again for each row.
    Ints products;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                 : "+x"(sums), "=x"(products)
                 : "x"(left), "x"(right));
    return sums;
  }
};

struct Bytes {
  using Vector = Ints;
  static Ints multiply_bytes(Ints a, Ints b) { return ints(_mm256_maddubs_epi16(raw(a), raw(b))); }
  static Ints multiply_words(Ints a, Ints b) { return ints(_mm256_madd_epi16(raw(a), raw(b))); }
  static Ints interleave_low(Ints a, Ints b) { return ints(_mm256_unpacklo_epi8(raw(a), raw(b))); }
  static Ints interleave_high(Ints a, Ints b) { return ints(_mm256_unpackhi_epi8(raw(a), raw(b))); }
  static std::uint64_t sign_bits(Ints bytes) {
    return static_cast<std::uint32_t>(_mm256_movemask_epi8(raw(bytes)));
  }
};

// Two steps of weights take four registers.
using ByteDot = Remainders<Bytes>::Dot<4, 2>;

}  // namespace

extern constexpr RemainderKernel kAvx2Remainders = Remainders<Bytes>::kernel();

constexpr GemmKernel kKernels[] = {
    Tiles<ByteDot>::trimming_kernel("avx2 int8", Isa::avx2, kAvx2Remainders),
    Tiles<WordDot>::kernel("avx2 int16", Isa::avx2, Lane::i16x2),
    Tiles<FloatDot>::float_kernel("avx2 f32", Isa::avx2),
};

extern constexpr std::span<const GemmKernel> kAvx2Kernels = kKernels;

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
