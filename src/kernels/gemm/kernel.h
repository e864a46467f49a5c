// The contract of a GEMM kernel. A kernel only sums products; blocking, packing, threads and the epilogue
// belong to the driver (gemm.h).
//
// Work advances in steps along the summed axis. In one step, each row of the left operand and each column of
// the right one supplies a lane of four bytes, and the two lanes' dot product is added to a 32-bit sum:
//
//        left: row-major           right: a panel, step-major          sums: row-major
//    row 0 | s0 | s1 | s2 ...    step 0 | c0 c1 ... c(width - 1)     row 0 | c0 c1 ...
//    row 1 | s0 | s1 | s2 ...    step 1 | c0 c1 ... c(width - 1)     row 1 | c0 c1 ...
//
// Each sum takes its steps in order, wherever it lies in a tile, so float results do not depend on blocking.
#pragma once

#include <span>
#include <string_view>

#include "base/cpu.h"
#include "base/shape.h"

namespace bitwright {

inline constexpr Index kLaneBytes = 4;

/// A few rows use weights as fast as memory gives them, so those are fetched this many bytes ahead.
inline constexpr Index kLookAhead = 4096;

/// What a lane holds.
enum class Lane : std::uint8_t {
  f32,     ///< one float
  bf16x2,  ///< two bfloat16. The instruction takes denormal operands and sums as zero.
  i16x2,   ///< two int16
  u8i8x4   ///< four uint8 on the left, four int8 on the right
};

constexpr Index values_per_step(Lane lane) { return lane == Lane::f32 ? 1 : lane == Lane::u8i8x4 ? 4 : 2; }
constexpr bool has_integer_sums(Lane lane) { return lane == Lane::i16x2 || lane == Lane::u8i8x4; }

/// One call of a kernel: any number of rows, by one panel.
struct PanelProduct {
  const std::byte* left;
  Index left_stride;  ///< bytes
  Index rows;
  const std::byte* panel;
  Index columns;  ///< up to the panel's width; the sums are written up to the next whole vector
  Index steps;
  std::byte* sums;    ///< float or int32
  Index sums_stride;  ///< bytes
  bool accumulate;    ///< whether the sums start from their present values, or from zero
  /// The weights that come next, to be fetched into the cache meanwhile.
  std::span<const std::byte> upcoming = {};
  /// For floats. If not 0, each slice of this many steps is summed from zero, and then added to the sums.
  Index slice_steps = 0;
};

/// What attention does to a whole panel's sums as they leave the registers: sums * scale + addends.
struct ScoreFinish {
  float scale;
  const std::byte* addends;  ///< floats; may be null
  Index addends_stride;      ///< bytes
  std::byte* greatest;       ///< a vector for each row, which keeps each lane's greatest result
  Index greatest_stride;     ///< bytes
};

struct NibbleKernel;
struct RemainderKernel;

struct GemmKernel {
  std::string_view name;
  Isa isa;
  Lane lane;
  Index lanes;  ///< in a vector
  Index tile_rows;
  Index panel_width;
  void (*multiply)(const PanelProduct&);
  /// Only for a kernel whose weights must be trimmed: see remainders.h.
  const RemainderKernel* remainders = nullptr;
  /// Only for float32 lanes. The product has a whole panel, and neither accumulates nor slices.
  void (*score)(const PanelProduct&, const ScoreFinish&) = nullptr;
  /// In place of `multiply`, for weights of four bits: see nibbles.h.
  const NibbleKernel* nibbles = nullptr;

  bool trims_pairs() const { return remainders != nullptr; }
};

/// The kernels that `isa` can run, fastest first.
std::vector<const GemmKernel*> gemm_kernels(Isa isa = active_isa());

/// The fastest of them for floats.
const GemmKernel& float_kernel();
/// The fastest for two operands that are exact in bfloat16.
const GemmKernel& bf16_kernel();

}  // namespace bitwright
