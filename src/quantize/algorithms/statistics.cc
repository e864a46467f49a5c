#include "quantize/algorithms/statistics.h"

#include <algorithm>
#include <cmath>

#include "formats/steps.h"
#include "kernels/vector/fitting.h"

namespace bitwright {
namespace {

constexpr Index kRunRows = 256;
constexpr Index kRunStride = kRunRows + 16;  // off a power of two, for the cache's sets
constexpr Index kExamples = 256;

// [tap][pixel]: where in a channel's plane each tap reads, for `count` output pixels from `first` on.
std::vector<Index> tap_places(const Window& window, Index first, Index count) {
  std::vector<Index> places(window.taps() * count);
  WindowCursor cursor(window, first);
  for (Index pixel = 0; pixel < count; ++pixel, cursor.advance()) {
    Index tap = 0;
    cursor.for_each_tap([&](Index place) { places[tap++ * count + pixel] = place; });
  }
  return places;
}

}  // namespace

LayerInputView::LayerInputView(const Layer& layer, const Node& first)
    : value(layer.inputs[0].value), channels(layer.weights[0].layout.row_length()) {
  if (layer.kernel == Layer::Kernel::conv) {
    const Shape& shape = layer.weights[0].constant.shape();
    Attributes attributes(first);
    window = WindowAttributes(attributes);
    groups = first.get<Index>("group", 1);
    channels = shape[1] * groups;
    kernel.assign(shape.begin() + 2, shape.end());
  }
  key = text("{} {} {} {} {} {} {} {}", channels, groups, to_string(kernel), window.auto_pad,
             to_string(window.strides), to_string(window.dilations), to_string(window.pads), value);
}

bool LayerInputView::has_rows_in(const Tensor& input) const {
  if (input.dtype() != DType::f32 || input.size() == 0) return false;
  const Shape& shape = input.shape();
  const bool fits = is_conv() ? shape.size() == kernel.size() + 2 && shape[1] == channels
                              : !shape.empty() && shape.back() == channels;
  if (!fits) fail("a layer of {} channels cannot read \"{}\" of shape {}", channels, value, to_string(shape));
  return true;
}

Window LayerInputView::window_over(const Tensor& input) const {
  return window.resolve({input.shape().begin() + 2, input.shape().end()}, kernel);
}

InputStatistics::InputStatistics(std::span<const Constant> summary)
    : rows(summary[0].load().values<Index>()[0]), columns(summary[1].load()), examples(summary[2].load()) {}

std::vector<float> InputStatistics::energies(bool without_mean) const {
  // Float32 cannot tell a smaller variance from none.
  constexpr float kLeastShare = 1e-5F;
  const std::span<const float> means = (*this)[kMean];
  std::vector<float> result((*this)[kMeanSquare].begin(), (*this)[kMeanSquare].end());
  for (std::size_t i = 0; without_mean && i < result.size(); ++i)
    result[i] = std::max(result[i] - means[i] * means[i], result[i] * kLeastShare);
  return result;
}

InputSums::InputSums(const LayerInputView& view, bool with_products, ThreadPool& pool)
    : view_(view),
      multiplier_(pool),
      pending_(DType::f32, {view.width(), kRunStride}),
      columns_(view.width()),
      examples_(DType::f32, {kExamples, view.channels}) {
  if (with_products) products_ = zeros({view.groups, view.depth(), view.depth()});
}

std::size_t InputSums::bytes(const LayerInputView& view, bool with_products) {
  constexpr Index kFloatsOfSums = 16;
  return sizeof(float) * (view.width() * (kRunStride + kFloatsOfSums + (with_products ? view.depth() : 0)) +
                          kExamples * view.channels);
}

void InputSums::add(const Tensor& input) {
  if (!view_.has_rows_in(input)) return;
  if (view_.is_conv()) return add_images(input);
  const Index channels = view_.channels;
  for (Index row = 0, rows = input.size() / channels; row < rows;) {
    const Index count = std::min(rows - row, kRunRows - pending_rows_);
    vector_kernels().transpose(&input.values<float>()[row * channels], channels,
                               Rows::of(pending_).data + pending_rows_, kRunStride, count, channels);
    advance(count);
    row += count;
  }
}

void InputSums::add_images(const Tensor& input) {
  const Window window = view_.window_over(input);
  const Index taps = window.taps();
  const Index plane = window.input_pixels();
  const Rows pending = Rows::of(pending_);
  for (Index image = 0; image < input.shape()[0]; ++image) {
    const float* const planes = &input.values<float>()[image * view_.channels * plane];
    for (Index pixel = 0; pixel < window.output_pixels();) {
      const Index count = std::min(window.output_pixels() - pixel, kRunRows - pending_rows_);
      const std::vector<Index> places = tap_places(window, pixel, count);
      for (Index channel = 0; channel < view_.channels; ++channel) {
        for (Index tap = 0; tap < taps; ++tap) {
          const Index column = view_.column_of(channel, tap);
          gather_or_zero(planes + channel * plane, &places[tap * count], pending[column] + pending_rows_,
                         count);
        }
      }
      advance(count);
      pixel += count;
    }
  }
}

void InputSums::advance(Index rows) {
  pending_rows_ += rows;
  if (pending_rows_ == kRunRows) sum_pending();
}

void InputSums::sum_pending() {
  constexpr Index kStrip = 192;  // rows of the triangle
  if (pending_rows_ == 0) return;
  const Rows pending = Rows::of(pending_);
  const VectorKernels& kernels = vector_kernels();
  for (Index column = 0; column < std::ssize(columns_); ++column) {
    const RunSums sums = sum_run(pending[column], pending_rows_);
    const Range range = kernels.range(pending[column], pending_rows_);
    auto& [values, squares, magnitudes, low, high] = columns_[column];
    values += sums.values;
    squares += sums.squares;
    magnitudes += sums.magnitudes;
    low = std::min<double>(low, range.low);
    high = std::max<double>(high, range.high);
  }
  const Index depth = view_.depth();
  for (Index start = 0; products_.size() > 0 && start < view_.width(); start += depth) {
    for (Index first = 0; first < depth; first += kStrip) {
      const Index end = std::min(first + kStrip, depth);
      multiplier_.add_product(pending.from(start + first, 0), pending.from(start, 0).by_columns(),
                              Rows::of(products_).from(start + first, 0), {end - first, end, pending_rows_});
    }
  }
  draw_examples();
  rows_ += std::exchange(pending_rows_, 0);
}

// A reservoir, whose draws depend only on a row's number. A window gives its middle pixel.
void InputSums::draw_examples() {
  const Index per_group = view_.channels / view_.groups;
  const Index depth = view_.depth();
  const Rows pending = Rows::of(pending_).from(view_.taps() / 2 * per_group, 0);
  for (Index i = 0; i < pending_rows_; ++i) {
    const Index row = rows_ + i;
    const Index slot = row < kExamples ? row : random_key(0, 0, row) % (row + 1);
    if (slot >= kExamples) continue;
    float* const example = Rows::of(examples_)[slot];
    for (Index group = 0; group < view_.groups; ++group)
      vector_kernels().transpose(pending[group * depth] + i, kRunStride, example + group * per_group,
                                 per_group, per_group, 1);
  }
}

std::vector<Tensor> InputSums::summary() {
  sum_pending();
  if (rows_ == 0) return {};
  Tensor columns(DType::f32, {InputStatistics::kLines, view_.width()});
  const Rows lines = Rows::of(columns);
  for (Index column = 0; column < view_.width(); ++column) {
    if (!std::isfinite(static_cast<float>(columns_[column][InputStatistics::kMeanSquare]))) return {};
    for (Index line = 0; line < InputStatistics::kLines; ++line) {
      const double count = line < InputStatistics::kLow ? static_cast<double>(rows_) : 1;
      lines[line][column] = static_cast<float>(columns_[column][line] / count);
    }
  }
  const Tensor examples(DType::f32, {std::min(rows_, kExamples), view_.channels}, examples_.bytes());
  return {Tensor::from<Index>({1}, {rows_}), columns, examples.clone()};
}

}  // namespace bitwright
