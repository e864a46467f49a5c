#ifdef __x86_64__

#include <hwy/base.h>
#include <immintrin.h>

#include "kernels/gemm/nibbles.h"

HWY_PUSH_ATTRIBUTES("avx512f,avx512bw,avx512vnni")
#include "kernels/gemm/nibble_tile.h"

namespace bitwright {
namespace {

// 10 instructions for a group of 32 values in 16 columns.
struct NibbleDot {
  using Ints = Lanes<std::int32_t, 16>;
  using Floats = Lanes<float, 16>;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 2;
  static constexpr int kFewRows = 4;
  static constexpr bool kHasShortSums = false;
  static constexpr int kLeftOffset = 0;

  static __m512i raw(Ints lanes) { return reinterpret_cast<__m512i>(lanes); }

  static Ints add(Ints sums, Ints left, Ints right) {
    __m512i result = _mm512_dpbusd_epi32(raw(sums), raw(left), raw(right));
    asm volatile("" : "+v"(result));  // or GCC takes one sum at a time, and spills the operands
    return reinterpret_cast<Ints>(result);
  }
  static Ints widen(Ints sums) { return sums; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
};

}  // namespace

extern constexpr GemmKernel kVnniInt4 = NibbleTiles<NibbleDot>::kernel("avx512-vnni int4", Isa::avx512_vnni);

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
