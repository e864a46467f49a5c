// Learning, from whole plans that were run, how much noise a budget allows.
#pragma once

#include <optional>
#include <vector>

namespace bitwright {

/// A plan's noise, and how that fared: see `Criterion::excess`.
struct NoiseReading {
  double noise = 0;
  double excess = 0;
};

/// The noise at which the excess would be 0. Absent if no reading has any noise.
std::optional<double> allowance_from(std::vector<NoiseReading> readings);

}  // namespace bitwright
