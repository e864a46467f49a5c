// Arm's dot product takes two signed operands, and our rows are unsigned. So the tiles multiply (code - 128),
// which is the code with its top bit flipped, and 128 times each column's sum of weights is added afterwards.
#ifdef __aarch64__

#include <arm_neon.h>
#include <hwy/base.h>

#include "kernels/gemm/kernel.h"

HWY_PUSH_ATTRIBUTES("arch=armv8.2-a+dotprod")
#include "kernels/gemm/neon_dots.h"

namespace bitwright {
namespace {

struct CentredBytes {
  using Vector = int32x4_t;
  static Vector prepare(Vector left) { return left ^ vreinterpretq_s32_u8(vdupq_n_u8(0x80)); }
  template <int kLane>
  static Vector add(Vector sums, Vector right, Vector left) {
    asm volatile("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sums) : "w"(right), "w"(left), "i"(kLane));
    return sums;
  }
};

using Dot = ByLane<CentredBytes>;
constexpr GemmKernel kCentred = Tiles<Dot>::kernel("neon-dotprod int8", Isa::neon_dotprod, Lane::u8i8x4);

void multiply(const PanelProduct& job) {
  kCentred.multiply(job);

  int32x4_t column_sums[Dot::kVectors] = {};
  const auto* weights = reinterpret_cast<const std::int8_t*>(job.panel);
  for (Index step = 0; step < job.steps; ++step) {
#pragma GCC unroll 4
    for (int32x4_t& sum : column_sums) {
      sum = vdotq_s32(sum, vld1q_s8(weights), vdupq_n_s8(1));
      weights += sizeof sum;
    }
  }
#pragma GCC unroll 4
  for (Index v = 0; v < Dot::kVectors; ++v) {
    if (v * kCentred.lanes >= job.columns) break;
    const uint32x4_t missing = vreinterpretq_u32_s32(column_sums[v]) << 7;
    std::byte* place = job.sums + v * sizeof missing;
    for (Index rows = job.rows, stride = job.sums_stride; rows > 0; --rows, place += stride) {
      auto* const sums = reinterpret_cast<std::uint32_t*>(place);
      vst1q_u32(sums, vld1q_u32(sums) + missing);
    }
  }
}

constexpr GemmKernel kKernels[] = {
    {kCentred.name, kCentred.isa, kCentred.lane, kCentred.lanes, kCentred.tile_rows, kCentred.panel_width,
     multiply},
};

}  // namespace

extern constexpr std::span<const GemmKernel> kNeonDotprodKernels = kKernels;

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
