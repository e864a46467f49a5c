#include "quantize/calibrate/histogram.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace bitwright {
namespace {

constexpr int kHistogramBins = HistogramObserver::kBins;
// When the range grows, each bin's count moves in this many equal parts.
constexpr int kPartsOfBin = 16;
// The share of all values by which the search moves an end.
constexpr double kSearchStep = 1e-5;

int histogram_bin(float value, Range range) {
  if (range.low == range.high) return kHistogramBins / 2;
  const float position = (value - range.low) * kHistogramBins / (range.high - range.low);
  return position < kHistogramBins ? static_cast<int>(position) : kHistogramBins - 1;
}

// Point `i` of torch.linspace(low, high, intervals + 1), which counts each half from its own end.
float evenly_spaced(Range range, int intervals, int i) {
  const float step = (range.high - range.low) / static_cast<float>(intervals);
  return i < (intervals + 1) / 2 ? std::fma(step, static_cast<float>(i), range.low)
                                 : std::fma(-step, static_cast<float>(intervals - i), range.high);
}

// Of x squared.
float square_integral(float from, float to) { return (to * to * to - from * from * from) / 3; }

}  // namespace

void HistogramObserver::add(std::span<const float> values) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  Range seen = is_empty() ? Range{kInfinity, -kInfinity} : extremes_;
  for (const float value : values) {
    if (std::isfinite(value)) seen = {std::min(seen.low, value), std::max(seen.high, value)};
  }
  if (seen.low > seen.high) return;
  widen(seen);
  std::vector<Index> added(kBins, 0);
  for (const float value : values) {
    if (std::isfinite(value)) ++added[histogram_bin(value, seen)];
  }
  for (int i = 0; i < kBins; ++i) counts_[i] += static_cast<float>(added[i]);
}

void HistogramObserver::write(ByteWriter& writer) const {
  writer.put(extremes_);
  writer.put(counts_);
}

HistogramObserver HistogramObserver::read(ByteReader& reader) {
  HistogramObserver observer;
  observer.extremes_ = reader.get<Range>();
  observer.counts_ = reader.get<std::vector<float>>();
  return observer;
}

void HistogramObserver::widen(Range wider) {
  if (!is_empty() && wider.low == extremes_.low && wider.high == extremes_.high) return;
  std::vector<float> moved(kBins, 0);
  if (!is_empty() && extremes_.low == extremes_.high) {
    moved[histogram_bin(extremes_.low, wider)] = counts_[kBins / 2];
  } else if (!is_empty()) {
    constexpr int kParts = kBins * kPartsOfBin;
    const float half_part = (extremes_.high - extremes_.low) / kParts / 2;
    int bin = 0;
    for (int part = 0; part < kParts; ++part) {
      const float centre = evenly_spaced(extremes_, kParts, part) + half_part;
      while (bin < kBins - 1 && evenly_spaced(wider, kBins, bin + 1) <= centre) ++bin;
      moved[bin] += counts_[part / kPartsOfBin] / kPartsOfBin;
    }
  }
  counts_ = std::move(moved);
  extremes_ = wider;
}

// The squared error when bins `first` to `last` are cut into one cell for each code, and each value, taken to
// lie anywhere in its bin, moves to the centre of the nearest cell.
float HistogramObserver::error(int first, int last, int bits) const {
  const double exact_width = (static_cast<double>(extremes_.high) - extremes_.low) / kBins;
  const double cells = std::ldexp(1.0, bits);
  const auto width = static_cast<float>(exact_width);
  const auto cell = static_cast<float>(exact_width * (last - first + 1) / cells);
  if (cell == 0) return 0;
  const float half = cell / 2;
  const auto cell_of = [&](double x) {
    return static_cast<float>(std::clamp(std::floor(x / cell), 0.0, cells - 1));
  };
  double total = 0;
  for (int i = 0; i < kBins; ++i) {
    const float begin = static_cast<float>(i - first) * width;
    const float end = begin + width;
    const float first_cell = cell_of(begin);
    const float last_cell = cell_of(end);
    const float density = counts_[i] / width;
    total += density * square_integral(begin - (first_cell + 0.5F) * cell, half) +
             (last_cell - first_cell - 1) * (density * square_integral(-half, half)) +
             density * square_integral(-half, end - (last_cell * cell + half));
  }
  return static_cast<float>(total);
}

// Draws in whichever end the next step moves further, until the error first rises.
Range HistogramObserver::range(int bits) const {
  const float width = (extremes_.high - extremes_.low) / kBins;
  if (width == 0 || !std::isfinite(width)) return extremes_;
  std::vector<float> running;
  double sum = 0;
  for (const float count : counts_) running.push_back(static_cast<float>(sum += count));
  const double total = running.back();

  int first = 0;
  int last = kBins - 1;
  float least = std::numeric_limits<float>::infinity();
  for (double low_share = 0, high_share = 1; low_share < high_share;) {
    int left = first;
    int right = last;
    while (left < last && running[left] < static_cast<float>((low_share + kSearchStep) * total)) ++left;
    while (right > first && running[right] > static_cast<float>((high_share - kSearchStep) * total)) --right;
    if (left - first > last - right) {
      right = last;
      low_share += kSearchStep;
    } else {
      left = first;
      high_share -= kSearchStep;
    }
    if (left == first && right == last) continue;
    const float candidate = error(left, right, bits);
    if (candidate > least) break;
    least = candidate;
    first = left;
    last = right;
  }
  return {extremes_.low + width * static_cast<float>(first),
          extremes_.low + width * static_cast<float>(last + 1)};
}

}  // namespace bitwright
