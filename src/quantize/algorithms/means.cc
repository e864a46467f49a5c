#include "quantize/algorithms/means.h"

#include <cmath>

namespace bitwright {
namespace {

// Sums count in units of 2^-48, and have room for 2^30 of the largest terms.
constexpr std::int64_t kUnitsInOne = std::int64_t{1} << 48;
constexpr double kLargestTerm = 0x1p49;

// From [lines][position] to [tap][lines]: the sum of all that each tap reads along a line.
template <class Value>
std::vector<double> sums_by_tap(std::span<const Value> values, const WindowAxis& axis) {
  const Index lines = std::ssize(values) / axis.input;
  std::vector<double> sums(axis.taps * lines);
  for (Index tap = 0; tap < axis.taps; ++tap) {
    Index first = axis.position(0, tap);
    while (first < 0) first += axis.stride;
    const Index end = std::min(axis.position(axis.output - 1, tap) + 1, axis.input);
    for (Index line = 0; line < lines; ++line) {
      double sum = 0;
      for (Index i = first; i < end; i += axis.stride) sum += values[line * axis.input + i];
      sums[tap * lines + line] = sum;
    }
  }
  return sums;
}

}  // namespace

void InputMeans::add(const Tensor& input) {
  if (!view_.has_rows_in(input)) return;
  if (view_.is_conv()) return add_images(input);
  const std::span<const float> values = input.values<float>();
  for (Index start = 0; start < input.size(); start += view_.channels, ++rows_) {
    for (Index channel = 0; channel < view_.channels; ++channel) add_term(channel, values[start + channel]);
  }
}

// Summing over the width, the height and the depth in turn leaves [tap][channel].
void InputMeans::add_images(const Tensor& input) {
  const Window window = view_.window_over(input);
  const Index size = view_.channels * window.input_pixels();
  for (Index start = 0; start < input.size(); start += size, rows_ += window.output_pixels()) {
    std::vector<double> sums = sums_by_tap(input.values<float>().subspan(start, size), window.axes[2]);
    for (const int axis : {1, 0}) sums = sums_by_tap<double>(sums, window.axes[axis]);
    for (Index i = 0; i < std::ssize(sums); ++i)
      add_term(view_.column_of(i % view_.channels, i / view_.channels), sums[i]);
  }
}

void InputMeans::add_term(Index column, double term) {
  if (!(std::abs(term) < kLargestTerm)) {
    is_finite_ = false;
    return;
  }
  const auto whole = static_cast<std::int64_t>(term);
  const auto fraction = static_cast<std::int64_t>((term - static_cast<double>(whole)) * kUnitsInOne);
  sums_[column] += Sum{whole} * kUnitsInOne + fraction;
}

void InputMeans::merge(std::string_view other) {
  ByteReader reader(other);
  rows_ += reader.get<Index>();
  is_finite_ &= reader.get<bool>();
  std::ranges::transform(sums_, reader.get<std::vector<Sum>>(), sums_.begin(), std::plus());
}

std::vector<Tensor> InputMeans::result() const {
  if (rows_ == 0 || !is_finite_) return {};
  std::vector<float> means;
  means.reserve(sums_.size());
  for (const Sum sum : sums_)
    means.push_back(static_cast<float>(static_cast<double>(sum) / kUnitsInOne / static_cast<double>(rows_)));
  return {Tensor::from({std::ssize(means)}, means)};
}

}  // namespace bitwright
