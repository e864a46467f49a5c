#include "quantize/layers/layer_roles.h"

#include <algorithm>

#include "quantize/layers/layers.h"
#include "rewrite/attention_match.h"
#include "rewrite/roles.h"

namespace bitwright {
namespace {

std::string name_for_rules(const Editor& editor, const KnownTypes& types, const Node& node) {
  Layer layer = find_linear({editor, types, {}}, node)
                    .value_or(Layer{.nodes = {node_id(node)}, .output = node_id(node)});
  name_layer(editor, layer);
  return layer.name;
}

void say_whether_fused(const Editor& editor, const KnownTypes& types, const Node& node, LayerRole& entry) {
  const AttentionSearch search = match_attention(editor, types, node);
  entry.fused = search.match || (node.domain == kFileDomain && node.op == "Attention");
  if (entry.fused == true) return;
  entry.reason = search.refusal.empty() ? "its steps are rounded, or of an unknown form" : search.refusal;
}

}  // namespace

std::vector<LayerRole> describe_roles(const Graph& graph) {
  const KnownTypes types = infer_types(graph);
  NameSource names(graph);
  std::vector<LayerRole> entries;
  for_each_graph(graph, [&](const Graph& each) {
    Graph copy = each;
    Editor editor(copy, names);
    const Roles roles = find_roles(editor, types);
    editor.for_each_node([&](const Node& node) {
      const auto role = roles.find(node_id(node));
      if (role == roles.end()) return;
      const bool is_attention = role->second.ends_with("_attention");
      if (is_attention && node.op != "Softmax" && node.op != "Attention") return;
      entries.push_back({name_for_rules(editor, types, node), role->second});
      if (is_attention) say_whether_fused(editor, types, node, entries.back());
    });
  });
  return entries;
}

}  // namespace bitwright
