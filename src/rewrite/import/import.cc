#include "rewrite/import/import.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "rewrite/import/builder.h"
#include "rewrite/import/passes.h"

namespace bitwright {
namespace importing {
namespace {

constexpr Index kLeastOpset = 21;
constexpr Index kRmsNormalizationOpset = 23;

void require_readable_version(std::string_view what, const std::string& digits) {
  int version = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), version);
  if (error != std::errc() || end != digits.data() + digits.size() || version > kFormatVersion)
    fail("its {} is {}, and this bitwright reads up to {}; install a newer one", what, digits,
         kFormatVersion);
}

// Tools that edit a model often drop its metadata, but must keep the versions of its domains.
void check_format_version(const Model& model) {
  if (const auto found = model.metadata.find(kFormatVersionKey); found != model.metadata.end())
    require_readable_version(found->first, found->second);
  if (const auto found = model.opsets.find(std::string(kFileDomain)); found != model.opsets.end())
    require_readable_version(text("opset for the domain \"{}\"", kFileDomain), std::to_string(found->second));
}

void erase_metadata(Graph& graph, const std::vector<std::string>& keys) {
  for (Node& node : graph.nodes) {
    for (const std::string& key : keys) node.metadata.erase(key);
    edit_subgraphs(node, [&](Graph& subgraph) { erase_metadata(subgraph, keys); });
  }
}

Constant value_of_constant_node(const Node& node) {
  if (node.attributes.size() != 1) fail("it must have one attribute, found {}", node.attributes.size());
  const std::string& key = node.attributes.begin()->first;
  if (key == "value") return *node.find<Constant>(key);
  if (key == "value_int") return Constant::scalar(*node.find<Index>(key));
  if (key == "value_float") return Constant::scalar(*node.find<float>(key));
  if (key == "value_ints") return Constant::ints(*node.find<Shape>(key));
  if (key != "value_floats") fail("attribute \"{}\" is not supported", key);
  const std::vector<float>& values = *node.find<std::vector<float>>(key);
  return Tensor::from({std::ssize(values)}, values);
}

// The editor also drops what nothing reads, and lists each constant in the subgraphs that read it.
void absorb_constant_nodes(Graph& graph) {
  edit_nodes(graph, [](Editor& editor, const Node& node) {
    if (!node.is("Constant")) return;
    try {
      editor.replace_with_constants(node, {value_of_constant_node(node)});
    } catch (const Error& error) {
      refuse(editor, node, error.what());
    }
  });
}

// The least that knows the opset, since runtimes refuse an IR version newer than theirs.
Index ir_version_for(Index opset) {
  if (opset <= 22) return 10;
  if (opset <= 24) return opset - 12;
  return opset <= 27 ? 13 : 14;
}

}  // namespace
}  // namespace importing

void set_versions(Model& model) {
  using namespace importing;
  std::set<std::string> domains = {""};
  Index opset = std::max(model.opsets[""], kLeastOpset);
  const auto note = [&](const Node& node) {
    domains.insert(node.domain);
    if (node.is("RMSNormalization")) opset = std::max(opset, kRmsNormalizationOpset);
  };
  for_each_node(model.graph, note);
  for (const Function& function : model.functions) for_each_node(function.body, note);
  std::erase_if(model.opsets, [&](const auto& entry) { return !domains.contains(entry.first); });
  model.opsets[""] = opset;
  for (Function& function : model.functions) function.opsets[""] = opset;
  model.ir_version = ir_version_for(opset);
}

bool is_layer_call(const Node& node) {
  constexpr std::array kCalls = {"Attention", "Conv", "Decode", "Linear", "Round"};
  return node.domain == kFileDomain && std::ranges::count(kCalls, node.op) > 0;
}

std::string import_refusal(const Node& node) { return node.get<std::string>(importing::kRefusalKey, ""); }

void import_model(Model& model) {
  using namespace importing;
  check_format_version(model);
  const Index source_opset = model.opsets.contains("") ? model.opsets.at("") : kLeastOpset;
  erase_metadata(model.graph, {"pkg.torch.onnx.stack_trace", kOpsetKey, kFlattensKey});
  make_names_unique(model.graph);
  inline_functions(model);
  absorb_constant_nodes(model.graph);
  upgrade_operators(model.graph, source_opset);
  widen_half_precision(model.graph);
  expand_operators(model.graph);
  upgrade_softmaxes(model.graph);
  erase_metadata(model.graph, {"pkg.torch.onnx.stack_trace", kOpsetKey, kFlattensKey});
  set_versions(model);
}

}  // namespace bitwright
