#include "runtime/load.h"

#include "io/onnx.h"
#include "ops/registry.h"
#include "rewrite/import/import.h"
#include "rewrite/simplify.h"
#include "runtime/execute/program.h"

namespace bitwright {
namespace {

// Empty if the node can run. A node with subgraphs is not constructed, as that would load their weights.
std::string why_unsupported(const Node& node, const Graph& graph) {
  if (std::string reason = import_refusal(node); !reason.empty()) return reason;
  if (is_layer_call(node))
    return node.has_input(0) && node.outputs.size() == 1 ? "" : "it must have a first input, and one output";
  for (const std::string& input : node.inputs) {
    const auto constant = graph.constants.find(input);
    if (constant != graph.constants.end() && dtype_bits(constant->second.dtype()) == 0) {
      return text("tensors of type {} are not supported", dtype_name(constant->second.dtype()));
    }
  }
  const OpDef* const definition = node.domain.empty() ? find_step_op(node) : nullptr;
  if (definition == nullptr) return text("operator {} is not supported", qualified_op(node));
  try {
    const bool is_control_flow = find_standard_op(node) == nullptr;
    if (!is_control_flow || !has_subgraph(node)) make_op(*definition, node);
    return definition->least_inputs > 0 && !node.has_input(0) ? "input 0 is missing" : "";
  } catch (const Error& error) {
    return error.what();
  }
}

void add_unsupported_values(const std::vector<ValueInfo>& values, std::string_view kind,
                            std::vector<std::string>& messages) {
  for (const ValueInfo& value : values) {
    // An output may leave its type open, as no operator that we run makes anything but a tensor.
    if (value.dtype == DType::string || (value.dtype == DType::undefined && kind == "input")) {
      messages.push_back(
          text("{} \"{}\": only tensors of numbers are supported, not strings, sequences, maps "
               "or optionals",
               kind, value.name));
    }
  }
}

}  // namespace

std::vector<std::string> find_unsupported(const Model& model) {
  std::map<std::pair<std::string, std::string>, std::vector<const Node*>> nodes_by_fault;
  for_each_graph(model.graph, [&](const Graph& graph) {
    for (const Node& node : graph.nodes) {
      const std::string reason = why_unsupported(node, graph);
      if (!reason.empty()) nodes_by_fault[{node.op, reason}].push_back(&node);
    }
  });
  std::vector<std::string> messages;
  for (const auto& [fault, nodes] : nodes_by_fault) {
    const std::string others = nodes.size() > 1 ? text(" and {} more", nodes.size() - 1) : "";
    messages.push_back(text("{}{}: {}", describe(*nodes[0]), others, fault.second));
  }
  add_unsupported_values(model.graph.inputs, "input", messages);
  add_unsupported_values(model.graph.outputs, "output", messages);
  return messages;
}

Model load_model(const std::filesystem::path& path) {
  return with_context(path.string(), [&] {
    Model model = read_onnx(path);
    import_model(model);
    const std::vector<std::string> unsupported = find_unsupported(model);
    if (!unsupported.empty()) fail("bitwright cannot run this model:\n  {}", join(unsupported, "\n  "));
    simplify(model.graph);
    return model;
  });
}

}  // namespace bitwright
