#ifdef __aarch64__

#include <arm_neon.h>
#include <hwy/base.h>

#include "kernels/gemm/nibbles.h"

HWY_PUSH_ATTRIBUTES("arch=armv8.2-a+dotprod+i8mm")
#include "kernels/gemm/nibble_tile.h"

namespace bitwright {
namespace {

// sudot reads one lane of a row, which spares the broadcast. neon_dots.h says why this is assembly.
struct NibbleDot {
  using Ints = Lanes<std::int32_t, 4>;
  using Floats = Lanes<float, 4>;
  static constexpr int kRows = 3;
  static constexpr int kVectors = 4;
  static constexpr int kFewRows = 2;
  static constexpr bool kHasShortSums = false;
  static constexpr int kLeftOffset = 0;

  static Ints add(Ints sums, Ints left, Ints right) {
    asm volatile("sudot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(right), "w"(left[0]));
    return sums;
  }
  static Ints widen(Ints sums) { return sums; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
};

}  // namespace

extern constexpr GemmKernel kNeonI8mmInt4 = NibbleTiles<NibbleDot>::kernel("neon-i8mm int4", Isa::neon_i8mm);

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
