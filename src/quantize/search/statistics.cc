#include "quantize/search/statistics.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace bitwright {
namespace {

// The chance that |t| is below sqrt(degrees) tan(angle): a finite series for whole degrees of freedom.
double central_t_probability(double angle, Index degrees) {
  const double cosine = std::cos(angle);
  const bool is_odd = degrees % 2 == 1;
  double term = is_odd ? cosine : 1;
  double sum = 0;
  for (Index power = is_odd ? 1 : 0; power <= degrees - 2; power += 2) {
    sum += term;
    term *= cosine * cosine * static_cast<double>(power + 1) / static_cast<double>(power + 2);
  }
  return is_odd ? (angle + std::sin(angle) * sum) * 2 / std::numbers::pi : std::sin(angle) * sum;
}

}  // namespace

double t_quantile(double tail, Index degrees) {
  degrees = std::max<Index>(degrees, 1);
  double low = 0;
  double high = std::numbers::pi / 2;
  for (int step = 0; step < 40; ++step) {
    const double middle = (low + high) / 2;
    (central_t_probability(middle, degrees) < 1 - 2 * tail ? low : high) = middle;
  }
  return std::sqrt(static_cast<double>(degrees)) * std::tan(high);
}

double jackknife_error(const std::vector<double>& left_out) {
  const auto count = static_cast<double>(left_out.size());
  const double mean = std::accumulate(left_out.begin(), left_out.end(), 0.0) / count;
  double squares = 0;
  for (const double value : left_out) squares += (value - mean) * (value - mean);
  return std::sqrt(squares * (count - 1) / count);
}

Interval wilson_interval(double proportion, double count, double z) {
  const double pull = z * z / count;
  const double centre = (proportion + pull / 2) / (1 + pull);
  const double radius = std::sqrt(pull * proportion * (1 - proportion) + pull * pull / 4) / (1 + pull);
  return {std::clamp(centre - radius, 0.0, proportion), std::clamp(centre + radius, proportion, 1.0)};
}

}  // namespace bitwright
