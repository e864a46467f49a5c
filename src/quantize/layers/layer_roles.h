#pragma once

#include "bitwright/inspect.h"
#include "graph/graph.h"

namespace bitwright {

/// The linear layers and attentions of a simplified graph that have a role, by name and in order.
std::vector<LayerRole> describe_roles(const Graph& graph);

}  // namespace bitwright
