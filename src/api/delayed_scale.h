// Transformer Engine's delayed scaling: a scale from the maxima of the last steps.
#pragma once

#include <atomic>
#include <vector>

#include "bitwright/quantizer.h"
#include "formats/format.h"

namespace bitwright {

class DelayedScale {
 public:
  DelayedScale(const Format& format, const DelayedScaling& settings);

  /// What values are multiplied by in this step.
  float encode_scale() const { return encode_scale_; }
  /// Several threads may record at once.
  void record(float amax);
  void end_step();

  void save(TensorMap& state) const;
  /// `state` has the names and the types that `save` gives.
  void load(const TensorMap& state);

 private:
  static constexpr float kNothingRecorded = -1;

  AmaxRule rule_;
  float ceiling_;  // what the maximum is scaled to
  float encode_scale_ = 1;
  std::vector<float> history_;  // oldest first
  std::atomic<float> step_amax_ = kNothingRecorded;
};

}  // namespace bitwright
