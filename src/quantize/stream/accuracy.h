// Measuring, over a stream of samples, how near one tensor is to its reference.
#pragma once

#include "base/shape.h"
#include "bitwright/quantize.h"
#include "kernels/compare/compare.h"

namespace bitwright {

class AccuracyMeter {
 public:
  /// Elements where both hold NaN, or the same infinity, agree and are left out. Any other difference in what
  /// is finite makes the error infinite, and so do different shapes, as when two detectors keep different
  /// boxes.
  void add(const Tensor& reference, const Tensor& other);

  bool is_empty() const { return !has_samples_; }
  bool shapes_differed() const { return shapes_differed_; }
  Accuracy result(const std::string& name) const;

 private:
  void add_choices(std::span<const float> reference, std::span<const float> other, Index classes);

  bool has_samples_ = false;
  bool shapes_differed_ = false;
  ErrorSums sums_;
  double max_error_ = 0;
  Index rows_ = 0;
  Index agreeing_rows_ = 0;
};

/// The tensor itself if it is float32, or else its values as that.
Tensor as_float(const Tensor& tensor);

/// How many samples a batch holds: the size of the first axis of the model's first input, if it has several.
Index sample_count(const std::vector<ValueInfo>& inputs, const Batch& batch);

}  // namespace bitwright
