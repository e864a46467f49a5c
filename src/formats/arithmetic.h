// How a layer's products are summed: a plan's `arithmetic` table.
#pragma once

#include "formats/options.h"

namespace bitwright {

struct Arithmetic {
  enum class Device : std::uint8_t { cpu, cadence, wormhole, blackhole };
  enum class Fidelity : std::uint8_t { lofi, hifi2, hifi3, hifi4 };
  enum class Accumulator : std::uint8_t { bf16, f32 };

  Device device = Device::cpu;
  /// One product of [hi | hi | lo | 1 | 0...] by [w_hi; w_lo; w_hi; bias], where hi is a value rounded to
  /// bf16, and lo its rounded remainder.
  bool split = false;

  // Tenstorrent's matrix engine. The defaults are ttnn.matmul's.
  Fidelity fidelity = Fidelity::hifi2;
  Accumulator accumulator = Accumulator::bf16;
  Index k_block = 0;  ///< values; 0 for the whole depth

  bool is_tenstorrent() const { return device == Device::wormhole || device == Device::blackhole; }
  bool is_default() const { return *this == Arithmetic{}; }
  bool operator==(const Arithmetic&) const = default;
};

/// Throws for settings that the device does not have.
Arithmetic make_arithmetic(const Options& options);

/// The options that give it back; none for the default.
Options options_of(const Arithmetic& arithmetic);

}  // namespace bitwright
