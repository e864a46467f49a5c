#pragma once

#include "quantize/stream/accuracy.h"
#include "quantize/stream/answers.h"

namespace bitwright {

/// The float model and the written file, side by side.
class Evaluation {
 public:
  Evaluation(const Graph& source, Answers& reference, Answers& written)
      : source_(source), reference_(reference), written_(written), meters_(source.outputs.size()) {}

  void run_reference(const Batch& batch);
  /// Follows `run_reference` on the same batch.
  void run_written(const Batch& batch);

  const TensorMap& expected() const { return expected_; }
  const TensorMap& found() const { return found_; }

  /// Gives it the count of samples, each output's accuracy, and warnings of poor ones.
  void fill(Report& report) const;

 private:
  const Graph& source_;
  Answers& reference_;
  Answers& written_;
  std::vector<AccuracyMeter> meters_;
  TensorMap expected_;
  TensorMap found_;
  Index samples_ = 0;
};

}  // namespace bitwright
