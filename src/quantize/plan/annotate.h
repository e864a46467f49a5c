// Applying a plan's rules to a graph. This decides, and changes no node and reads no weight.
#pragma once

#include "bitwright/quantize.h"
#include "quantize/plan/plan.h"

namespace bitwright {

/// A layer, and the formats of its parts. Later steps turn a format back to float if they cannot honour it.
struct Annotation {
  Layer layer;
  std::string pattern;
  std::string rule;
  Format weights = find_format("f32");
  Format activations = find_format("f32");
  Format outputs = find_format("f32");
  std::optional<Format> bias;  ///< as in Rule
  ObserverKind observer;
  Arithmetic arithmetic;
  Algorithms algorithms;  ///< set by `use_algorithms`
  /// The rule is one of calibrated activations, whose files hold standard operators alone.
  bool is_portable = false;
  std::string reason;  ///< for what stays float

  bool has_run_time_scales() const { return activations.is_scaled() && activations.per == Grouping::row; }
  bool has_calibrated_inputs() const {
    return activations.is_scaled() && activations.per == Grouping::tensor;
  }
  bool has_calibrated_outputs() const { return outputs.is_scaled() && outputs.per == Grouping::tensor; }
  bool needs_data() const {
    return has_calibrated_inputs() || has_calibrated_outputs() || algorithms.needs_data();
  }
  bool is_float() const;

  void keep_float(const std::string& why);
  void keep_activations_float(const std::string& why);
};

struct Annotations {
  /// In the graph's order: every layer that has weights or is quantized, and every other large float
  /// constant.
  std::vector<Annotation> layers;
  std::vector<NodePlan> nodes;
  std::vector<std::string> warnings;

  std::vector<LayerPlan> describe() const;
};

/// `has_data` decides whether rules with `when = "calibrated"` apply.
Annotations annotate(const Graph& graph, const Plan& plan, bool has_data);

}  // namespace bitwright
