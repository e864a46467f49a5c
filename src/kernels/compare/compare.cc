#include "kernels/compare/compare.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/vector/vector.h"

namespace bitwright {
namespace {

constexpr std::size_t kLeadingClasses = 8;
constexpr double kMagnification = 4;

// Of two vectors, given their dot product and squared lengths. Two zero vectors agree.
double cosine_of(double dot, double first, double second) {
  if (first <= 0 || second <= 0) return first <= 0 && second <= 0 ? 1 : 0;
  return std::clamp(dot / std::sqrt(first) / std::sqrt(second), -1.0, 1.0);
}

// The places of the largest entries, the largest first, and the earlier of two equal ones first.
std::span<const std::size_t> leading(std::span<const float> row,
                                     std::array<std::size_t, kLeadingClasses>& places) {
  std::size_t count = 0;
  for (std::size_t i = 0; i < row.size(); ++i) {
    if (count == kLeadingClasses && !(row[i] > row[places.back()])) continue;
    count = std::min(count + 1, kLeadingClasses);
    std::size_t at = count - 1;
    for (; at > 0 && row[i] > row[places[at - 1]]; --at) places[at] = places[at - 1];
    places[at] = i;
  }
  return std::span(places).first(count);
}

bool are_probabilities(std::span<const float> row) {
  return std::ranges::all_of(row, [](float x) { return x >= 0; }) &&
         std::abs(std::accumulate(row.begin(), row.end(), 0.0) - 1) < 1e-3;
}

// Unlike a Range's, it may be negative, as all of GPT-2's logits are.
double largest(const float* x, Index n) {
  return std::accumulate(x, x + n, x[0], [](float most, float each) { return each > most ? each : most; });
}

// With u = log(q / p), the divergence is the sum of p (exp(u) - 1 - u). No term is negative, so a small
// divergence is not lost in the rounding of large terms.
double divergence_of_logits(const float* x, const float* y, float* p, float* q, Index n) {
  const VectorKernels& kernels = vector_kernels();
  kernels.shifted_exp(x, p, n);
  kernels.shifted_exp(y, q, n);
  const double p_sum = std::accumulate(p, p + n, 0.0);
  const double q_sum = std::accumulate(q, q + n, 0.0);
  const double shift = (largest(x, n) + std::log(p_sum)) - (largest(y, n) + std::log(q_sum));
  const double q_scale = p_sum / q_sum;
  double sum = 0;
  for (Index i = 0; i < n; ++i) {
    const double u = p[i] > 0 ? static_cast<double>(y[i]) - x[i] + shift : 1;
    const double series = p[i] * u * u * (1.0 / 2 + u * (1.0 / 6 + u * (1.0 / 24 + u * (1.0 / 120))));
    sum += std::abs(u) < 0.1 ? series : q[i] * q_scale - p[i] * (1 + u);
  }
  return sum / p_sum;
}

}  // namespace

void ErrorSums::add(const ErrorSums& other, double times) {
  count += times * other.count;
  x += times * other.x;
  e += times * other.e;
  xx += times * other.xx;
  xe += times * other.xe;
  ee += times * other.ee;
}

double ErrorSums::cosine() const { return ee <= 0 ? 1 : cosine_of(xx + xe, xx, xx + 2 * xe + ee); }

double ErrorSums::pcc() const {
  if (ee <= 0) return 1;
  const double y = x + e;
  return cosine_of(xx + xe - x * y / count, xx - x * x / count, xx + 2 * xe + ee - y * y / count);
}

double add_errors(std::span<const float> reference, std::span<const float> other, ErrorSums& sums) {
  ErrorSums own = sums;  // a local stays in registers
  double largest = 0;
  for (std::size_t i = 0; i < reference.size(); ++i) {
    const double x = reference[i];
    const double e = other[i] - x;
    if (!std::isfinite(e)) {
      if (x != other[i] && !(std::isnan(x) && std::isnan(other[i]))) largest = INFINITY;
      continue;
    }
    own.count += 1;
    own.x += x;
    own.e += e;
    own.xx += x * x;
    own.xe += x * e;
    own.ee += e * e;
    largest = std::max(largest, std::abs(e));
  }
  sums = own;
  return largest;
}

ChoiceDifference compare_choices(std::span<const float> reference, std::span<const float> other) {
  std::array<std::size_t, kLeadingClasses> places{};
  const std::span<const std::size_t> leaders = leading(reference, places);
  const std::size_t first = leaders[0];
  const auto error = [&](std::size_t i) { return static_cast<double>(other[i]) - reference[i]; };
  bool rises = false;
  bool falls = false;
  double sum = 0;
  double squares = 0;
  for (const std::size_t rival : leaders.subspan(1)) {
    const double gap = static_cast<double>(reference[first]) - reference[rival];
    const double gain = error(rival) - error(first);
    if (!std::isfinite(gain)) continue;  // a masked class
    rises |= kMagnification * gain > gap;
    falls |= -kMagnification * gain > gap;
    sum += gain;
    squares += gain * gain;
  }
  const auto count = static_cast<double>(leaders.size());
  return {static_cast<std::size_t>(std::ranges::max_element(other) - other.begin()) != first,
          ((rises ? 1 : 0) + (falls ? 1 : 0)) / (2 * kMagnification), (squares - sum * sum / count) / count};
}

double divergence(std::span<const float> reference, std::span<const float> other,
                  std::vector<float>& scratch) {
  const Index n = std::ssize(reference);
  scratch.resize(4 * n);
  float* const p = scratch.data();
  float* const q = p + n;
  if (!are_probabilities(reference)) return divergence_of_logits(reference.data(), other.data(), p, q, n);
  const auto logit = [](float probability) { return std::log(std::max(probability, 1e-30F)); };
  std::ranges::transform(reference, q + n, logit);
  std::ranges::transform(other, q + 2 * n, logit);
  return divergence_of_logits(q + n, q + 2 * n, p, q, n);
}

}  // namespace bitwright
