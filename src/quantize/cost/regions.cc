#include "quantize/cost/regions.h"

#include <algorithm>
#include <cmath>

#include "quantize/cost/offers.h"

namespace bitwright {

Regions::Regions(const Graph& graph, const Menu& menu, const Workload& workload)
    : graph_(graph), sample_(workload.sample) {
  find_members(menu);
  assign_nodes();
  const Watcher note = [&](const std::string& name, const Tensor& value) {
    Seen& seen = seen_[name];
    seen = {type_of(value), seen.elements + static_cast<double>(value.size()), seen.calls + 1};
    if (value.dtype() != DType::f32) return;
    const Range range = range_of(value.values<float>());
    if (std::isfinite(range.high - range.low) && range.high > range.low) ranges_[name] = range;
  };
  TensorMap outputs;
  engine_.emplace(watched_graph(), workload.pool).run(sample_, outputs, &note);
  for (Member& member : members_) member.load = load_of(member);
}

void Regions::find_members(const Menu& menu) {
  std::unordered_set<std::string> taken;
  for (const Site& site : menu.sites) {
    members_.push_back({site.layer(), site.candidates[0].annotation.pattern, members_.size()});
    taken.insert(site.layer().nodes.begin(), site.layer().nodes.end());
  }
  // Any format will do: it only keeps attentions in the list.
  const Plan attentions =
      parse_plan("regions", "[[rule]]\npattern = \"attention\"\nactivations = \"bf16\"\n");
  for (Annotation& each : annotate(graph_, attentions, false).layers) {
    const auto is_taken = [&](const std::string& node) { return taken.contains(node); };
    if (each.pattern != "constant" && std::ranges::none_of(each.layer.nodes, is_taken))
      members_.push_back({std::move(each.layer), each.pattern});
  }
}

void Regions::assign_nodes() {
  std::unordered_map<std::string, Member*> by_node;
  for (Member& member : members_) {
    member.region = kNone;
    for (const std::string& node : member.layer.nodes) by_node.emplace(node, &member);
  }
  for (const Node& node : graph_.nodes) {
    std::size_t region = kNone;
    const auto join_region = [&](const Node& part) {
      const auto found = by_node.find(node_id(part));
      if (found == by_node.end()) return;
      if (found->second->region == kNone) found->second->region = region != kNone ? region : count_++;
      region = found->second->region;
    };
    join_region(node);
    for (const auto& [key, attribute] : node.attributes) {
      if (const auto* const subgraph = std::get_if<Subgraph>(&attribute))
        for_each_node(**subgraph, join_region);
    }
    if (region == kNone && !node.is("Shape") && !node.is("Size")) {
      for (const std::string& value : values_read(node)) {
        const std::size_t source = of_value(value);
        if (source != kNone && (region == kNone || source > region)) region = source;
      }
    }
    of_nodes_.push_back(region);
    for (const std::string& value : node.outputs) {
      if (!value.empty()) of_values_.emplace(value, region);
    }
  }
}

std::size_t Regions::of_value(const std::string& value) const {
  const auto found = of_values_.find(value);
  return found == of_values_.end() ? kNone : found->second;
}

Graph Regions::watched_graph() const {
  std::unordered_map<std::string, std::vector<std::string>> by_reader;
  for (const Member& member : members_) {
    std::vector<std::string>& values = by_reader[member.layer.nodes[0]];
    values.push_back(member.layer.output);
    for (const Edge& input : member.layer.inputs) values.push_back(input.value);
  }
  for (std::size_t i = 0; i < graph_.nodes.size(); ++i) {
    for (const std::string& value : values_read(graph_.nodes[i])) {
      if (of_value(value) != kNone && of_value(value) != of_nodes_[i])
        by_reader[node_id(graph_.nodes[i])].push_back(value);
    }
  }
  Graph graph = graph_;
  std::unordered_set<std::string> watched;
  edit_graphs(graph, [&](Editor& editor) {
    editor.for_each_node([&](const Node& node) {
      for (const std::string& value : by_reader[node_id(node)]) {
        if (watched.insert(value).second) editor.add(watch(value, value));
      }
    });
  });
  return graph;
}

Regions::Seen Regions::seen(const std::string& value) const {
  const auto found = seen_.find(value);
  return found == seen_.end() ? Seen() : found->second;
}

std::optional<TensorType> Regions::type_of_value(const std::string& value) const {
  return seen_.contains(value) ? std::optional(seen_.at(value).type) : std::nullopt;
}

LayerLoad Regions::load_of(const Member& member) const {
  const Layer& layer = member.layer;
  const Seen output = seen(layer.output);
  LayerLoad load{.outputs = output.elements, .calls = output.calls};
  if (output.calls == 0 || output.elements == 0) return load;
  const auto size_from_end = [&](const std::string& value, Index axis) {
    const Shape shape = seen(value).type.shape;
    return rank_of(shape) >= axis ? static_cast<double>(shape[shape.size() - axis]) : 1.0;
  };
  for (const Edge& input : layer.inputs) {
    const Seen operand = seen(input.value);
    load.inputs += operand.elements / std::max(operand.calls, 1.0) * output.calls;
  }
  if (layer.attention) {
    const double value_size = size_from_end(layer.attention->v, 1);
    const double scores = output.elements / value_size * size_from_end(layer.attention->v, 2);
    load.products = scores * (size_from_end(layer.attention->q, 1) + value_size);
  } else if (layer.inputs.empty()) {
    load.weights = output.elements;
  } else if (!layer.weights.empty()) {
    load.weights = static_cast<double>(layer.weight_count()) * output.calls;
    // Every weight is used once at each place: a token, a pixel, or a step of a recurrent layer.
    const auto rows = static_cast<double>(layer.weights[0].layout.rows());
    const auto columns = static_cast<double>(layer.weights[0].layout.row_length());
    const auto channels = static_cast<double>(layer.weights[0].layout.groups * layer.weights[0].layout.outer);
    const bool is_recurrent = member.pattern == "gru" || member.pattern == "lstm" || member.pattern == "rnn";
    const double places = member.pattern == "conv_transpose" ? load.inputs / channels
                          : is_recurrent                     ? load.inputs / columns
                                                             : output.elements / rows;
    load.products = places * static_cast<double>(layer.weight_count());
  } else if (member.pattern == "matmul") {
    load.products = output.elements * size_from_end(layer.inputs[0].value, 1);
  }
  return load;
}

std::vector<Adjacency> Regions::adjacencies() const {
  std::vector<Adjacency> found;
  std::unordered_map<std::size_t, std::size_t> site_of_region;
  std::unordered_map<std::string, std::size_t> last_readers;
  for (const Member& member : members_) {
    const Layer& layer = member.layer;
    if (member.site == kNone || layer.inputs.empty() || layer.attention) continue;
    for (const Edge& input : layer.inputs) {
      const double values = seen(input.value).elements;
      const auto [reader, is_first] = last_readers.try_emplace(input.value, member.site);
      const auto maker = site_of_region.find(of_value(input.value));
      if (!is_first && reader->second != member.site) {
        found.push_back({{std::exchange(reader->second, member.site), member.site}, true, values});
      } else if (is_first && maker != site_of_region.end()) {
        found.push_back({{maker->second, member.site}, false, values});
      }
    }
    site_of_region[member.region] = member.site;
  }
  return found;
}

TensorMap Regions::capture(const std::unordered_set<std::string>& values) const {
  TensorMap copies;
  if (values.empty() || !engine_) return copies;
  const Watcher keep = [&](const std::string& name, const Tensor& value) {
    if (values.contains(name)) copies[name] = value.clone();
  };
  TensorMap outputs;
  engine_->run(sample_, outputs, &keep);
  return copies;
}

}  // namespace bitwright
