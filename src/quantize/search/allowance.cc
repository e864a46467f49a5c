#include "quantize/search/allowance.h"

#include <algorithm>
#include <cmath>

namespace bitwright {

std::optional<double> allowance_from(std::vector<NoiseReading> readings) {
  // A reading says little about noises far from its own: at most 8 times more, or 30 times less.
  constexpr double kLeastExcess = -2.1;
  constexpr double kMostExcess = 3.4;
  std::erase_if(readings,
                [](const NoiseReading& each) { return each.noise <= 0 || !std::isfinite(each.noise); });
  if (readings.empty()) return std::nullopt;
  for (NoiseReading& each : readings)
    each.excess = each.excess < kMostExcess ? std::max(each.excess, kLeastExcess) : kMostExcess;
  std::ranges::stable_sort(readings, std::greater(), &NoiseReading::noise);

  // The noisiest plan that met the budget, and the next one above it.
  const auto met = std::ranges::find_if(readings, [](const NoiseReading& each) { return each.excess <= 0; });
  if (met == readings.begin()) return met->noise * std::exp(-met->excess);
  const NoiseReading& missed = *std::prev(met);
  if (met == readings.end()) return missed.noise * std::exp(-missed.excess);
  return met->noise * std::pow(missed.noise / met->noise, -met->excess / (missed.excess - met->excess));
}

}  // namespace bitwright
