// What a plan means for a Tenstorrent card: ttnn's settings, the estimated cost, and what the user must be
// told.
#pragma once

#include "bitwright/tenstorrent.h"
#include "quantize/annotate.h"
#include "quantize/card.h"

namespace bitwright {

/// The card that a target names. Absent for "", "tenstorrent" and the targets that are no cards, which
/// leave the choice to the plan's device.
std::optional<Card> find_target(const std::string& target);

/// Gives every input the shape that it has in `sample`, or if that is empty a made-up one. Returns a
/// description of them all.
std::string fix_input_shapes(Graph& graph, TensorMap sample);

/// The values that are multiplied by a gate and then added to a residual. Where the card fuses the three,
/// with self-attention's output layer, that layer's weights must be bf16.
std::unordered_set<std::string> results_with_gate_and_residual(const Graph& graph);

/// Absent if no layer runs on the matrix engine. `graph` is the one that was annotated. Its free axes take
/// their sizes from `sample`, or if that is empty from made-up inputs. What cannot be estimated, and a model
/// that does not fit, are added to `warnings`.
std::optional<TenstorrentReport> report_for_card(const Graph& graph, const Annotations& annotations,
                                                 const std::optional<Card>& target, const TensorMap& sample,
                                                 std::vector<std::string>& warnings);

/// Warns of the approximate mode, of layers that the engine could not take, and of those that break the
/// constraint of the fused gate and residual.
void warn_of_engine_settings(const Graph& graph, const Plan& plan, Annotations& annotations);

/// The warning of the approximate mode, for a model whose plan has been applied already.
std::vector<std::string> engine_warnings(const Graph& graph);

}  // namespace bitwright
