#ifdef __x86_64__

#include <hwy/base.h>
#include <immintrin.h>

#include "kernels/gemm/remainders.h"

HWY_PUSH_ATTRIBUTES("avx512f,avx512bw")
#include "kernels/gemm/remainder_tile.h"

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
Ints ints(__m512i bits) { return reinterpret_cast<Ints>(bits); }

struct WordDot {
  using Vector = Ints;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;
  static Ints add(Ints sums, Ints left, Ints right) {
    return add_in_order(sums, ints(_mm512_madd_epi16(raw(left), raw(right))));
  }
};

struct Bytes {
  using Vector = Ints;
  static Ints multiply_bytes(Ints a, Ints b) { return ints(_mm512_maddubs_epi16(raw(a), raw(b))); }
  static Ints multiply_words(Ints a, Ints b) { return ints(_mm512_madd_epi16(raw(a), raw(b))); }
  static Ints interleave_low(Ints a, Ints b) { return ints(_mm512_unpacklo_epi8(raw(a), raw(b))); }
  static Ints interleave_high(Ints a, Ints b) { return ints(_mm512_unpackhi_epi8(raw(a), raw(b))); }
  static std::uint64_t sign_bits(Ints bytes) { return _mm512_movepi8_mask(raw(bytes)); }
};

// Two steps of weights take eight registers.
using ByteDot = Remainders<Bytes>::Dot<4, 4>;

}  // namespace

extern const RemainderKernel kAvx2Remainders;
constexpr RemainderKernel kAvx512Remainders = Remainders<Bytes>::kernel(&kAvx2Remainders);

constexpr GemmKernel kKernels[] = {
    Tiles<ByteDot>::trimming_kernel("avx512 int8", Isa::avx512, kAvx512Remainders),
    Tiles<WordDot>::kernel("avx512 int16", Isa::avx512, Lane::i16x2),
    Tiles<FloatDot>::float_kernel("avx512 f32", Isa::avx512),
};

extern constexpr std::span<const GemmKernel> kAvx512Kernels = kKernels;

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
