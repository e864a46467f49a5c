#include "rewrite/import/expand.h"

#include <algorithm>

#include "rewrite/import/import.h"
#include "rewrite/import/passes.h"

namespace bitwright {
namespace importing {
namespace {

const std::vector<Expansion>& expansions() {
  static const std::vector<Expansion> all = [] {
    std::vector<Expansion> joined;
    for (const auto family :
         {attention_expansions, fused_expansions, quantized_expansions, block_quantized_expansions}) {
      std::ranges::copy(family(), std::back_inserter(joined));
    }
    return joined;
  }();
  return all;
}

const Expansion* find_expansion(const Node& node) {
  const auto found = std::ranges::find_if(
      expansions(), [&](const Expansion& each) { return each.op == node.op && each.domain == node.domain; });
  return found != expansions().end() ? &*found : nullptr;
}

}  // namespace

void expand_operators(Graph& graph) {
  rewrite_nodes(
      graph, [](const Node& node) { return find_expansion(node) != nullptr; },
      [](Builder& b) { find_expansion(b.node())->formula(b); });
}

}  // namespace importing

std::vector<std::string> rewritten_ops() {
  std::vector<std::string> names = {"Constant", "Scatter", "Upsample"};  // by the passes before this one
  for (const importing::Expansion& each : importing::expansions()) {
    names.push_back(qualified_op({.op = std::string(each.op), .domain = std::string(each.domain)}));
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace bitwright
