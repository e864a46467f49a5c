// Models in float16 and bfloat16. A value of such a type starts at an input, a constant or a Cast. These
// sources stay as they are, and each gets a float32 twin that its readers read instead. So everything
// computed from them is float32, and is rounded only by an explicit Cast, or on its way out of the model.
#include <algorithm>
#include <unordered_set>

#include "graph/editor.h"
#include "ops/constant_parts.h"
#include "ops/registry.h"
#include "rewrite/import/import.h"
#include "rewrite/import/passes.h"

namespace bitwright {
namespace {

bool is_half(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }

bool names_half(const Attribute& attribute) {
  const Index* const code = std::get_if<Index>(&attribute);
  return code != nullptr &&
         (*code == static_cast<Index>(DType::f16) || *code == static_cast<Index>(DType::bf16));
}

Node cast_node(const std::string& from, const std::string& to, DType dtype) {
  return {"Cast", {from}, {to}, {{"to", static_cast<Index>(dtype)}}};
}

Tensor cast_tensor(const Tensor& tensor, DType dtype) {
  return compute("Cast", {tensor}, {{"to", static_cast<Index>(dtype)}});
}

Constant cast_constant(const Constant& source, DType dtype) {
  return map_elements(source, dtype, [dtype](const Tensor& part) { return cast_tensor(part, dtype); });
}

// Attributes that choose the type of a result or of a sum.
void widen_attributes(Node& node) {
  for (auto& [key, attribute] : node.attributes) {
    const bool is_type =
        key == "dtype" || key == "output_dtype" || key == "output_datatype" || key == "stash_type";
    if (is_type && names_half(attribute)) attribute = static_cast<Index>(DType::f32);
    const auto* const constant = std::get_if<Constant>(&attribute);
    if (constant != nullptr && is_half(constant->dtype())) attribute = cast_constant(*constant, DType::f32);
  }
}

class Widener {
 public:
  explicit Widener(const Graph& graph) : names_(graph) {}

  void widen_model(Graph& graph) {
    std::vector<Node> first;
    for (const ValueInfo& input : graph.inputs) {
      if (is_half(input.dtype))
        first.push_back(cast_node(input.name, add_twin(input.name, input.dtype), DType::f32));
    }
    widen_graph(graph, std::move(first));
    round_outputs(graph);
    if (!sources_.empty()) edit_graphs(graph, [](Editor& /*editor*/) {});  // drops those that nothing reads
  }

 private:
  struct Source {
    DType dtype;
    std::string twin;
    std::optional<Constant> widened;  // one for all the graphs that list the constant
  };

  std::string add_twin(const std::string& name, DType dtype) {
    if (!sources_.contains(name)) sources_[name] = {dtype, names_.fresh(name + "_float32")};
    return sources_[name].twin;
  }

  void read_twin(std::string& name) const {
    if (const auto found = sources_.find(name); found != sources_.end()) name = found->second.twin;
  }

  void widen_graph(Graph& graph, std::vector<Node> nodes) {
    for (const auto& [name, constant] : std::map(graph.constants)) {
      if (!is_half(constant.dtype())) continue;
      const std::string twin = add_twin(name, constant.dtype());
      std::optional<Constant>& widened = sources_[name].widened;
      if (!widened) widened = cast_constant(constant, DType::f32);
      graph.constants.emplace(twin, *widened);
    }
    for (Node& node : graph.nodes) {
      widen_node(node);
      const auto to = node.attributes.find("to");
      const bool is_source = (node.is("Cast") || node.is("BitCast")) && node.has_output(0) &&
                             to != node.attributes.end() && names_half(to->second);
      nodes.push_back(node);
      if (is_source) {
        const auto dtype = static_cast<DType>(std::get<Index>(to->second));
        nodes.push_back(cast_node(node.outputs[0], add_twin(node.outputs[0], dtype), DType::f32));
      }
    }
    graph.nodes = std::move(nodes);
  }

