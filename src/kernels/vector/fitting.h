// The inner loops of the accuracy algorithms. They are plain C++ on four lanes, the same on every CPU.
#pragma once

#include "base/shape.h"
#include "formats/scaling.h"

namespace bitwright {

/// The values that one scale lets a format hold: element * step, for elements from `lowest` to `highest`.
struct Grid {
  float multiplier = 1;  ///< about 1 / step
  float step = 1;
  float lowest = 0;
  float highest = 0;

  bool operator==(const Grid&) const = default;
};

/// The gap between neighbouring elements near x is the greater of `least`, and `relative` times the power of
/// two at or below |x|. The defaults are those of integers.
struct Spacing {
  float relative = 0;
  float least = 1;
};

/// The element nearest to each value. `elements` may be `values`.
void nearest_elements(const float* values, const Grid& grid, Spacing spacing, float* elements, Index n);

/// The nearest value on its own grid, for each value. `rounded` may be `values`.
void round_to_grids(const float* values, const Grid* grids, Spacing spacing, float* rounded, Index n);

/// The sum of importance * (value - its nearest on the grid)^2.
float rounding_error(const float* values, const float* importance, const Grid& grid, Spacing spacing,
                     Index n);

/// y += factor * x
void add_multiple(float factor, const float* x, float* y, Index n);
/// y += (a - b)^2
void add_squared_differences(const float* a, const float* b, float* y, Index n);
/// squares += x^2, and peaks = max(peaks, |x|)
void add_squares_and_peaks(const float* x, float* squares, float* peaks, Index n);
float sum_of_products(const float* a, const float* b, Index n);

struct RunSums {
  float values = 0;
  float magnitudes = 0;
  float squares = 0;
};
RunSums sum_run(const float* x, Index n);

/// y[i] = x[places[i]], or 0 where the place is negative.
void gather_or_zero(const float* x, const Index* places, float* y, Index n);

}  // namespace bitwright
