// Each kind of lane in plain C++, at any width. They are the portable kernels, and in tests they stand in for
// instructions that the CPU lacks.
#pragma once

#include "kernels/gemm/tile.h"

namespace bitwright {

template <Lane kLane, int kLanes, int kTileRows, int kTileVectors>
struct PlainDot {
  using Vector = Lanes<std::conditional_t<has_integer_sums(kLane), std::uint32_t, float>, kLanes>;
  static constexpr int kRows = kTileRows;
  static constexpr int kVectors = kTileVectors;

  static Vector add(Vector sums, Vector left, Vector right) {
    if constexpr (kLane == Lane::f32) {
      return sums + left * right;
    } else if constexpr (kLane == Lane::bf16x2) {
      return sums + half(left, 0) * half(right, 0) +
             half(left, 16) * half(right, 16);  // the later value first
    } else {
      constexpr int kBits = 32 / values_per_step(kLane);
      for (int above = 0; above < 32; above += kBits) {
        const Vector factor =
            kLane == Lane::u8i8x4 ? left << above >> (32 - kBits) : signed_part(left, above, kBits);
        sums += factor * signed_part(right, above, kBits);
      }
      return sums;
    }
  }

 private:
  // The bfloat16 that has `above` bits above it.
  static Vector half(Vector lanes, int above) {
    return reinterpret_cast<Vector>(reinterpret_cast<Lanes<std::uint32_t, kLanes>>(lanes) << above &
                                    0xffff0000U);
  }

  // The field of `bits` bits that has `above` bits above it. Unsigned sums wrap, as the instructions' do.
  static Vector signed_part(Vector lanes, int above, int bits) {
    return reinterpret_cast<Vector>(reinterpret_cast<Lanes<std::int32_t, kLanes>>(lanes << above) >>
                                    (32 - bits));
  }
};

}  // namespace bitwright
