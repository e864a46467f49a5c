// A GEMM kernel for two NVFP4 operands. NVFP4 sums each block of 16 products by itself and adds the blocks in
// order, which costs a float kernel a fifth of its speed. But twice an E2M1 value is an integer from -12 to
// 12, so a block's sum can be taken on bytes. The bits are those of a float kernel with slices of 16.
//
// The driver takes the operands for floats, and only moves their lanes. A block is eight lanes:
//
//            lanes 0 to 3                      lane 4       lane 5
//   left     16 int8:  2 * element             scale / 4    -12 * (the sum of the 16) * scale / 4
//   right    16 uint8: 2 * element + 12        scale
//
// The byte product needs one unsigned side. Lane 5 takes that side's offset out again.
#pragma once

#include "kernels/gemm/kernel.h"

namespace bitwright {

inline constexpr Index kNvfp4Block = 16;
inline constexpr Index kNvfp4BlockLanes = 8;
inline constexpr Index kNvfp4CodeLanes = 4;
inline constexpr Index kNvfp4ScaleLane = 4;
inline constexpr Index kNvfp4OffsetLane = 5;

/// The depth to give the driver for rows of this many values.
constexpr Index nvfp4_lanes(Index values) { return ceil_div(values, kNvfp4Block) * kNvfp4BlockLanes; }

/// Turns a row's `n` packed codes, and their E4M3 scales, into lanes.
using MakeNvfp4Row = void (*)(const std::byte* codes, const std::uint8_t* scales, Index n, float* lanes);

struct Nvfp4Kernel {
  const GemmKernel* gemm;
  MakeNvfp4Row make_left;
  MakeNvfp4Row make_right;
};

/// Null where the instruction set has none.
const Nvfp4Kernel* nvfp4_kernel(Isa isa = active_isa());

}  // namespace bitwright
