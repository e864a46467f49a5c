// Some of a graph's nodes as a model of their own, converted only to be weighed or timed.
#pragma once

#include "formats/encode.h"
#include "quantize/plan/annotate.h"

namespace bitwright {

/// A graph of these nodes, which are in `graph` and in its order. What they read from other nodes becomes an
/// input, declared as `types` has it. Results that are `wanted`, or that none of them reads, are outputs.
Graph cut_out(const Graph& graph, const std::vector<const Node*>& nodes, const KnownTypes& types,
              const std::unordered_set<std::string>& wanted = {});

using ValueRanges = std::unordered_map<std::string, Range>;

/// `graph` as it would be written, with the versions and notes of `like`. Calibrated scales come from
/// `ranges`, or are made up, so the result has the real file's size and speed but not its accuracy.
Model convert_roughly(const Model& like, Graph graph, Annotations annotations, const Plan& plan = {},
                      const ValueRanges& ranges = {});

}  // namespace bitwright
