#include "report/regions.h"

#include <algorithm>
#include <set>

#include "base/dtype.h"
#include "runtime/execute/program.h"

namespace bitwright {
namespace {

constexpr std::size_t kMostRegionNodes = 64;

bool computes_products(const Node& node) {
  static const std::set<std::string> ops = {
      "Attention", "Conv",   "ConvInteger",   "ConvTranspose", "GRU",         "Gemm",          "LSTM",
      "Linear",    "MatMul", "MatMulInteger", "MatMulNBits",   "QLinearConv", "QLinearMatMul", "RNN"};
  return ops.contains(node.op);
}

std::string element_format(DType dtype) {
  if (dtype == DType::f32) return "f32";
  if (dtype == DType::f16) return "f16";
  if (dtype == DType::bf16) return "bf16";
  return std::string(dtype_name(dtype));
}

// A format that one of our own calls names, without its options.
std::optional<std::string> named_format(const std::vector<const Node*>& region, const std::string& key,
                                        std::string_view op = {}) {
  for (const Node* node : region) {
    if (node->domain != kFileDomain || (!op.empty() && node->op != op)) continue;
    if (const auto* const format = node->find<std::string>(key)) return format->substr(0, format->find(' '));
  }
  return std::nullopt;
}

}  // namespace

LayerRegions::LayerRegions(const Graph& reference, const Graph& graph) {
  for_each_node(reference, [&](const Node& node) {
    shared_.insert(node.outputs.begin(), node.outputs.end());
    if (computes_products(node)) reference_products_.insert(node_id(node));
  });
  for_each_graph(graph, [&](const Graph& each) {
    for (const auto& [name, constant] : each.constants) constants_.emplace(name, &constant);
    for (const Node& node : each.nodes) {
      for (const std::string& output : node.outputs) producers_.emplace(output, &node);
      if (node.is("Constant") && !node.outputs.empty() && node.attributes.contains("value"))
        constants_.emplace(node.outputs[0], node.find<Constant>("value"));
    }
  });
  producers_.erase("");
}

std::vector<const Node*> LayerRegions::nodes(const Layer& layer) const {
  const auto last = producers_.find(layer.output);
  if (last == producers_.end()) return {};
  // If the layer before has lost its result's name, only its product tells where this one begins.
  auto products_left = std::max<std::ptrdiff_t>(
      std::ranges::count_if(layer.nodes, [&](const auto& id) { return reference_products_.contains(id); }),
      1);
  if (computes_products(*last->second)) --products_left;
  std::vector<const Node*> region = {last->second};
  for (std::size_t i = 0; i < region.size(); ++i) {
    if (region.size() > kMostRegionNodes) return {};
    for (const std::string& input : region[i]->inputs) {
      const auto producer = producers_.find(input);
      if (producer == producers_.end() || std::ranges::count(region, producer->second) > 0) continue;
      if (shared_.contains(input) && std::ranges::count(layer.nodes, input) == 0) continue;
      if (!computes_products(*producer->second) || products_left-- > 0) region.push_back(producer->second);
    }
  }
  return region;
}

std::optional<Footprint> LayerRegions::footprint(const Layer& layer) const {
  const std::vector<const Node*> region = nodes(layer);
  std::vector<std::string> read;
  for (const Node* node : region) read.insert(read.end(), node->inputs.begin(), node->inputs.end());
  if (layer.output.empty() && constant(layer.name) != nullptr) read.push_back(layer.name);  // a lone constant
  if (read.empty()) return std::nullopt;

  Footprint footprint{.activations = activation_format(layer, region)};
  const Constant* largest = nullptr;
  for (const std::string& value : std::set(read.begin(), read.end())) {
    const Constant* const each = constant(value);
    if (each == nullptr) continue;
    footprint.bytes += byte_size(each->dtype(), each->size());
    if (largest == nullptr || each->size() > largest->size()) largest = each;
  }
  if (const std::optional<std::string> named = named_format(region, "weights")) {
    footprint.weights = *named;
  } else if (!layer.weights.empty() && largest != nullptr) {
    footprint.weights = named_format(region, "format", "Decode").value_or(element_format(largest->dtype()));
  }
  return footprint;
}

const Constant* LayerRegions::constant(const std::string& value) const {
  const auto found = constants_.find(value);
  return found != constants_.end() ? found->second : nullptr;
}

std::string LayerRegions::activation_format(const Layer& layer,
                                            const std::vector<const Node*>& region) const {
  if (layer.inputs.empty() && layer.kernel != Layer::Kernel::none) return {};
  std::string named = named_format(region, "activations").value_or("f32");
  if (named != "f32") return named;
  for (const Node* node : region) {
    if (node->is("DynamicQuantizeLinear")) return "uint8";
  }
  // The rounding of the first node's input may belong to the layer before.
  const auto first = std::ranges::find_if(region, [&](const Node* node) {
    return computes_products(*node) || (!layer.nodes.empty() && node_id(*node) == layer.nodes[0]);
  });
  if (first == region.end() || !(*first)->has_input(0)) return named;
  const auto source = producers_.find((*first)->inputs[0]);
  if (source == producers_.end()) return named;
  const Node& rounding = *source->second;
  if (!rounding.is("DequantizeLinear")) return named_format({&rounding}, "format", "Round").value_or(named);
  const Constant* const zero_point = rounding.has_input(2) ? constant(rounding.inputs[2]) : nullptr;
  return element_format(zero_point != nullptr ? zero_point->dtype() : DType::u8);
}

Graph watching(Graph graph, const std::unordered_set<std::string>& values) {
  edit_graphs(graph, [&](Editor& editor) {
    const auto add = [&](const std::string& value) {
      if (values.contains(value)) editor.add(watch(value, value));
    };
    for (const ValueInfo& input : editor.graph().inputs) add(input.name);
    editor.for_each_node([&](const Node& node) { std::ranges::for_each(node.outputs, add); });
  });
  return graph;
}

}  // namespace bitwright
