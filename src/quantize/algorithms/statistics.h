// What the algorithms know of a layer's input. To them a layer is a matrix product: a row of its input is a
// token, or all that a convolution's window covers at one pixel, as [group][tap][channel].
#pragma once

#include "ops/window.h"
#include "quantize/algorithms/matrices.h"
#include "quantize/layers/layers.h"

namespace bitwright {

/// How a linear layer or a convolution reads a tensor. Layers that read it alike share their statistics.
struct LayerInputView {
  /// `first` is the layer's first node.
  LayerInputView(const Layer& layer, const Node& first);

  bool is_conv() const { return !kernel.empty(); }
  Index taps() const { return element_count(kernel); }
  /// The terms of one output's sum.
  Index depth() const { return taps() * channels / groups; }
  Index width() const { return taps() * channels; }
  Index channel_of(Index column) const {
    const Index per_group = channels / groups;
    return column / depth() * per_group + column % per_group;
  }
  Index column_of(Index channel, Index tap) const {
    const Index per_group = channels / groups;
    return (channel / per_group * taps() + tap) * per_group + channel % per_group;
  }

  /// False if the tensor is empty or not float32. Throws if the layer cannot read its shape.
  bool has_rows_in(const Tensor& input) const;
  Window window_over(const Tensor& input) const;

  std::string value;
  std::string key;  ///< equal for equal views
  Index channels;
  Index groups = 1;
  Shape kernel;
  WindowAttributes window;
};

struct InputStatistics {
  enum Line : std::uint8_t { kMean, kMeanSquare, kMeanMagnitude, kLow, kHigh, kLines };

  /// From `InputSums::summary`, which must not have been empty.
  explicit InputStatistics(std::span<const Constant> summary);

  /// One figure for each column.
  std::span<const float> operator[](Line line) const {
    return columns.values<float>().subspan(line * columns.shape()[1], columns.shape()[1]);
  }
  /// How much an error in a weight costs, for each column. A corrected bias takes away the mean's part.
  std::vector<float> energies(bool without_mean) const;

  Index rows;
  Tensor columns;
  Tensor examples;  ///< [some, channels]: tokens or pixels, drawn evenly from all
};

/// Rows are summed in runs of a fixed length, in order, so that batching does not change a bit.
class InputSums {
 public:
  InputSums(const LayerInputView& view, bool with_products, ThreadPool& pool);
  static std::size_t bytes(const LayerInputView& view, bool with_products);

  void add(const Tensor& input);
  /// Follows the last `add`. Empty if there were no rows, or some were not finite.
  std::vector<Tensor> summary();
  /// Follows `summary`: [groups, depth, depth], whose lower triangles are the sums of x x^T.
  const Tensor& products() const { return products_; }

 private:
  void add_images(const Tensor& input);
  void advance(Index rows);
  void sum_pending();
  void draw_examples();

  const LayerInputView& view_;
  Multiplier multiplier_;
  Index rows_ = 0;  // without those that are pending
  Index pending_rows_ = 0;
  Tensor pending_;  // [column][row]
  std::vector<std::array<double, InputStatistics::kLines>> columns_;
  Tensor examples_;
  Tensor products_;
};

}  // namespace bitwright