  void widen_node(Node& node) {
    if (node.is("CastLike") && node.inputs.size() == 2 && sources_.contains(node.inputs[1])) {
      node.op = "Cast";
      node.attributes["to"] = static_cast<Index>(sources_.at(node.inputs[1]).dtype);
      node.inputs.pop_back();
    }
    if (node.is("Cast") || node.is("BitCast") || is_layer_call(node)) return;
    for (std::string& input : node.inputs) read_twin(input);
    widen_attributes(node);
    edit_subgraphs(node, [&](Graph& subgraph) {
      widen_graph(subgraph, {});
      for (ValueInfo& output : subgraph.outputs) read_twin(output.name);
      for (std::vector<ValueInfo>* values : {&subgraph.inputs, &subgraph.outputs}) {
        for (ValueInfo& value : *values) value.dtype = is_half(value.dtype) ? DType::f32 : value.dtype;
      }
    });
  }

  // The node that made a half output now makes a float32 value of another name.
  void round_outputs(Graph& graph) {
    importing::Renames renames;
    std::vector<Node> casts;
    for (const ValueInfo& output : graph.outputs) {
      if (!is_half(output.dtype) || sources_.contains(output.name) || renames.contains(output.name)) continue;
      renames[output.name] = names_.fresh(output.name + "_float32");
      casts.push_back(cast_node(renames[output.name], output.name, output.dtype));
    }
    if (casts.empty()) return;
    const std::vector<ValueInfo> outputs = graph.outputs;
    importing::rename_reads(graph, renames);
    graph.outputs = outputs;
    for (Node& node : graph.nodes) {
      for (std::string& output : node.outputs) output = renames.contains(output) ? renames[output] : output;
    }
    std::ranges::move(casts, std::back_inserter(graph.nodes));
  }

  NameSource names_;
  std::unordered_map<std::string, Source> sources_;
};

// A slice is tried first, since nearly every float32 weight fails there.
bool survives(const Tensor& values, DType half) {
  constexpr Index kSlice = 4096;
  for (Index begin = 0; begin < values.size(); begin += kSlice) {
    const Tensor part(DType::f32, {std::min(kSlice, values.size() - begin)}, &values.values<float>()[begin]);
    const Tensor back = cast_tensor(cast_tensor(part, half), DType::f32);
    if (!std::equal(part.bytes(), part.bytes() + part.byte_size(), back.bytes())) return false;
  }
  return true;
}

std::optional<DType> exact_half_type(const Constant& constant) {
  constexpr Index kLeastElements = 256;  // below this the Cast takes more room than it saves
  if (constant.dtype() != DType::f32 || constant.size() < kLeastElements) return std::nullopt;
  const Tensor values = constant.load();
  if (survives(values, DType::f16)) return DType::f16;
  return survives(values, DType::bf16) ? std::optional(DType::bf16) : std::nullopt;
}

void forget_constants(Graph& graph, const std::unordered_set<std::string>& names) {
  std::erase_if(graph.constants, [&](const auto& named) { return names.contains(named.first); });
  for (Node& node : graph.nodes)
    edit_subgraphs(node, [&](Graph& subgraph) { forget_constants(subgraph, names); });
}

}  // namespace

void importing::widen_half_precision(Graph& graph) { Widener(graph).widen_model(graph); }

// The Casts go into the main graph, where ONNX Runtime folds them once and every subgraph sees them.
void narrow_exact_constants(Graph& graph) {
  std::map<std::string, Constant> constants;
  for_each_graph(graph,
                 [&](const Graph& each) { constants.insert(each.constants.begin(), each.constants.end()); });
  NameSource names(graph);
  std::unordered_set<std::string> narrowed;
  std::vector<Node> casts;
  for (const auto& [name, constant] : constants) {
    const std::optional<DType> half = exact_half_type(constant);
    if (!half) continue;
    const std::string stored = names.fresh(text("{}_{}", name, dtype_name(*half)));
    graph.constants.emplace(stored, cast_constant(constant, *half));
    casts.push_back(cast_node(stored, name, DType::f32));
    narrowed.insert(name);
  }
  forget_constants(graph, narrowed);
  graph.nodes.insert(graph.nodes.begin(), casts.begin(), casts.end());
}

}  // namespace bitwright
