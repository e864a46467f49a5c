// The mean of each column of a layer's input (statistics.h), which is all that bias correction needs.
#pragma once

#include "cluster/bytes.h"
#include "quantize/algorithms/statistics.h"

namespace bitwright {

/// Each token's values, or each image's sums, are added in fixed point. That is exact, so neither the order
/// of the samples nor their batching changes a bit, and ranks can divide them.
class InputMeans {
 public:
  explicit InputMeans(const LayerInputView& view) : view_(view), sums_(view.width()) {}

  void add(const Tensor& input);

  Bytes bytes() const { return to_bytes(rows_, is_finite_, sums_); }
  /// Adds what another's `bytes` hold.
  void merge(std::string_view other);

  /// One float32 [columns]; or none if there were no rows, or some were not finite.
  std::vector<Tensor> result() const;

 private:
  __extension__ using Sum = __int128;

  void add_images(const Tensor& input);
  void add_term(Index column, double term);

  const LayerInputView& view_;
  Index rows_ = 0;
  bool is_finite_ = true;
  std::vector<Sum> sums_;
};

}  // namespace bitwright
