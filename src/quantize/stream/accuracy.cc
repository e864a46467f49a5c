#include "quantize/stream/accuracy.h"

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "ops/registry.h"

namespace bitwright {

Tensor as_float(const Tensor& tensor) {
  return tensor.dtype() == DType::f32 ? tensor
                                      : compute("Cast", {tensor}, {{"to", static_cast<Index>(DType::f32)}});
}

void AccuracyMeter::add(const Tensor& reference, const Tensor& other) {
  has_samples_ = true;
  if (reference.shape() != other.shape()) {
    shapes_differed_ = true;
    max_error_ = INFINITY;
    return;
  }
  const Tensor x = as_float(reference);
  const Tensor y = as_float(other);
  max_error_ = std::max(max_error_, add_errors(x.values<float>(), y.values<float>(), sums_));
  if (is_floating(reference.dtype()) && x.shape().size() == 2 && x.shape()[1] > 1) {
    add_choices(x.values<float>(), y.values<float>(), x.shape()[1]);
  }
}

void AccuracyMeter::add_choices(std::span<const float> reference, std::span<const float> other,
                                Index classes) {
  const auto choice = [&](std::span<const float> scores, Index start) {
    return std::ranges::max_element(scores.subspan(start, classes)) - scores.begin();
  };
  for (Index start = 0; start < std::ssize(reference); start += classes) {
    ++rows_;
    if (choice(reference, start) == choice(other, start)) ++agreeing_rows_;
  }
}

Accuracy AccuracyMeter::result(const std::string& name) const {
  Accuracy accuracy{name, INFINITY, 1, 1, 1, max_error_};
  if (rows_ > 0) accuracy.top1 = static_cast<double>(agreeing_rows_) / static_cast<double>(rows_);
  if (std::isinf(max_error_)) return {name, -INFINITY, 0, 0, 0, max_error_, accuracy.top1};
  if (sums_.ee == 0) return accuracy;
  accuracy.sqnr = 10 * std::log10(sums_.xx / sums_.ee);
  accuracy.cosine = sums_.cosine();
  accuracy.pcc = sums_.pcc();
  accuracy.gain = sums_.xx > 0 ? (sums_.xx + sums_.xe) / sums_.xx : 0;
  return accuracy;
}

Index sample_count(const std::vector<ValueInfo>& inputs, const Batch& batch) {
  const auto first = inputs.empty() ? batch.arrays.end() : batch.arrays.find(inputs[0].name);
  return first != batch.arrays.end() && first->second.shape().size() > 1 ? first->second.shape()[0] : 1;
}

}  // namespace bitwright
