// What the user must be told of a plan for Tenstorrent's matrix engine.
#pragma once

#include "quantize/plan/annotate.h"

namespace bitwright {

inline bool runs_on_engine(const Annotation& annotation) { return annotation.arithmetic.is_tenstorrent(); }

/// For a message: "a", or "a" and 3 more.
std::string first_and_count(const std::vector<std::string>& names);

/// The values that are multiplied by a gate and then added to a residual. Where the card fuses the three,
/// with self-attention's output layer, that layer's weights must be bf16.
std::unordered_set<std::string> results_with_gate_and_residual(const Graph& graph);

/// Warns of the approximate mode, of layers that the engine could not take, and of those that break the
/// constraint of the fused gate and residual.
void warn_of_engine_settings(const Graph& graph, const Plan& plan, Annotations& annotations);

/// The warning of the approximate mode, for a model whose plan has been applied already.
std::vector<std::string> engine_warnings(const Graph& graph);

}  // namespace bitwright
