// What a plan means for a Tenstorrent card: ttnn's settings, and the estimated cost.
#pragma once

#include "bitwright/tenstorrent.h"
#include "quantize/card/card.h"
#include "quantize/plan/annotate.h"

namespace bitwright {

/// The card that a target names. Absent for "", "tenstorrent" and the targets that are no cards, which
/// leave the choice to the plan's device.
std::optional<Card> find_target(const std::string& target);

/// Gives every input the shape that it has in `sample`, or if that is empty a made-up one. Returns a
/// description of them all.
std::string fix_input_shapes(Graph& graph, TensorMap sample);

/// Absent if no layer runs on the matrix engine. `graph` is the one that was annotated. Its free axes take
/// their sizes from `sample`, or if that is empty from made-up inputs. What cannot be estimated, and a model
/// that does not fit, are added to `warnings`.
std::optional<TenstorrentReport> report_for_card(const Graph& graph, const Annotations& annotations,
                                                 const std::optional<Card>& target, const TensorMap& sample,
                                                 std::vector<std::string>& warnings);

}  // namespace bitwright
