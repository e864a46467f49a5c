#include "quantize/accuracy.h"

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "ops/registry.h"

namespace bitwright {
namespace {

Tensor as_float(const Tensor& tensor) {
  return tensor.dtype() == DType::f32 ? tensor
                                      : compute("Cast", {tensor}, {{"to", static_cast<Index>(DType::f32)}});
}

// Of two vectors, given their dot product and squared lengths. Two zero vectors agree.
double cosine(double dot, double first, double second) {
  if (first <= 0 || second <= 0) return first <= 0 && second <= 0 ? 1 : 0;
  return std::clamp(dot / std::sqrt(first) / std::sqrt(second), -1.0, 1.0);
}

}  // namespace

void AccuracyMeter::add(const Tensor& reference, const Tensor& other) {
  has_samples_ = true;
  if (reference.shape() != other.shape()) {
    shapes_differed_ = true;
    max_error_ = INFINITY;
    return;
  }
  const Tensor x = as_float(reference);
  const Tensor y = as_float(other);
  add_elements(x.values<float>(), y.values<float>());
  if (is_floating(reference.dtype()) && x.shape().size() == 2 && x.shape()[1] > 1) {
    add_choices(x.values<float>(), y.values<float>(), x.shape()[1]);
  }
}

void AccuracyMeter::add_elements(std::span<const float> reference, std::span<const float> other) {
  for (std::size_t i = 0; i < reference.size(); ++i) {
    const double x = reference[i];
    const double e = other[i] - x;
    if (!std::isfinite(e)) {
      if (x != other[i] && !(std::isnan(x) && std::isnan(other[i]))) max_error_ = INFINITY;
      continue;
    }
    count_ += 1;
    x_ += x;
    e_ += e;
    xx_ += x * x;
    xe_ += x * e;
    ee_ += e * e;
    max_error_ = std::max(max_error_, std::abs(e));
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
  if (ee_ == 0) return accuracy;
  const double y = x_ + e_;
  const double xy = xx_ + xe_;
  const double yy = xx_ + 2 * xe_ + ee_;
  accuracy.sqnr = 10 * std::log10(xx_ / ee_);
  accuracy.cosine = cosine(xy, xx_, yy);
  accuracy.pcc = cosine(xy - x_ * y / count_, xx_ - x_ * x_ / count_, yy - y * y / count_);
  accuracy.gain = xx_ > 0 ? xy / xx_ : 0;
  return accuracy;
}

Index sample_count(const std::vector<ValueInfo>& inputs, const Batch& batch) {
  const auto first = inputs.empty() ? batch.arrays.end() : batch.arrays.find(inputs[0].name);
  return first != batch.arrays.end() && first->second.shape().size() > 1 ? first->second.shape()[0] : 1;
}

}  // namespace bitwright
