// usmmla multiplies two rows by two columns over two steps, at twice the rate of a dot product:
//
//      left                right               sums
//   r0s0 r0s1 r1s0 r1s1   c0s0 c0s1 c1s0 c1s1   r0c0 r0c1 r1c0 r1c1
//
// Panels keep the layout that every kernel shares. Each call brings its own into this one, on the stack,
// which costs as much as two more rows. Products of few rows, a last odd row and a last odd step use sudot.
#ifdef __aarch64__

#include <arm_neon.h>
#include <hwy/base.h>

#include <algorithm>

#include "kernels/gemm/kernel.h"

HWY_PUSH_ATTRIBUTES("arch=armv8.2-a+dotprod+i8mm")
#include "kernels/gemm/neon_dots.h"

namespace bitwright {
namespace {

struct Bytes {
  using Vector = int32x4_t;
  static Vector prepare(Vector left) { return left; }
  template <int kLane>
  static Vector add(Vector sums, Vector right, Vector left) {
    asm volatile("sudot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sums) : "w"(right), "w"(left), "i"(kLane));
    return sums;
  }
};

constexpr GemmKernel kDots = Tiles<ByLane<Bytes>>::kernel("neon-i8mm int8", Isa::neon_i8mm, Lane::u8i8x4);
constexpr int kVectors = ByLane<Bytes>::kVectors;
constexpr Index kStepBytes = kDots.panel_width * kLaneBytes;
constexpr Index kMostPairs = 3;    // of rows: 24 registers of sums
constexpr Index kLeastRows = 6;    // that repay the rearranging
constexpr Index kMostSteps = 256;  // 16 KB

void pair_steps(const std::byte* panel, Index steps, int32x4_t* paired) {
  const auto* lanes = reinterpret_cast<const std::int32_t*>(panel);
  for (; steps > 0; steps -= 2, lanes += 2 * kDots.panel_width) {
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) {
      const int32x4_t first = vld1q_s32(lanes + 4 * v);
      const int32x4_t second = vld1q_s32(lanes + kDots.panel_width + 4 * v);
      *paired++ = vzip1q_s32(first, second);
      *paired++ = vzip2q_s32(first, second);
    }
  }
}

int32x4_t add_block(int32x4_t sums, uint8x16_t left, int8x16_t right) {
  asm volatile("usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(left), "w"(right));
  return sums;
}

// Turns two 2x2 blocks that lie side by side into their two rows.
void blocks_to_rows(int32x4_t& a, int32x4_t& b) {
  const int64x2_t first = vreinterpretq_s64_s32(a);
  const int64x2_t second = vreinterpretq_s64_s32(b);
  a = vreinterpretq_s32_s64(vzip1q_s64(first, second));
  b = vreinterpretq_s32_s64(vzip2q_s64(first, second));
}

// The rows from `first` on, of a job whose panel is paired. Fetches `prefetch_step` bytes for each two steps.
template <int kPairs>
[[gnu::noinline]] void matrix_tile(const PanelProduct& job, Index first, std::uintptr_t prefetch,
                                   Index prefetch_step) {
  if constexpr (kPairs > 1) {
    if (job.rows - first < 2 * kPairs) return matrix_tile<kPairs - 1>(job, first, prefetch, prefetch_step);
  }
  int32x4_t sums[kPairs][2 * kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kPairs * 2 * kVectors; ++i) sums[i % kPairs][i / kPairs] = vdupq_n_s32(0);
  const Index left_stride = job.left_stride;
  const auto* left = reinterpret_cast<const std::uint8_t*>(job.left) + first * left_stride;
  const auto* right = reinterpret_cast<const std::int8_t*>(job.panel);
  for (Index turns = job.steps / 2; turns > 0; --turns, left += 2 * kLaneBytes, right += 2 * kStepBytes) {
    prefetch_at(prefetch += prefetch_step);
    uint8x16_t values[kPairs];
#pragma GCC unroll 4
    for (Index pair = 0; pair < kPairs; ++pair) {
      values[pair] =
          vcombine_u8(vld1_u8(left + 2 * pair * left_stride), vld1_u8(left + (2 * pair + 1) * left_stride));
    }
#pragma GCC unroll 8
    for (Index block = 0; block < 2 * kVectors; ++block) {
      const int8x16_t weights = vld1q_s8(right + block * sizeof weights);
#pragma GCC unroll 4
      for (Index pair = 0; pair < kPairs; ++pair) {
        sums[pair][block] = add_block(sums[pair][block], values[pair], weights);
      }
    }
  }

  const PanelProduct fixed = job;  // a copy, which the stores cannot change
  const auto keep = [&](Index row, Index v, int32x4_t sum) {
    auto* const place =
        reinterpret_cast<std::int32_t*>(fixed.sums + (first + row) * fixed.sums_stride) + 4 * v;
    vst1q_s32(place, fixed.accumulate ? vaddq_s32(sum, vld1q_s32(place)) : sum);
  };
#pragma GCC unroll 4
  for (Index v = 0; v < kVectors; ++v) {
    if (4 * v >= fixed.columns) continue;
#pragma GCC unroll 4
    for (Index pair = 0; pair < kPairs; ++pair) {
      blocks_to_rows(sums[pair][2 * v], sums[pair][2 * v + 1]);
      keep(2 * pair, v, sums[pair][2 * v]);
      keep(2 * pair + 1, v, sums[pair][2 * v + 1]);
    }
  }
}

// `count` steps of a job, from `first` on.
PanelProduct steps_of(PanelProduct job, Index first, Index count) {
  job.left += first * kLaneBytes;
  job.panel += first * kStepBytes;
  job.steps = count;
  job.accumulate |= first > 0;
  return job;
}

// The numbers of rows and of steps are even.
void multiply_pairs(const PanelProduct& job) {
  const Index turns = ceil_div(job.rows, 2 * kMostPairs) * job.steps / 2;
  const Index prefetch_step = std::min<Index>(ceil_div(std::ssize(job.upcoming), turns), 64);
  auto prefetch = reinterpret_cast<std::uintptr_t>(job.upcoming.empty() ? job.panel : job.upcoming.data());
  int32x4_t paired[kMostSteps * kVectors];
  for (Index first = 0; first < job.steps; first += kMostSteps) {
    PanelProduct piece = steps_of(job, first, std::min(kMostSteps, job.steps - first));
    pair_steps(piece.panel, piece.steps, paired);
    piece.panel = reinterpret_cast<const std::byte*>(paired);
    for (Index row = 0; row < job.rows; row += 2 * kMostPairs, prefetch += piece.steps / 2 * prefetch_step) {
      matrix_tile<kMostPairs>(piece, row, prefetch, prefetch_step);
    }
  }
}

void multiply(const PanelProduct& job) {
  if (job.rows < kLeastRows || job.steps < 2) return kDots.multiply(job);
  PanelProduct even_rows = job;
  even_rows.rows -= job.rows % 2;
  multiply_pairs(steps_of(even_rows, 0, job.steps - job.steps % 2));
  if (job.steps % 2 != 0) kDots.multiply(steps_of(even_rows, job.steps - 1, 1));
  if (job.rows % 2 != 0) {
    PanelProduct last_row = job;
    last_row.left += even_rows.rows * job.left_stride;
    last_row.sums += even_rows.rows * job.sums_stride;
    last_row.rows = 1;
    kDots.multiply(last_row);
  }
}

constexpr GemmKernel kKernels[] = {
    {kDots.name, kDots.isa, kDots.lane, kDots.lanes, 2 * kMostPairs, kDots.panel_width, multiply},
};

}  // namespace

extern constexpr std::span<const GemmKernel> kNeonI8mmKernels = kKernels;

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
