#include "api/delayed_scale.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/error.h"

namespace bitwright {
namespace {

constexpr int kLongestHistory = 1 << 20;
constexpr int kWidestMargin = 64;

float greater_or_nan(float a, float b) { return std::isnan(a) || a > b ? a : b; }

}  // namespace

DelayedScale::DelayedScale(const Format& format, const DelayedScaling& settings) : rule_(settings.amax_rule) {
  if (format.scale_rule != ScaleRule::symmetric || format.per != Grouping::tensor || format.has_blocks() ||
      format.scale_type != ScaleType::f32 || format.hadamard || format.amax_epsilon != 0) {
    fail("delayed scaling needs one plain, symmetric float32 scale for the tensor, as fp8_e4m3 has; found {}",
         to_string(format));
  }
  if (settings.history < 1 || settings.history > kLongestHistory) {
    fail("history must be from 1 to {}; found {}", kLongestHistory, settings.history);
  }
  if (settings.margin < -kWidestMargin || settings.margin > kWidestMargin) {
    fail("margin must be from -{0} to {0}; found {1}", kWidestMargin, settings.margin);
  }
  ceiling_ = std::ldexp(largest_element(format), -settings.margin);
  history_.resize(settings.history);
}

void DelayedScale::record(float amax) {
  float seen = step_amax_;
  while (!step_amax_.compare_exchange_weak(seen, greater_or_nan(seen, amax))) {
  }
}

void DelayedScale::end_step() {
  float amax = step_amax_.exchange(kNothingRecorded);
  if (amax == kNothingRecorded) return;
  history_.erase(history_.begin());
  history_.push_back(amax);
  if (rule_ == AmaxRule::max) amax = std::accumulate(history_.begin(), history_.end(), amax, greater_or_nan);
  if (!std::isfinite(amax) || amax <= 0) return;
  // Both the scale and its reciprocal stay finite.
  using Limits = std::numeric_limits<float>;
  encode_scale_ = std::clamp(ceiling_ / amax, Limits::min(), Limits::max());
}

void DelayedScale::save(TensorMap& state) const {
  state["encode_scale"] = Tensor::from<float>({1}, {encode_scale_});
  state["amax_history"] = Tensor::from({std::ssize(history_)}, history_);
  state["step_amax"] = Tensor::from<float>({1}, {step_amax_.load()});
}

void DelayedScale::load(const TensorMap& state) {
  const float scale = state.at("encode_scale").values<float>()[0];
  if (!std::isnormal(scale) || scale < 0) fail("encode_scale must be positive and finite; found {}", scale);
  const std::span<const float> history = state.at("amax_history").values<float>();
  encode_scale_ = scale;
  history_.assign(history.begin(), history.end());
  step_amax_ = state.at("step_amax").values<float>()[0];
}

}  // namespace bitwright
