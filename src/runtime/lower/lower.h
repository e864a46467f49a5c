#pragma once

#include "graph/graph.h"

namespace bitwright {

/// Turns a simplified graph into the steps that run fastest here: layers with their weights and epilogues,
/// channels-last convolutions, fused attention. The result is for `Program` alone, and is never written.
Graph lower(Graph graph);

}  // namespace bitwright
