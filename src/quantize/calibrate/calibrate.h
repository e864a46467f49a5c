// Finding the scales of activations by running the float model on samples.
#pragma once

#include "formats/encode.h"
#include "quantize/plan/annotate.h"
#include "quantize/stream/workspace.h"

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

/// Our own observers are divided among the ranks by samples, and merged. Torchao's depend on the order of the
/// samples, so they are divided by tensor.
class Calibrator {
 public:
  explicit Calibrator(Workspace& workspace);
  ~Calibrator();

  /// How the data must be cut into batches. The histogram observer takes each file in one piece.
  static Stacks stacks(std::span<const Annotation> layers);

  /// Runs the graph, unless all the tensors that these layers round are known. Every rank must call it.
  /// Throws for a batch with NaN, or with infinity that is not a mask.
  void observe(const Graph& graph, std::span<const Annotation> layers, const Samples& samples);
  void forget();

  /// The names under which values were observed, where those are not their own.
  using Aliases = std::unordered_map<std::string, std::string>;
  /// Turns to float, with the reason, each annotation whose tensors have no usable range.
  Scalings scalings(Annotations& annotations, const Aliases& aliases = {}) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Throws if the batch holds NaN or positive infinity. If it holds negative infinity among values that are
/// not all zero, which is a mask only if no layer's result suffers from it, gives the message for when one
/// does.
std::optional<std::string> check_sample(const Batch& batch);

}  // namespace bitwright
