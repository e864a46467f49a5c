// The matrix engine's instructions, with the output columns in the vectors' lanes. They equal
// engine_reference.h bit for bit.
#pragma once

#include <array>

#include "base/cpu.h"
#include "formats/arithmetic.h"
#include "kernels/gemm/engine.h"

namespace bitwright {

/// Which part of a value enters a product. A split linear layer multiplies its bf16 halves.
enum class OperandPart : std::uint8_t { whole, high, low };

/// Between unpacked rows. It is off a power of two, for the cache's sets.
inline constexpr Index kEngineRowStride = kEnginePiece + 16;

/// One row's 32 values of a K tile, prepared once for all columns.
struct SlicedRow {
  std::array<std::array<float, kEngineTile>, 2> slices;  ///< the leading 7 bits, and the 4 after them
  std::array<std::int32_t, 8> exponents;  ///< word k has a byte for value k of each of the four groups
  bool is_ordinary;                       ///< whether its exponents suit the fast path
};

/// Whole K tiles of some rows by one panel, accumulated onto `sums`. Both operands have been through
/// `unpack`.
struct TileProduct {
  const float* left;        ///< [row][kEngineRowStride]
  const SlicedRow* sliced;  ///< [tile][row]
  Index rows;
  const float* panel;  ///< [step][width]
  Index width;
  Index columns;  ///< the sums are written up to the next whole vector
  Index tiles;
  float* sums;
  Index sums_stride;  ///< elements
};

struct EngineInstructions {
  /// y = the bits `mask` of a part of x. Denormals become zero.
  void (*unpack)(const float* x, OperandPart part, std::uint32_t mask, float* y, Index n);
  void (*slice)(const float* tile, SlicedRow& sliced);
  void (*multiply)(const Arithmetic& arithmetic, const TileProduct& job);
  /// totals += sums, as the packer adds in L1.
  void (*add_in_l1)(const Arithmetic& arithmetic, const float* sums, float* totals, Index n);
  void (*add_bias)(const Arithmetic& arithmetic, const float* bias, float* sums, Index n);
};

const EngineInstructions& engine_instructions(Isa isa);

/// Masks of a float32's bits.
inline constexpr std::uint32_t kTf32Bits = 0xFFFFE000;
inline constexpr std::uint32_t kBf16Bits = 0xFFFF0000;
/// Those that the first phase reads of a weight, that any phase reads of it, and that the first reads of an
/// activation. Together the phases read all of a tf32 activation.
inline constexpr std::uint32_t kLeadingWeightBits = 0xFFF80000;
inline constexpr std::uint32_t kAllWeightBits = 0xFFFFC000;
inline constexpr std::uint32_t kLeadingActivationBits = 0xFFFE0000;

/// The unpacker truncates float32 to what the accumulator's mode has room for.
inline std::uint32_t unpacked_bits(const Arithmetic& arithmetic) {
  return arithmetic.has_f32_accumulator() ? kTf32Bits : kBf16Bits;
}

}  // namespace bitwright
