#include "quantize/plan/engine_warnings.h"

#include <algorithm>

namespace bitwright {
namespace {

std::string approximate_mode_warning(std::ptrdiff_t layers) {
  return text(
      "the approximate mode computes {} layer{}: it truncates the operands as the card does and sums in "
      "float32, "
      "so it misses the accumulator's rounding (about 0.03% of a result with f32, and 2% with bf16)",
      layers, layers == 1 ? "" : "s");
}

// Whether the value is multiplied by a gate, and then added to a residual. Casts and reshapes may lie
// between.
bool feeds_gate_and_residual(const Editor& editor, std::string value) {
  for (const std::string_view op : {"Mul", "Add"}) {
    const Node* reader = editor.sole_reader(value);
    while (reader != nullptr && (reader->op == "Reshape" || reader->op == "Cast" || reader->op == "Identity"))
      reader = editor.sole_reader(node_id(*reader));
    if (reader == nullptr || reader->op != op) return false;
    const auto is_one_number = [&](const std::string& input) {
      return editor.constant(input) != nullptr && editor.constant(input)->size() == 1;
    };
    if (std::ranges::any_of(reader->inputs, is_one_number)) return false;
    value = node_id(*reader);
  }
  return true;
}

// The card fuses them only with self-attention's output layer.
void warn_of_fused_gates(const Graph& graph, Annotations& annotations) {
  std::vector<const Annotation*> suspects;
  for (const Annotation& each : annotations.layers) {
    if (runs_on_engine(each) && each.layer.role == "self_attn_out" && each.weights.name != "bf16")
      suspects.push_back(&each);
  }
  if (suspects.empty()) return;
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> by_rule_and_format;
  const std::unordered_set<std::string> gated = results_with_gate_and_residual(graph);
  for (const Annotation* each : suspects) {
    if (gated.contains(each->layer.output))
      by_rule_and_format[{each->rule, each->weights.name}].push_back(each->layer.name);
  }
  for (const auto& [key, names] : by_rule_and_format) {
    annotations.warnings.push_back(text(
        "{}: the card's fused gate and residual need the weights, gate and residual in one format, bf16, but "
        "self_attn_out has {} weights in {}; keep those bf16, or run the gate and residual unfused",
        key.first, key.second, first_and_count(names)));
  }
}

// Their results would otherwise pass for the card's.
void warn_of_layers_off_the_engine(const Plan& plan, Annotations& annotations) {
  bool asks_for_engine = false;
  for (const Rule& rule : plan.rules) {
    if (!rule.arithmetic.is_tenstorrent()) continue;
    asks_for_engine = true;
    for (const Annotation& each : annotations.layers) {
      if (each.rule != rule.place || runs_on_engine(each) || each.reason.empty()) continue;
      annotations.warnings.push_back(
          text("{}: \"{}\" is not on the matrix engine ({})", rule.place, each.layer.name, each.reason));
    }
  }
  if (asks_for_engine && std::ranges::none_of(annotations.layers, runs_on_engine))
    annotations.warnings.emplace_back("the plan puts no layer of this model on the matrix engine");
}

}  // namespace

std::string first_and_count(const std::vector<std::string>& names) {
  return text("\"{}\"{}", names[0], names.size() > 1 ? text(" and {} more", names.size() - 1) : "");
}

std::unordered_set<std::string> results_with_gate_and_residual(const Graph& graph) {
  std::unordered_set<std::string> results;
  Graph copy = graph;
  edit_nodes(copy, [&](const Editor& editor, const Node& node) {
    if (feeds_gate_and_residual(editor, node_id(node))) results.insert(node_id(node));
  });
  return results;
}

void warn_of_engine_settings(const Graph& graph, const Plan& plan, Annotations& annotations) {
  warn_of_layers_off_the_engine(plan, annotations);
  const auto approximate = std::ranges::count_if(
      annotations.layers, [](const Annotation& each) { return each.arithmetic.approximate; });
  if (approximate > 0) annotations.warnings.push_back(approximate_mode_warning(approximate));
  warn_of_fused_gates(graph, annotations);
}

std::vector<std::string> engine_warnings(const Graph& graph) {
  std::ptrdiff_t approximate = 0;
  for_each_node(graph, [&](const Node& node) {
    const auto found = node.attributes.find("arithmetic");
    if (node.domain != kFileDomain || found == node.attributes.end()) return;
    const auto* const spelling = std::get_if<std::string>(&found->second);
    if (spelling != nullptr && make_arithmetic(parse_options(*spelling)).approximate) ++approximate;
  });
  if (approximate == 0) return {};
  return {approximate_mode_warning(approximate)};
}

}  // namespace bitwright
