// The one tile loop. A kernel supplies a struct of this form:
//
//   struct Dot {
//     using Vector = Lanes<float, 8>;
//     static constexpr int kRows = 6, kVectors = 2;        // the tile of sums, held in registers
//     static Vector add(Vector sums, Vector left, Vector right);     // sums + left . right, lane by lane
//   };
//
// It then lists `Tiles<Dot>::kernel(...)`, or `float_kernel` for float32, in the table at the end of its
// file.
//
// The struct may also have `add_two(sums, left, right, next_left, next_right)`, if two steps are cheaper
// together, or `add_four`, which takes a whole tile through four steps (see neon_dots.h).
//
// Include this after kernel.h and after the file's target pragma: it must be compiled for that target, and
// nothing that other files share may be.
#pragma once

#include "kernels/gemm/kernel.h"
#include "kernels/prefetch.h"

namespace bitwright {

template <class T, int kCount>
struct LanesOf {
  using Type [[gnu::vector_size(kCount * sizeof(T))]] = T;
};
template <class T, int kCount>
using Lanes = typename LanesOf<T, kCount>::Type;

template <class Dot>
class Tiles {
 public:
  static constexpr GemmKernel kernel(std::string_view name, Isa isa, Lane lane) {
    return {name, isa, lane, kLanes, Dot::kRows, kWidth, multiply};
  }

  static constexpr GemmKernel float_kernel(std::string_view name, Isa isa) {
    return {name, isa, Lane::f32, kLanes, Dot::kRows, kWidth, multiply, nullptr, score};
  }

  /// For a byte product that can saturate.
  static constexpr GemmKernel trimming_kernel(std::string_view name, Isa isa,
                                              const RemainderKernel& remainders) {
    return {name, isa, Lane::u8i8x4, kLanes, Dot::kRows, kWidth, multiply, &remainders};
  }

 private:
  using Vector = typename Dot::Vector;
  static constexpr Index kVectorBytes = sizeof(Vector);
  static constexpr Index kLanes = kVectorBytes / kLaneBytes;
  static constexpr Index kWidth = kLanes * Dot::kVectors;
  static_assert(64 % kWidth == 0, "blocks of columns and of keys are multiples of 64, and start at a panel");
  static constexpr bool kSumsFloats = std::is_same_v<Vector, Lanes<float, kLanes>>;

  struct Cursor {
    const std::byte* left;
    std::byte* sums;
    std::uintptr_t prefetch;  // not a pointer, as it may run past the end
    Index prefetch_step;
  };

  [[gnu::always_inline]] static Vector load(const void* source) {
    Vector vector;
    __builtin_memcpy(&vector, source, sizeof vector);
    return vector;
  }

  [[gnu::always_inline]] static Vector broadcast(const std::byte* source) {
    std::uint32_t lane;
    __builtin_memcpy(&lane, source, sizeof lane);
    return reinterpret_cast<Vector>(lane - Lanes<std::uint32_t, kLanes>{});
  }

  template <int kRows, int kVectors>
  [[gnu::always_inline]] static void step(Vector (&sums)[kRows][kVectors], const std::byte* left,
                                          Index left_stride, const std::byte* right) {
    Vector weights[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) weights[v] = load(right + v * kVectorBytes);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Vector values = broadcast(left + row * left_stride);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[row][v] = Dot::add(sums[row][v], values, weights[v]);
    }
  }

