#include "quantize/plan/node_plans.h"

#include <algorithm>

namespace bitwright {
namespace {

void note_once(std::vector<std::string>& notes, std::string note) {
  if (std::ranges::count(notes, note) == 0) notes.push_back(std::move(note));
}

}  // namespace

void NodePlans::note_claim(const Layer& layer, std::string_view pattern, const std::string& rule,
                           const std::string& remark) {
  for (const std::string& node : layer.nodes) {
    Notes& notes = notes_[node];
    notes.pattern = pattern;
    notes.rule = rule;
    notes.remark = remark;
  }
}

void NodePlans::note_no_layer(const Node& node, const LayerPattern& pattern) {
  note_once(notes_[node_id(node)].misses, text("{}: it needs {}", pattern.name, pattern.needs));
}

void NodePlans::note_near_miss(const Layer& layer, const LayerPattern& pattern,
                               const std::string& condition) {
  for (const std::string& node : layer.nodes) {
    Notes& notes = notes_[node];
    if (notes.rule.empty()) note_once(notes.near_misses, text("{}: {}", pattern.name, condition));
  }
}

void NodePlans::note_not_selected(const Layer& layer, const Rule& rule) {
  for (const std::string& node : layer.nodes)
    note_once(notes_[node].misses, text("{} is for other names or roles", rule.place));
}

std::string NodePlans::near_misses(const std::string& node) const {
  const auto found = notes_.find(node);
  return found != notes_.end() ? join(found->second.near_misses, "; ") : "";
}

std::vector<NodePlan> NodePlans::describe(const Graph& graph) const {
  std::vector<NodePlan> plans;
  for_each_node(graph, [&](const Node& node) {
    NodePlan& plan = plans.emplace_back(node.name.empty() ? node_id(node) : node.name, qualified_op(node));
    const auto found = notes_.find(node_id(node));
    if (found == notes_.end()) {
      plan.reason = "no rule has a pattern for this operator";
      return;
    }
    const Notes& notes = found->second;
    plan.pattern = notes.pattern;
    plan.rule = notes.rule;
    std::vector<std::string> reasons = notes.near_misses;
    if (!notes.remark.empty()) reasons.push_back(notes.remark);
    plan.reason = join(reasons.empty() && notes.rule.empty() ? notes.misses : reasons, "; ");
  });
  return plans;
}

}  // namespace bitwright
