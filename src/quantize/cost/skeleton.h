// The least part of a graph in which every kind of region runs among its real neighbours.
#pragma once

#include "quantize/cost/regions.h"

namespace bitwright {

struct Skeleton {
  Skeleton(const Graph& whole, const Menu& menu, const Regions& regions, const TensorMap& sample);

  /// The region that a step of this graph, however it was lowered, is named after. `Regions::kNone` for a
  /// node of no region, and nothing for a step that lowering made up.
  static std::optional<std::size_t> region_of_step(const std::string& name);

  Graph graph;
  TensorMap inputs;
  /// For each region. Those of one kind have the same operators, shapes and candidates, and so take the same
  /// time.
  std::vector<std::size_t> kinds;
  std::vector<bool> is_kept;      ///< for each region
  std::vector<bool> is_measured;  ///< kept with all its neighbours
};

}  // namespace bitwright
