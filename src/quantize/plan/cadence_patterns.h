// Our patterns as ExecuTorch's quantizers for Cadence DSPs see them (docs/cadence.md). They apply to the
// rules that say `arithmetic = { device = "cadence" }`.
#pragma once

#include "quantize/plan/plan.h"

namespace bitwright {

inline bool is_cadence(const Arithmetic& arithmetic) {
  return arithmetic.device == Arithmetic::Device::cadence;
}

/// The pattern's layer, with any condition of Cadence's that it fails as its obstacle. `is_w8a32` picks the
/// operators that take int8 weights and float activations.
std::optional<Layer> find_for_cadence(const LayerPattern& pattern, bool is_w8a32, const Surroundings& around,
                                      const Node& node);

/// Whether Cadence has an operator for the pattern under the rule's formats.
bool suits_cadence(const LayerPattern& pattern, const Rule& rule);

/// Why Cadence's operators cannot honour the rule. Empty if they can.
std::string cadence_rule_fault(const Rule& rule);

/// The operators, sorted, that a plan's Cadence patterns are made of, whether or not a model has them.
std::vector<std::string> operators_kept_whole(const Plan& plan);

}  // namespace bitwright
