#include "quantize/cost/excerpt.h"

#include "formats/encode.h"
#include "quantize/export/convert.h"
#include "quantize/export/export.h"

namespace bitwright {
namespace {

constexpr Range kMadeUpRange = {-8, 8};

ValueInfo declaration_of(const std::string& value, const Graph& graph, const KnownTypes& types) {
  const auto declared = std::ranges::find(graph.inputs, value, &ValueInfo::name);
  if (declared != graph.inputs.end()) return *declared;
  const auto known = types.find(value);
  if (known == types.end()) return {value, DType::f32};
  ValueInfo info{value, known->second.dtype, std::vector<Dimension>()};
  for (const std::optional<Index>& size : known->second.shape) info.shape->push_back({size});
  return info;
}

Scalings rough_scalings(const Annotations& annotations, const ValueRanges& ranges) {
  Scalings scalings;
  const auto add = [&](const RoundingKey& key) {
    const auto seen = ranges.find(key.value);
    const Range range = seen != ranges.end() ? seen->second : kMadeUpRange;
    scalings[key] = {choose_scaling(key.format, range), range};
  };
  for (const Annotation& each : annotations.layers) {
    if (each.has_calibrated_outputs()) add(RoundingKey::of_output(each));
    if (!each.has_calibrated_inputs()) continue;
    for (const Edge& input : each.layer.inputs) add(RoundingKey::of_input(each, input));
  }
  return scalings;
}

}  // namespace

Graph cut_out(const Graph& graph, const std::vector<const Node*>& nodes, const KnownTypes& types,
              const std::unordered_set<std::string>& wanted) {
  Graph part{.name = graph.name};
  std::unordered_set<std::string> defined = {""};
  std::unordered_set<std::string> read;
  for (const Node* node : nodes) {
    for (const std::string& value : values_read(*node)) {
      read.insert(value);
      if (!defined.insert(value).second) continue;
      if (const auto constant = graph.constants.find(value); constant != graph.constants.end()) {
        part.constants.insert(*constant);
      } else {
        part.inputs.push_back(declaration_of(value, graph, types));
      }
    }
    defined.insert(node->outputs.begin(), node->outputs.end());
    part.nodes.push_back(*node);
  }
  for (const Node* node : nodes) {
    const auto is_read = [&](const std::string& value) { return !value.empty() && read.contains(value); };
    const bool is_last = std::ranges::none_of(node->outputs, is_read);
    for (const std::string& value : node->outputs) {
      if (wanted.contains(value) || (is_last && value == node_id(*node))) part.outputs.push_back({value});
    }
  }
  return part;
}

Model convert_roughly(const Model& like, Graph graph, Annotations annotations, const Plan& plan,
                      const ValueRanges& ranges) {
  Model model{.graph = std::move(graph),
              .opsets = like.opsets,
              .metadata = like.metadata,
              .ir_version = like.ir_version,
              .description = like.description};
  convert(model.graph, annotations, rough_scalings(annotations, ranges), nullptr);
  prepare_for_export(model, plan);
  return model;
}

}  // namespace bitwright
