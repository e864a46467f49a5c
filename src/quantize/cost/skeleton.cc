#include "quantize/cost/skeleton.h"

#include <algorithm>
#include <set>

namespace bitwright {
namespace {

constexpr int kMeasuredOfEachKind = 2;
constexpr std::string_view kRegionMark = "region#";

std::vector<std::size_t> find_kinds(const Graph& graph, const Menu& menu, const Regions& regions) {
  std::vector<std::string> outlines(regions.count());
  const auto describe_value = [&](const std::string& value) {
    const auto constant = graph.constants.find(value);
    const std::optional<TensorType> type =
        constant != graph.constants.end() ? constant->second.type() : regions.type_of_value(value);
    return type ? to_string(*type) : "_";
  };
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    if (regions.of_nodes()[i] == Regions::kNone) continue;
    std::string& outline = outlines[regions.of_nodes()[i]];
    outline += graph.nodes[i].op;
    for (const std::string& value : graph.nodes[i].inputs) outline += describe_value(value);
  }
  std::unordered_map<std::string, int> readers;  // a layer that is merged with others differs from a lone one
  for (const Regions::Member& member : regions.members()) {
    std::string& outline = outlines[member.region];
    outline +=
        text("|{} {} {}", describe_value(member.layer.output), member.load.products, member.load.calls);
    if (!member.layer.inputs.empty()) outline += text(" {}", readers[member.layer.inputs[0].value]++);
    if (member.site == Regions::kNone) continue;
    for (const Candidate& candidate : menu.sites[member.site].candidates) outline += candidate.label;
  }
  std::unordered_map<std::string, std::size_t> numbers;
  std::vector<std::size_t> kinds;
  kinds.reserve(outlines.size());
  for (const std::string& outline : outlines)
    kinds.push_back(numbers.try_emplace(outline, numbers.size()).first->second);
  return kinds;
}

// The regions that make or read each value, where those are several.
std::vector<std::set<std::size_t>> find_meetings(const Graph& graph, const Regions& regions) {
  std::map<std::string, std::set<std::size_t>> by_value;
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    const std::size_t reader = regions.of_nodes()[i];
    for (const std::string& value : values_read(graph.nodes[i])) {
      const std::size_t maker = regions.of_value(value);
      if (maker != Regions::kNone && reader != Regions::kNone) by_value[value].insert({maker, reader});
    }
  }
  for (const Regions::Member& member : regions.members()) {  // these may read the model's own input
    if (!member.layer.weights.empty() && !member.layer.inputs.empty())
      by_value[member.layer.inputs[0].value].insert(member.region);
  }
  std::vector<std::set<std::size_t>> meetings;
  for (auto& [value, met] : by_value) {
    if (met.size() > 1) meetings.push_back(std::move(met));
  }
  return meetings;
}

// The nodes of the kept regions, and those of no region that they need. `leaving` gets the values that other
// nodes, or the caller, read.
std::vector<const Node*> kept_nodes(const Graph& graph, const Regions& regions,
                                    const std::vector<bool>& is_kept,
                                    std::unordered_set<std::string>& leaving) {
  for (const ValueInfo& output : graph.outputs) leaving.insert(output.name);
  std::unordered_set<std::string> needed = leaving;
  std::vector<const Node*> nodes;
  for (std::size_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    const std::size_t region = regions.of_nodes()[i];
    const auto is_needed = [&](const std::string& value) { return needed.contains(value); };
    const bool stays =
        region != Regions::kNone ? is_kept[region] : std::ranges::any_of(node.outputs, is_needed);
    if (stays) nodes.push_back(&node);
    for (const std::string& value : values_read(node)) {
      if (value.empty()) continue;
      if (stays) needed.insert(value);
      if (!stays && region != Regions::kNone && regions.of_value(value) != Regions::kNone)
        leaving.insert(value);
    }
  }
  std::ranges::reverse(nodes);
  return nodes;
}

}  // namespace

Skeleton::Skeleton(const Graph& whole, const Menu& menu, const Regions& regions, const TensorMap& sample)
    : kinds(find_kinds(whole, menu, regions)) {
  std::vector<int> counts(regions.count());
  for (const std::size_t kind : kinds) is_measured.push_back(++counts[kind] <= kMeasuredOfEachKind);
  is_kept = is_measured;
  for (const std::set<std::size_t>& met : find_meetings(whole, regions)) {
    if (std::ranges::none_of(met, [&](std::size_t region) { return is_measured[region]; })) continue;
    for (const std::size_t region : met) is_kept[region] = true;
  }

  std::unordered_set<std::string> leaving;
  const std::vector<const Node*> nodes = kept_nodes(whole, regions, is_kept, leaving);
  graph = cut_out(whole, nodes, infer_types(whole), leaving);
  for (std::size_t i = 0; i < nodes.size(); ++i)
    graph.nodes[i].name = text("{}{}#{}", kRegionMark, regions.of_nodes()[nodes[i] - whole.nodes.data()], i);

  std::unordered_set<std::string> cut;
  for (const ValueInfo& input : graph.inputs) {
    if (!sample.contains(input.name)) cut.insert(input.name);
  }
  inputs = regions.capture(cut);
  for (ValueInfo& input : graph.inputs) {
    if (sample.contains(input.name)) inputs.emplace(input.name, sample.at(input.name));
    input.dtype = inputs.at(input.name).dtype();
  }
}

std::optional<std::size_t> Skeleton::region_of_step(const std::string& name) {
  if (!name.starts_with(kRegionMark)) return std::nullopt;
  return std::stoull(name.substr(kRegionMark.size()));
}

}  // namespace bitwright
