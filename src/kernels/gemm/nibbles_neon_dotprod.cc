#ifdef __aarch64__

#include <arm_neon.h>
#include <hwy/base.h>

#include "kernels/gemm/nibbles.h"

HWY_PUSH_ATTRIBUTES("arch=armv8.2-a+dotprod")
#include "kernels/gemm/nibble_tile.h"

namespace bitwright {
namespace {

// sdot takes signed rows, so each code's top bit is flipped, once for the four vectors that it meets. It
// reads one lane of the row, which spares the broadcast. neon_dots.h says why this is assembly.
struct NibbleDot {
  using Ints = Lanes<std::int32_t, 4>;
  using Floats = Lanes<float, 4>;
  static constexpr int kRows = 3;
  static constexpr int kVectors = 4;
  static constexpr int kFewRows = 2;
  static constexpr bool kHasShortSums = false;
  static constexpr int kLeftOffset = 128;

  static Ints add(Ints sums, Ints left, Ints right) {
    Ints centred;
    asm("eor %0.8b, %1.8b, %2.8b" : "=w"(centred) : "w"(left[0]), "w"(vdup_n_u8(0x80)));
    asm volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(right), "w"(centred));
    return sums;
  }
  static Ints widen(Ints sums) { return sums; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
};

}  // namespace

extern constexpr GemmKernel kNeonDotprodInt4 =
    NibbleTiles<NibbleDot>::kernel("neon-dotprod int4", Isa::neon_dotprod);

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
