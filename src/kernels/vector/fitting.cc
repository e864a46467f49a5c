#include "kernels/vector/fitting.h"

#include <bit>
#include <cstring>

namespace bitwright {
namespace {

constexpr Index kLanes = 4;
using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
using Words = std::int32_t __attribute__((vector_size(kLanes * sizeof(float))));

// A run's last values are followed by zeros.
inline Floats load(const float* x, Index count) {
  Floats lanes = {};
  std::memcpy(&lanes, x, count * sizeof(float));
  return lanes;
}
inline void store(Floats lanes, float* y, Index count) { std::memcpy(y, &lanes, count * sizeof(float)); }
inline Floats spread(float x) { return Floats{x, x, x, x}; }
inline float total(Floats lanes) { return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]); }
inline Floats greater(Floats a, Floats b) { return a > b ? a : b; }
inline Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
inline Floats masked(Floats x, std::int32_t mask) {
  return std::bit_cast<Floats>(std::bit_cast<Words>(x) & mask);
}

// Calls `body(first, count)` for each vector of a run.
template <class Body>
inline __attribute__((always_inline)) void for_each_vector(Index n, const Body& body) {
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, n - i);
}

// Adding 1.5 * 2^23 gaps leaves no bits for a fraction of a gap, so the sum is rounded to even.
inline Floats snap(Floats x, Floats lowest, Floats highest, Spacing spacing) {
  constexpr float kGaps = 0x1.8p23F;
  x = lesser(greater(x, lowest), highest);
  const Floats shift =
      greater(masked(x, 0x7F800000) * (spacing.relative * kGaps), spread(spacing.least * kGaps));
  return (x + shift) - shift;
}

inline Floats element_of(Floats value, const Grid& grid, Spacing spacing) {
  return snap(value * grid.multiplier, spread(grid.lowest), spread(grid.highest), spacing);
}

}  // namespace

void nearest_elements(const float* values, const Grid& grid, Spacing spacing, float* elements, Index n) {
  for_each_vector(n, [=](Index i, Index count) {
    store(element_of(load(values + i, count), grid, spacing), elements + i, count);
  });
}

void round_to_grids(const float* values, const Grid* grids, Spacing spacing, float* rounded, Index n) {
  for_each_vector(n, [=](Index i, Index count) {
    const auto field = [&](float Grid::* member) {
      Floats lanes = {};
      for (Index lane = 0; lane < count; ++lane) lanes[lane] = grids[i + lane].*member;
      return lanes;
    };
    const Floats scaled = load(values + i, count) * field(&Grid::multiplier);
    store(snap(scaled, field(&Grid::lowest), field(&Grid::highest), spacing) * field(&Grid::step),
          rounded + i, count);
  });
}

float rounding_error(const float* values, const float* importance, const Grid& grid, Spacing spacing,
                     Index n) {
  Floats sums = {};
  for_each_vector(n, [&](Index i, Index count) {
    const Floats value = load(values + i, count);
    const Floats error = value - element_of(value, grid, spacing) * grid.step;
    sums += error * error * load(importance + i, count);
  });
  return total(sums);
}

void add_multiple(float factor, const float* x, float* y, Index n) {
  for_each_vector(n, [=](Index i, Index count) {
    store(load(y + i, count) + load(x + i, count) * factor, y + i, count);
  });
}

void add_squared_differences(const float* a, const float* b, float* y, Index n) {
  for_each_vector(n, [=](Index i, Index count) {
    const Floats difference = load(a + i, count) - load(b + i, count);
    store(load(y + i, count) + difference * difference, y + i, count);
  });
}

void add_squares_and_peaks(const float* x, float* squares, float* peaks, Index n) {
  for_each_vector(n, [=](Index i, Index count) {
    const Floats lanes = load(x + i, count);
    store(load(squares + i, count) + lanes * lanes, squares + i, count);
    store(greater(masked(lanes, INT32_MAX), load(peaks + i, count)), peaks + i, count);
  });
}

float sum_of_products(const float* a, const float* b, Index n) {
  Floats sums = {};
  for_each_vector(n, [&](Index i, Index count) { sums += load(a + i, count) * load(b + i, count); });
  return total(sums);
}

RunSums sum_run(const float* x, Index n) {
  Floats values = {};
  Floats magnitudes = {};
  Floats squares = {};
  for_each_vector(n, [&](Index i, Index count) {
    const Floats lanes = load(x + i, count);
    values += lanes;
    magnitudes += masked(lanes, INT32_MAX);
    squares += lanes * lanes;
  });
  return {total(values), total(magnitudes), total(squares)};
}

void gather_or_zero(const float* x, const Index* places, float* y, Index n) {
  for (Index i = 0; i < n; ++i) y[i] = places[i] < 0 ? 0 : x[places[i]];
}

}  // namespace bitwright
