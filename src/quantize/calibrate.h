// Finding the scales of activations by running the float model on samples.
#pragma once

#include "base/thread_pool.h"
#include "quantize/annotate.h"

namespace bitwright {

/// A tensor, and how it is to be rounded. Annotations with equal keys share one observer and one
/// QuantizeLinear.
struct RoundingKey {
  std::string value;
  Format format;
  ObserverKind observer;

  static RoundingKey of_input(const Annotation& annotation, const Edge& input);
  static RoundingKey of_output(const Annotation& annotation);

  /// Whether the two would round alike if they were of one tensor.
  bool has_settings_of(const RoundingKey& other) const { return settings() == other.settings(); }
  bool operator==(const RoundingKey& other) const { return value == other.value && has_settings_of(other); }
  std::partial_ordering operator<=>(const RoundingKey& other) const {
    return value != other.value ? value <=> other.value : settings() <=> other.settings();
  }

 private:
  std::tuple<DType, ScaleRule, ScaleType, ScaleFit, float, ObserverKind> settings() const {
    return {format.element,   format.scale_rule, format.scale_type,
            format.scale_fit, format.min_scale,  observer};
  }
};

struct Calibrated : Scaling {
  Range seen;  ///< the tensor's extremes, before any clipping
};

using Scalings = std::map<RoundingKey, Calibrated>;

class Calibrator {
 public:
  /// `annotations` and `pool` must outlive it.
  Calibrator(const Graph& graph, Annotations& annotations, ThreadPool& pool);
  ~Calibrator();

  /// How the data must be cut into batches. The histogram observer takes each file in one piece.
  Stacks stacks() const;

  /// Throws for a batch with NaN, or with infinity that is not a mask.
  void observe(const Batch& batch);

  /// Turns to float, with the reason, each annotation whose tensors have no usable range.
  Scalings finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Throws if the batch holds NaN or positive infinity. If it holds negative infinity among values that are
/// not all zero, which is a mask only if no layer's result suffers from it, gives the message for when one
/// does.
std::optional<std::string> check_sample(const Batch& batch);

}  // namespace bitwright
