// The tile loop of the NVFP4 kernels (nvfp4.h). Each supplies a struct of this form:
//
//   struct Ops {
//     static constexpr int kLanes = 8, kRows = 6, kVectors = 1;
//     using Floats = Lanes<float, kLanes>;
//     using Words = Lanes<std::int16_t, 2 * kLanes>;
//     static Words multiply_bytes(Floats right, Floats left);     // unsigned by signed, added in pairs
//     static Floats add_pairs(Words sums);
//     static Floats multiply_add(Floats a, Floats b, Floats c);   // with one rounding
//   };
//
// Like tile.h, include this after the file's target pragma.
#pragma once

#include "kernels/gemm/nvfp4.h"
#include "kernels/gemm/tile.h"

namespace bitwright {

template <class Ops>
class Nvfp4Tiles {
 public:
  static constexpr GemmKernel kernel(std::string_view name, Isa isa) {
    return {name, isa, Lane::f32, Ops::kLanes, Ops::kRows, kWidth, multiply};
  }

 private:
  using Floats = typename Ops::Floats;
  static constexpr int kVectors = Ops::kVectors;
  static constexpr Index kVectorBytes = sizeof(Floats);
  static constexpr Index kWidth = Ops::kLanes * kVectors;

  [[gnu::always_inline]] static Floats load(const std::byte* source) {
    Floats vector;
    __builtin_memcpy(&vector, source, sizeof vector);
    return vector;
  }

  [[gnu::always_inline]] static Floats broadcast(const std::byte* block, Index lane) {
    std::uint32_t bits;
    __builtin_memcpy(&bits, block + lane * kLaneBytes, sizeof bits);
    return reinterpret_cast<Floats>(bits - Lanes<std::uint32_t, Ops::kLanes>{});
  }

  // One block of one row, by the panel's. Only the last addition rounds.
  [[gnu::always_inline]] static void add_block(Floats (&totals)[kVectors], const std::byte* left,
                                               const Floats (&right)[kNvfp4ScaleLane + 1][kVectors]) {
    typename Ops::Words sums[kVectors] = {};
#pragma GCC unroll 4
    for (Index lane = 0; lane < kNvfp4CodeLanes; ++lane) {
      const Floats codes = broadcast(left, lane);
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) sums[v] += Ops::multiply_bytes(right[lane][v], codes);
    }
    const Floats scale = broadcast(left, kNvfp4ScaleLane);
    const Floats offset = broadcast(left, kNvfp4OffsetLane);
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
      const Floats sum = Ops::multiply_add(Ops::add_pairs(sums[v]), scale, offset);
      totals[v] = Ops::multiply_add(sum, right[kNvfp4ScaleLane][v], totals[v]);
      asm volatile("" : "+v"(totals[v]));  // keeps GCC from starting all the rows at once, and spilling them
    }
  }

  template <int kRows>
  [[gnu::noinline]] static void tile(const PanelProduct& job, Index first_row) {
    const Index left_stride = job.left_stride;
    const Index sums_stride = job.sums_stride;
    std::byte* const target = job.sums + first_row * sums_stride;
    Floats totals[kRows][kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) {
      const std::byte* const old = target + i / kVectors * sums_stride + i % kVectors * kVectorBytes;
      totals[i / kVectors][i % kVectors] = job.accumulate ? load(old) : Floats{};
    }
    const std::byte* left = job.left + first_row * left_stride;
    const std::byte* panel = job.panel;
    for (Index blocks = job.steps / kNvfp4BlockLanes; blocks > 0; --blocks) {
      Floats right[kNvfp4ScaleLane + 1][kVectors];
#pragma GCC unroll 16
      for (int i = 0; i < (kNvfp4ScaleLane + 1) * kVectors; ++i) {
        right[i / kVectors][i % kVectors] = load(panel + i * kVectorBytes);
      }
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) add_block(totals[row], left + row * left_stride, right);
      left += kNvfp4BlockLanes * kLaneBytes;
      panel += kNvfp4BlockLanes * kWidth * kLaneBytes;
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) {
      const Floats total = totals[i / kVectors][i % kVectors];
      __builtin_memcpy(target + i / kVectors * sums_stride + i % kVectors * kVectorBytes, &total,
                       sizeof total);
    }
  }

  // A block's sum does not wait on the total, so even a tile of one row keeps the core busy.
  static void multiply(const PanelProduct& job) {
    Index row = 0;
    for (; row + Ops::kRows <= job.rows; row += Ops::kRows) tile<Ops::kRows>(job, row);
    for (; row < job.rows; ++row) tile<1>(job, row);
  }
};

}  // namespace bitwright
