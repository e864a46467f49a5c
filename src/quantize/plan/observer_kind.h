#pragma once

#include <compare>
#include <cstdint>

namespace bitwright {

/// How a range is read from what was observed.
struct ObserverKind {
  enum class Method : std::uint8_t { minmax, percentile, mse, histogram };

  Method method = Method::minmax;
  double percentile = 99.99;  ///< the share of values, in percent, that each end of the range must cover

  /// Whether it reads an Observer's counts. `histogram` has its own (calibrate/histogram.h).
  bool needs_counts() const { return method == Method::percentile || method == Method::mse; }
  auto operator<=>(const ObserverKind&) const = default;
};

}  // namespace bitwright
