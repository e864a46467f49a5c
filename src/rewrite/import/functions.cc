// Inlining model-local functions.
#include <algorithm>
#include <set>
#include <tuple>

#include "graph/editor.h"
#include "rewrite/import/import.h"
#include "rewrite/import/passes.h"

namespace bitwright::importing {
namespace {

// A few small functions that each call the next twice would otherwise fill all memory.
constexpr std::size_t kMostInlinedNodes = 1'000'000;
constexpr std::size_t kMostCallDepth = 100;

// The call's own attribute, or else the function's default, or else nothing.
std::optional<Attribute> argument(const Node& call, const Function& function, const std::string& key) {
  if (const auto given = call.attributes.find(key); given != call.attributes.end()) return given->second;
  const auto declared = function.attributes.find(key);
  return declared != function.attributes.end() ? declared->second : std::nullopt;
}

// Gives the nodes of a copy of the function's body their attributes, names and metadata for this call.
void specialize(Graph& body, const Node& call, const Function& function) {
  for (Node& node : body.nodes) {
    edit_subgraphs(node, [&](Graph& subgraph) { specialize(subgraph, call, function); });
    for (auto& [key, value] : std::exchange(node.attributes, {})) {
      const auto* const reference = std::get_if<AttributeReference>(&value);
      std::optional<Attribute> bound =
          reference != nullptr ? argument(call, function, reference->name) : std::move(value);
      if (bound) node.attributes.emplace(key, *std::move(bound));
    }
    node.name = text("{}{}{}", call.name, call.name.empty() || node.name.empty() ? "" : "/", node.name);
    node.metadata.insert(call.metadata.begin(), call.metadata.end());
    if (function.opsets.contains("")) node.metadata[kOpsetKey] = std::to_string(function.opsets.at(""));
  }
}

void check_call(const Node& call, const Function& function) {
  if (call.inputs.size() > function.body.inputs.size() ||
      call.outputs.size() > function.body.outputs.size()) {
    fail("it has {} inputs and {} outputs, but the function has {} and {}", call.inputs.size(),
         call.outputs.size(), function.body.inputs.size(), function.body.outputs.size());
  }
  for (const auto& [key, value] : call.attributes) {
    if (!function.attributes.contains(key)) fail("the function has no attribute \"{}\"", key);
  }
}

class Inliner {
 public:
  explicit Inliner(const Model& model) : names_(model.graph) {
    for (const Function& function : model.functions) {
      if (!functions_.emplace(Key(function.domain, function.name, function.overload), &function).second) {
        fail("function {}.{} is defined twice", function.domain, function.name);
      }
    }
  }

  void inline_calls(Graph& graph) {
    for (Node& node : std::exchange(graph.nodes, {})) {
      const Function* const function = callee(node);
      edit_subgraphs(node, [&](Graph& subgraph) { inline_calls(subgraph); });
      if (function != nullptr && !is_layer_call(node)) {
        with_context(describe(node), [&] { append_body(node, *function, graph.nodes); });
      } else {
        keep(function);
        graph.nodes.push_back(std::move(node));
      }
    }
  }

  bool is_kept(const Function& function) const { return kept_.contains(&function); }
  Index highest_opset() const { return highest_opset_; }

 private:
  using Key = std::tuple<std::string, std::string, std::string>;

  const Function* callee(const Node& node) const {
    const auto found = functions_.find(Key(node.domain, node.op, node.overload));
    return found != functions_.end() ? found->second : nullptr;
  }

  void keep(const Function* function) {
    if (function == nullptr || !kept_.insert(function).second) return;
    for_each_node(function->body, [&](const Node& node) { keep(callee(node)); });
  }

  void append_body(const Node& call, const Function& function, std::vector<Node>& nodes) {
    check_call(call, function);
    if (std::ranges::count(callers_, &function) > 0) fail("the function calls itself");
    if (callers_.size() == kMostCallDepth) fail("functions are nested more than {} deep", kMostCallDepth);
    inlined_nodes_ += function.body.nodes.size() + 1;
    if (inlined_nodes_ > kMostInlinedNodes) fail("functions expand to over {} nodes", kMostInlinedNodes);
    if (function.opsets.contains("")) highest_opset_ = std::max(highest_opset_, function.opsets.at(""));

    Graph body = function.body;
    resolve_names(body, [&](const std::string& name) { return names_.fresh(name); });
    Renames arguments;
    for (std::size_t i = 0; i < body.inputs.size(); ++i) {
      arguments[body.inputs[i].name] = call.has_input(i) ? call.inputs[i] : "";
    }
    rename_reads(body, arguments);
    for (std::size_t i = 0; i < call.outputs.size(); ++i) {
      if (call.has_output(i)) body.nodes.push_back({"Identity", {body.outputs[i].name}, {call.outputs[i]}});
    }
    specialize(body, call, function);
    callers_.push_back(&function);
    inline_calls(body);
    callers_.pop_back();
    std::ranges::move(body.nodes, std::back_inserter(nodes));
  }

  NameSource names_;
  std::map<Key, const Function*> functions_;
  std::set<const Function*> kept_;
  std::vector<const Function*> callers_;
  std::size_t inlined_nodes_ = 0;
  Index highest_opset_ = 0;
};

}  // namespace

void inline_functions(Model& model) {
  if (model.functions.empty()) return;
  Inliner inliner(model);
  inliner.inline_calls(model.graph);
  make_names_unique(model.graph);  // a subgraph that is passed as an attribute may be used twice
  model.opsets[""] = std::max(model.opsets[""], inliner.highest_opset());
  std::vector<Function> kept;
  for (const Function& function : model.functions) {
    if (inliner.is_kept(function)) kept.push_back(function);
  }
  model.functions = std::move(kept);
}

}  // namespace bitwright::importing
