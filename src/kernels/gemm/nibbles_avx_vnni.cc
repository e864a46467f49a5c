#ifdef __x86_64__

#include <hwy/base.h>
#include <immintrin.h>

#include "kernels/gemm/nibbles.h"

HWY_PUSH_ATTRIBUTES("avx2,fma,avxvnni")
#include "kernels/gemm/nibble_tile.h"

namespace bitwright {
namespace {

// 10 instructions for a group of 32 values in 8 columns. Six sums are too few to hide the instruction's
// latency, but each group starts from zero, so the next one overlaps it.
struct NibbleDot {
  using Ints = Lanes<std::int32_t, 8>;
  using Floats = Lanes<float, 8>;
  static constexpr int kRows = 3;
  static constexpr int kVectors = 2;
  static constexpr int kFewRows = 2;
  static constexpr bool kHasShortSums = false;
  static constexpr int kLeftOffset = 0;

  static Ints add(Ints sums, Ints left, Ints right) {
    // With the intrinsic, GCC takes one sum at a time, and spills the operands.
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(left), "x"(right));
    return sums;
  }
  static Ints widen(Ints sums) { return sums; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
};

}  // namespace

extern constexpr GemmKernel kAvxVnniInt4 = NibbleTiles<NibbleDot>::kernel("avx-vnni int4", Isa::avx_vnni);

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
