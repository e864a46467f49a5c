// What the NEON kernels share. Include it as tile.h says.
#pragma once

#include "kernels/gemm/tile.h"

namespace bitwright {

/// A tile's Dot, from a NEON instruction that multiplies a vector by one lane of another. One load then
/// serves four steps of a row, and nothing is broadcast. `Product` has this form:
///
///   using Vector = ...;
///   static Vector prepare(Vector left);   // once for each vector of a row
///   template <int kLane> static Vector add(Vector sums, Vector right, Vector left);
///
/// The products are written as volatile assembly, which stays in order. With intrinsics, GCC 12 moves later
/// steps' loads up until it runs out of registers, and copies sums from one register to another.
template <class Product>
struct ByLane {
  using Vector = typename Product::Vector;
  // 20 sums and 5 rows leave 7 registers for the weights.
  static constexpr int kRows = 5;
  static constexpr int kVectors = 4;

  static Vector add(Vector sums, Vector left, Vector right) {
    return Product::template add<0>(sums, right, Product::prepare(left));
  }

  template <int kTileRows, int kTileVectors>
  [[gnu::always_inline]] static void add_four(Vector (&sums)[kTileRows][kTileVectors], const std::byte* left,
                                              Index left_stride, const std::byte* right) {
    Vector values[kTileRows];
#pragma GCC unroll 8
    for (int row = 0; row < kTileRows; ++row) values[row] = Product::prepare(load(left + row * left_stride));
    add_step<0>(sums, values, right);
    add_step<1>(sums, values, right);
    add_step<2>(sums, values, right);
    add_step<3>(sums, values, right);
  }

 private:
  [[gnu::always_inline]] static Vector load(const std::byte* source) {
    Vector vector;
    __builtin_memcpy(&vector, source, sizeof vector);
    return vector;
  }

  template <int kStep, int kTileRows, int kTileVectors>
  [[gnu::always_inline]] static void add_step(Vector (&sums)[kTileRows][kTileVectors],
                                              const Vector (&values)[kTileRows], const std::byte* right) {
    Vector weights[kTileVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) weights[v] = load(right + (kStep * kVectors + v) * sizeof(Vector));
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) {
#pragma GCC unroll 8
      for (int row = 0; row < kTileRows; ++row) {
        sums[row][v] = Product::template add<kStep>(sums[row][v], weights[v], values[row]);
      }
    }
  }
};

}  // namespace bitwright
