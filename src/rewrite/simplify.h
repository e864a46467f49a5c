#pragma once

#include "graph/graph.h"

namespace bitwright {

/// In a node's metadata: the name that its weight has in the file, if a rewrite has put another in its place.
inline const std::string kSourceWeightKey = "bitwright.source_weight";

/// In a node's metadata: its layer's names, one a line and the best first, if a rewrite has hidden them.
inline const std::string kLayerNamesKey = "bitwright.layer_names";

/// Rewrites an imported graph into an equivalent, plainer one of standard operators, which is what plans are
/// matched against and what is written out.
void simplify(Graph& graph);

}  // namespace bitwright
