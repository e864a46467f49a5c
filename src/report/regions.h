// Finding a layer again in another form of its model: as stored, as loaded, or quantized.
//
// Quantizing keeps the names of the values between layers. So the nodes that stand for a layer are those that
// its result depends on, back to the values that the reference has too.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "quantize/layers/layers.h"

namespace bitwright {

/// How a model stores a layer.
struct Footprint {
  std::string weights;  ///< formats; empty where it has none
  std::string activations;
  std::uint64_t bytes = 0;  ///< of every constant that it reads, shared ones too
};

class LayerRegions {
 public:
  /// `graph` must outlive it.
  LayerRegions(const Graph& reference, const Graph& graph);

  /// The nodes of `graph` that stand for a layer of the reference, its last first. Empty if `graph` lacks the
  /// layer's result, or gets it in some quite different way.
  std::vector<const Node*> nodes(const Layer& layer) const;

  /// `graph` should be as it stands in its file, since loading decodes some weights.
  std::optional<Footprint> footprint(const Layer& layer) const;

 private:
  const Constant* constant(const std::string& value) const;
  std::string activation_format(const Layer& layer, const std::vector<const Node*>& region) const;

  std::unordered_set<std::string> shared_;
  std::unordered_set<std::string> reference_products_;
  std::unordered_map<std::string, const Node*> producers_;
  std::unordered_map<std::string, const Constant*> constants_;
};

/// `graph`, with a watch on each of `values` that it has, under the value's own name.
Graph watching(Graph graph, const std::unordered_set<std::string>& values);

}  // namespace bitwright