  template <int kRows, int kVectors>
  [[gnu::always_inline]] static void two_steps(Vector (&sums)[kRows][kVectors], const std::byte* left,
                                               Index left_stride, const std::byte* right) {
    const std::byte* const next_right = right + kWidth * kLaneBytes;
    if constexpr (requires { Dot::add_two; }) {
      Vector weights[kVectors];
      Vector next_weights[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        weights[v] = load(right + v * kVectorBytes);
        next_weights[v] = load(next_right + v * kVectorBytes);
      }
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Vector values = broadcast(left + row * left_stride);
        const Vector next_values = broadcast(left + row * left_stride + kLaneBytes);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          sums[row][v] = Dot::add_two(sums[row][v], values, weights[v], next_values, next_weights[v]);
      }
    } else {
      step(sums, left, left_stride, right);
      step(sums, left + kLaneBytes, left_stride, next_right);
    }
  }

  // Calls `visit(sum, place)` for each vector of a tile, with where it lies in memory.
  template <int kRows, int kVectors, class Visit>
  [[gnu::always_inline]] static void for_each_sum(Vector (&sums)[kRows][kVectors], std::byte* target,
                                                  Index stride, Visit visit) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row, target += stride) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) visit(sums[row][v], target + v * kVectorBytes);
    }
  }

  static void clear(Vector& sum, std::byte* /*place*/) { sum = Vector{}; }
  static void fetch(Vector& sum, std::byte* place) { sum = load(place); }
  static void add_old(Vector& sum, std::byte* place) { sum += load(place); }
  static void keep(Vector& sum, std::byte* place) { __builtin_memcpy(place, &sum, sizeof sum); }

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void tile(const PanelProduct& job, Cursor& cursor) {
    std::byte* const target = cursor.sums;
    const Index sums_stride = job.sums_stride;
    const Index left_stride = job.left_stride;
    const std::byte* left = cursor.left;
    const std::byte* right = job.panel;
    std::uintptr_t prefetch = cursor.prefetch;
    const Index slice = kSumsFloats ? job.slice_steps : 0;
    bool has_old = job.accumulate;
    Index remaining = job.steps;
    do {
      const Index steps = slice != 0 && slice < remaining ? slice : remaining;
      Vector sums[kRows][kVectors];
      for_each_sum(sums, target, sums_stride, clear);
      if (has_old && slice == 0) for_each_sum(sums, target, sums_stride, fetch);
      Index pairs = steps / 2;
      if constexpr (requires { Dot::add_four(sums, left, left_stride, right); }) {
        for (; pairs >= 2; pairs -= 2, left += 4 * kLaneBytes, right += 4 * kWidth * kLaneBytes) {
          for (int i = 0; i < 2; ++i, prefetch += cursor.prefetch_step) prefetch_at(prefetch);
          Dot::add_four(sums, left, left_stride, right);
        }
      }
      for (; pairs > 0; --pairs) {
        if constexpr (kRows <= 2) {
#pragma GCC unroll 8
          for (Index i = 0; i < 2 * kWidth * kLaneBytes; i += 64)
            prefetch_at(reinterpret_cast<std::uintptr_t>(right) + kLookAhead + i);
        }
        prefetch_at(prefetch);
        two_steps(sums, left, left_stride, right);
        prefetch += cursor.prefetch_step;
        left += 2 * kLaneBytes;
        right += 2 * kWidth * kLaneBytes;
      }
      if (steps % 2 != 0) step(sums, left, left_stride, right);  // only the last slice can be odd
      if (has_old && slice != 0) for_each_sum(sums, target, sums_stride, add_old);
      for_each_sum(sums, target, sums_stride, keep);
      has_old = true;
      remaining -= steps;
    } while (remaining > 0);
    cursor = {cursor.left + kRows * left_stride, target + kRows * sums_stride, prefetch,
              cursor.prefetch_step};
  }

  template <int kRows, int kVectors>
  [[gnu::always_inline]] static void tile_of_size(Index rows, Index vectors, const PanelProduct& job,
                                                  Cursor& cursor) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return tile_of_size<kRows - 1, kVectors>(rows, vectors, job, cursor);
    }
    if (vectors == kVectors) return tile<kRows, kVectors>(job, cursor);
    if constexpr (kVectors > 1) tile_of_size<kRows, kVectors - 1>(rows, vectors, job, cursor);
  }

  static void multiply(const PanelProduct& job) {
    const Index tiles = ceil_div(job.rows, Dot::kRows);
    const Index vectors = ceil_div(job.columns, kLanes);
    // The upcoming weights are spread over all the tiles, at most a cache line for each pair of steps.
    const Index step = ceil_div(static_cast<Index>(job.upcoming.size()), tiles * (job.steps / 2) + 1);
    const std::byte* const upcoming = job.upcoming.empty() ? job.panel : job.upcoming.data();
    Cursor cursor{job.left, job.sums, reinterpret_cast<std::uintptr_t>(upcoming), step < 64 ? step : 64};
    for (Index rows = job.rows; rows > 0;) {
      // A tile of one or two rows would wait on its own sums, so the last two tiles share what is left.
      const Index now = rows >= 2 * Dot::kRows ? Dot::kRows : rows > Dot::kRows ? (rows + 1) / 2 : rows;
      tile_of_size<Dot::kRows, Dot::kVectors>(now, vectors, job, cursor);
      rows -= now;
    }
  }

  template <int kRows>
  [[gnu::noinline]] static void score_tile(const PanelProduct& job, const ScoreFinish& finish, Index first) {
    if constexpr (kRows > 1) {
      if (job.rows - first < kRows) return score_tile<kRows - 1>(job, finish, first);
    }
    Vector sums[kRows][Dot::kVectors] = {};
    const std::byte* left = job.left + first * job.left_stride;
    const std::byte* right = job.panel;
#pragma GCC unroll 2
    for (Index steps = job.steps; steps > 0; --steps, left += kLaneBytes, right += kWidth * kLaneBytes) {
      step(sums, left, job.left_stride, right);
    }
    alignas(Vector) static constexpr std::byte kZeros[kWidth * kLaneBytes] = {};
    const ScoreFinish terms = finish;  // a copy, which the stores cannot change
    const Index stride = terms.addends != nullptr ? terms.addends_stride : 0;
    const Index sums_stride = job.sums_stride;
    const Vector scale = terms.scale - Vector{};
    const std::byte* addends = terms.addends != nullptr ? terms.addends + first * stride : kZeros;
    std::byte* target = job.sums + first * sums_stride;
    std::byte* place = terms.greatest + first * terms.greatest_stride;
#pragma GCC unroll 8
    for (int row = 0; row < kRows;
         ++row, addends += stride, target += sums_stride, place += terms.greatest_stride) {
      Vector greatest = load(place);
#pragma GCC unroll 4
      for (int v = 0; v < Dot::kVectors; ++v) {
        Vector result = Dot::add(load(addends + v * kVectorBytes), sums[row][v], scale);
        keep(result, target + v * kVectorBytes);
        greatest = result > greatest ? result : greatest;
      }
      keep(greatest, place);
    }
  }

  static void score(const PanelProduct& job, const ScoreFinish& finish) {
    for (Index row = 0; row < job.rows; row += Dot::kRows) score_tile<Dot::kRows>(job, finish, row);
  }
};

}  // namespace bitwright
