// How a layer's products are summed: a plan's `arithmetic` table. docs/tenstorrent.md describes the matrix
// engine's keys.
#pragma once

#include "formats/options.h"

namespace bitwright {

struct Format;

/// The side of the square tiles that Tenstorrent's matrix engine works on.
inline constexpr Index kEngineTile = 32;

struct Arithmetic {
  enum class Device : std::uint8_t { cpu, cadence, wormhole, blackhole };
  enum class Fidelity : std::uint8_t { lofi, hifi2, hifi3, hifi4 };
  enum class Accumulator : std::uint8_t { bf16, f32 };
  /// The ttnn operation whose way of joining K blocks is followed.
  enum class Kernel : std::uint8_t { minimal_matmul, matmul };

  Device device = Device::cpu;
  /// One product of [hi | hi | lo | 1 | 0...] by [w_hi; w_lo; w_hi; bias], where hi is a value rounded to
  /// bf16, and lo its rounded remainder.
  bool split = false;
  /// An attention multiplies on 16-bit lanes, and rounds its probabilities: see kernels/attention/narrow.h.
  bool narrow = false;

  // Tenstorrent's matrix engine. The first two defaults are ttnn.matmul's.
  Fidelity fidelity = Fidelity::hifi2;
  Accumulator accumulator = Accumulator::bf16;
  Index k_block = 0;  ///< values; 0 for the whole depth
  Kernel kernel = Kernel::minimal_matmul;
  bool packer_l1_acc = true;
  bool reloads_tf32 = false;  ///< a float32 sum is truncated on its way back to the accumulator
  Index k_chunk = 0;          ///< attention: the keys in each chunk; 0 for all
  bool approximate = false;   ///< operands are truncated as the engine would, and summed in float32

  bool is_tenstorrent() const { return device == Device::wormhole || device == Device::blackhole; }
  bool is_default() const { return *this == Arithmetic{}; }
  bool has_f32_accumulator() const { return accumulator == Accumulator::f32; }
  /// How many times the engine passes over each tile.
  int phases() const { return static_cast<int>(fidelity) + 1; }
  /// How many of a product's first K blocks start from zero and are added up in L1. The others continue in
  /// the accumulator, which is spilled and reloaded between them.
  Index blocks_added_in_l1(Index blocks, bool has_bias) const;

  bool operator==(const Arithmetic&) const = default;
};

/// Throws for settings that the device does not have.
Arithmetic make_arithmetic(const Options& options);

/// The options that give it back; none for the default.
Options options_of(const Arithmetic& arithmetic);

/// Throws if the arithmetic is narrow, and has no kernel for activations of this format.
void check_narrow_format(const Arithmetic& arithmetic, const Format& activations);

/// Throws if the arithmetic is the matrix engine's, and that cannot read or write one of these formats.
void check_engine_formats(const Arithmetic& arithmetic, const Format& weights, const Format& activations,
                          const Format& bias, const Format& outputs);

}  // namespace bitwright
