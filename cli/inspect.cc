#include <algorithm>

#include "commands.h"
#include "json.h"
#include "tenstorrent.h"
#include "text.h"

namespace bitwright::cli {
namespace {

void print_values(std::string_view heading, const std::vector<ValueInfo>& values) {
  fmt::print("\n{}:\n", heading);
  Table table("ll");
  for (const ValueInfo& value : values) table.add({value.name, to_string(value)});
  table.print();
}

void print_operators(const std::map<std::string, std::int64_t>& operators) {
  std::vector<std::pair<std::string, std::int64_t>> by_use(operators.begin(), operators.end());
  std::ranges::stable_sort(by_use, std::greater(), [](const auto& entry) { return entry.second; });
  fmt::print("\nOperators:\n");
  Table table("rl");
  for (const auto& [name, count] : by_use) table.add({std::to_string(count), name});
  table.print();
}

void print_roles(const std::vector<LayerRole>& layers) {
  fmt::print("\nRoles:\n");
  Table table("lll");
  for (const LayerRole& layer : layers) {
    table.add({layer.name, layer.role,
               !layer.fused   ? ""
               : *layer.fused ? "fused"
                              : "unfused: " + layer.reason});
  }
  table.print();
}

void print_layers(const std::string& plan, const std::vector<LayerPlan>& layers) {
  fmt::print("\nWith the plan {}:\n", plan);
  Table table("lllllll");
  table.add({"layer", "pattern", "rule", "weights", "activations", "outputs"});
  for (const LayerPlan& layer : layers) {
    table.add({layer.name, layer.pattern, layer.rule.empty() ? "none" : layer.rule,
               layer.weight_count > 0 ? layer.weights : "-", layer.activations, layer.outputs, layer.reason});
  }
  table.print();
}

// Nodes that no rule claims, and that are alike in operator and reason, share a line after the first few.
void print_nodes(const std::vector<NodePlan>& nodes) {
  constexpr int kMostAlike = 3;
  fmt::print("\nNodes:\n");
  Table table("lllll");
  std::map<std::pair<std::string, std::string>, int> alike;
  for (const NodePlan& node : nodes) {
    if (node.rule.empty() && ++alike[{node.op, node.reason}] > kMostAlike) continue;
    table.add({node.name, node.op, node.pattern, node.rule.empty() ? "none" : node.rule, node.reason});
  }
  for (const auto& [kind, count] : alike) {
    if (count > kMostAlike)
      table.add({fmt::format("{} more", count - kMostAlike), kind.first, "", "none", kind.second});
  }
  table.print();
}

void print_summary(const ModelSummary& summary, const Arguments& arguments) {
  fmt::print("{}: {}, {}, opset {}{}\n", arguments.model, bytes_text(summary.file_bytes),
             counted(summary.weight_count, "weight"), summary.opset,
             summary.producer.empty() ? "" : ", from " + summary.producer);
  print_values("Inputs", summary.inputs);
  print_values("Outputs", summary.outputs);
  print_operators(summary.operators);
  if (!summary.roles.empty()) print_roles(summary.roles);
  if (!summary.saved_plan.empty()) fmt::print("\nWritten with this plan:\n\n{}\n", summary.saved_plan);
  if (!summary.layers.empty()) print_layers(arguments.plan, summary.layers);
  if (!summary.nodes.empty()) print_nodes(summary.nodes);
  if (!summary.kept_whole.empty()) fmt::print("\nKept whole: {}\n", fmt::join(summary.kept_whole, ", "));
  if (summary.tenstorrent) print_card_layers(*summary.tenstorrent);
  if (summary.tenstorrent) print_card_summary(*summary.tenstorrent);
  fmt::print("\n{}\n", summary.unsupported.empty() ? "All of it is supported." : "Not supported:");
  for (const std::string& message : summary.unsupported) fmt::print("  {}\n", message);
}

}  // namespace

void inspect_command(const Arguments& arguments) {
  const ModelSummary summary = inspect(arguments.model, {.plan = arguments.plan, .target = arguments.target});
  print_warnings(summary.warnings);
  return arguments.json ? Json(summary).print() : print_summary(summary, arguments);
}

}  // namespace bitwright::cli
