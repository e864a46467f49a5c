#ifdef __aarch64__

#include <arm_neon.h>

#include "kernels/gemm/neon_dots.h"

namespace bitwright {
namespace {

struct Floats {
  using Vector = Lanes<float, 4>;
  static Vector prepare(Vector left) { return left; }
  template <int kLane>
  static Vector add(Vector sums, Vector right, Vector left) {
    asm volatile("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sums) : "w"(right), "w"(left), "i"(kLane));
    return sums;
  }
};

// The weights' two halves are parted once for all the rows of a tile.
struct Words {
  using Vector = int32x4_t;
  static Vector prepare(Vector left) { return left; }
  template <int kLane>
  static Vector add(Vector sums, Vector right, Vector left) {
    return add_half<2 * kLane + 1>(add_half<2 * kLane>(sums, vmovn_s32(right), left), vshrn_n_s32(right, 16),
                                   left);
  }
  template <int kHalf>
  static Vector add_half(Vector sums, int16x4_t right, Vector left) {
    asm volatile("smlal %0.4s, %1.4h, %2.h[%3]" : "+w"(sums) : "w"(right), "x"(left), "i"(kHalf));
    return sums;
  }
};

constexpr GemmKernel kKernels[] = {
    Tiles<ByLane<Words>>::kernel("neon int16", Isa::neon, Lane::i16x2),
    Tiles<ByLane<Floats>>::float_kernel("neon f32", Isa::neon),
};

}  // namespace

extern constexpr std::span<const GemmKernel> kNeonKernels = kKernels;

}  // namespace bitwright

#endif
