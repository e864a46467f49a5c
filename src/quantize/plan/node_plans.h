// For each node, the rule that claimed it or why none did.
#pragma once

#include "quantize/plan/plan.h"

namespace bitwright {

/// Takes notes while the rules sweep the graph.
class NodePlans {
 public:
  /// `remark` says what part of the rule cannot be honoured, if any.
  void note_claim(const Layer& layer, std::string_view pattern, const std::string& rule,
                  const std::string& remark);
  /// The node is one of the pattern's first operators, and the pattern found no layer there.
  void note_no_layer(const Node& node, const LayerPattern& pattern);
  /// A layer that the pattern found fails a condition.
  void note_near_miss(const Layer& layer, const LayerPattern& pattern, const std::string& condition);
  /// The rule is for other names or roles.
  void note_not_selected(const Layer& layer, const Rule& rule);

  /// The conditions that failed at this node. Empty if there was no near miss.
  std::string near_misses(const std::string& node) const;

  /// In the graph's order, subgraphs included.
  std::vector<NodePlan> describe(const Graph& graph) const;

 private:
  struct Notes {
    std::string pattern;
    std::string rule;
    std::string remark;
    std::vector<std::string> near_misses;
    std::vector<std::string> misses;
  };

  std::unordered_map<std::string, Notes> notes_;  // by node_id
};

}  // namespace bitwright
