#include "quantize/search/segments.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace bitwright {
namespace {

// By the name of each value, in subgraphs too: the node of the outermost graph that holds its definition.
std::unordered_map<std::string, std::size_t> outermost_producers(const Graph& graph) {
  std::unordered_map<std::string, std::size_t> producers;
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    for_each_node(Graph{.nodes = {graph.nodes[i]}}, [&](const Node& node) {
      for (const std::string& output : node.outputs) producers.emplace(output, i);
    });
  }
  producers.erase("");
  return producers;
}

}  // namespace

Segments::Segments(const Graph& graph, const std::vector<Layer>& layers,
                   const std::vector<std::string>& wanted, ThreadPool& pool)
    : graph_(graph),
      pool_(pool),
      types_(infer_types(graph)),
      wanted_(wanted),
      segment_of_(graph.nodes.size()) {
  schedule(layers);
  for (std::size_t segment = 0; segment < size(); ++segment) {
    for (const std::size_t node : members_[segment]) {
      for (const std::string& value : values_read(graph.nodes[node])) last_read_[value] = segment;
    }
  }
  for (const std::string& output : wanted) last_read_[output] = size();
  last_read_.erase("");
  engines_.resize(size());
}

// Every other node runs as late as it can, just before the first layer that needs it. That keeps an
// attention in one piece, so that it is still fused.
void Segments::schedule(const std::vector<Layer>& layers) {
  const std::unordered_map<std::string, std::size_t> producers = outermost_producers(graph_);
  for (const Node& node : graph_.nodes) {
    std::vector<std::size_t>& sources = sources_.emplace_back();
    for (const std::string& value : values_read(node)) {
      if (const auto found = producers.find(value); found != producers.end())
        sources.push_back(found->second);
    }
  }
  for (const Layer& layer : layers) {
    std::vector<std::size_t> own;
    for (const std::string& id : layer.nodes) own.push_back(producers.at(id));
    add_segments_for(own);
    Span& span = spans_.emplace_back(Span{size(), 0});
    for (const std::size_t node : own) {
      const std::size_t segment = segment_of_[node].value_or(0);
      span = {std::min(span.begin, segment), std::max(span.end, segment + 1)};
    }
  }
  std::vector<std::size_t> rest(graph_.nodes.size());
  std::iota(rest.begin(), rest.end(), 0);
  std::erase_if(rest, [&](std::size_t node) { return segment_of_[node].has_value(); });
  add_segment(rest);
}

// One segment for what the nodes need, and one for them and for whatever lies between them.
void Segments::add_segments_for(const std::vector<std::size_t>& own) {
  std::set<std::size_t> needed;
  for (std::vector<std::size_t> open = own; !open.empty();) {
    const std::size_t node = open.back();
    open.pop_back();
    if (!segment_of_[node] && needed.insert(node).second)
      open.insert(open.end(), sources_[node].begin(), sources_[node].end());
  }
  std::vector<std::size_t> before;
  std::vector<std::size_t> layer;
  const auto is_in_layer = [&](std::size_t node) { return std::ranges::binary_search(layer, node); };
  for (const std::size_t node : needed) {
    const bool belongs =
        std::ranges::count(own, node) > 0 || std::ranges::any_of(sources_[node], is_in_layer);
    (belongs ? layer : before).push_back(node);
  }
  add_segment(before);
  add_segment(layer);
}

void Segments::add_segment(const std::vector<std::size_t>& nodes) {
  if (nodes.empty()) return;
  for (const std::size_t node : nodes) segment_of_[node] = size();
  members_.push_back(nodes);
}

bool Segments::is_read_from(std::size_t segment, const std::string& value) const {
  const auto found = last_read_.find(value);
  return found != last_read_.end() && found->second >= segment;
}

ValueInfo Segments::describe_input(const std::string& name, const Tensor& value) const {
  ValueInfo info{name, value.dtype()};
  const auto known = types_.find(name);
  if (known == types_.end()) return info;
  std::vector<Dimension>& axes = info.shape.emplace();
  for (const std::optional<Index>& size : known->second.shape) axes.push_back({size});
  return info;
}

Graph Segments::cut(Span span, const TensorMap& state) const {
  Graph part{.name = graph_.name};
  std::set<std::string> defined = {""};
  for (std::size_t segment = span.begin; segment < span.end; ++segment) {
    for (const std::size_t i : members_[segment]) {
      const Node& node = part.nodes.emplace_back(graph_.nodes[i]);
      for (const std::string& value : values_read(node)) {
        if (!defined.insert(value).second) continue;
        if (const auto constant = graph_.constants.find(value); constant != graph_.constants.end()) {
          part.constants.insert(*constant);
        } else {
          part.inputs.push_back(describe_input(value, state.at(value)));
        }
      }
      for (const std::string& output : node.outputs) {
        defined.insert(output);
        if (is_read_from(span.end, output)) part.outputs.push_back({output});
      }
    }
  }
  return part;
}

TensorMap Segments::start(TensorMap inputs) const {
  for (const std::string& output : wanted_) {
    const auto constant = graph_.constants.find(output);
    if (constant != graph_.constants.end()) inputs.emplace(output, constant->second.load());
  }
  return inputs;
}

void Segments::run(Span span, TensorMap& state) {
  for (std::size_t segment = span.begin; segment < span.end; ++segment) {
    const Span one{segment, segment + 1};
    if (!engines_[segment]) engines_[segment] = std::make_unique<Engine>(cut(one, state), pool_);
    run_instead(*engines_[segment], one, state);
  }
}

void Segments::run_instead(const Engine& engine, Span span, TensorMap& state) const {
  TensorMap inputs;
  for (const ValueInfo& input : engine.inputs()) inputs.emplace(input.name, state.at(input.name));
  TensorMap outputs;
  engine.run(inputs, outputs);
  state.merge(outputs);
  std::erase_if(state, [&](const auto& named) { return !is_read_from(span.end, named.first); });
}

}  // namespace bitwright
