// Inlining model-local functions.
#include <algorithm>
#include <set>
#include <tuple>

#include "base/input_limits.h"
#include "graph/editor.h"
#include "rewrite/import/import.h"
#include "rewrite/import/passes.h"

namespace bitwright::importing {
namespace {

// About what a copy of the node takes in its lists and strings. Tensors are shared.
std::size_t listed_bytes(const Node& node) {
  const auto of_names = [](const std::vector<std::string>& names) {
    std::size_t bytes = 0;
    for (const std::string& name : names) bytes += sizeof(std::string) + name.size();
    return bytes;
  };
  std::size_t bytes = of_names({node.op, node.name, node.domain, node.overload}) + of_names(node.inputs) +
                      of_names(node.outputs);
  for (const auto& [key, value] : node.metadata) bytes += of_names({key, value});
  for (const auto& [key, value] : node.attributes) {
    bytes += sizeof(Attribute) + key.size();
    if (const auto* word = std::get_if<std::string>(&value)) bytes += word->size();
    if (const auto* words = std::get_if<std::vector<std::string>>(&value)) bytes += of_names(*words);
    if (const auto* integers = std::get_if<Shape>(&value)) bytes += std::span(*integers).size_bytes();
    if (const auto* reals = std::get_if<std::vector<float>>(&value)) bytes += std::span(*reals).size_bytes();
  }
  return bytes;
}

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

  void inline_calls(Graph& graph, Index depth = 0) {
    require_within_limit(depth, kMostGraphDepth, "the depth of nested subgraphs");
    for (Node& node : std::exchange(graph.nodes, {})) {
      require_room(1);
      ++nodes_;
      if (!callers_.empty()) inlined_bytes_ += listed_bytes(node);
      require_within_limit(inlined_bytes_, kMostInlinedBytes, "the size in bytes of the inlined nodes");
      const Function* const function = callee(node);
      edit_subgraphs(node, [&](Graph& subgraph) { inline_calls(subgraph, depth + 1); });
      if (function != nullptr && !is_layer_call(node)) {
        with_context(describe(node), [&] { append_body(node, *function, depth, graph.nodes); });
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
    for (std::vector pending = {function}; !pending.empty();) {
      const Function* const next = pending.back();
      pending.pop_back();
      if (next != nullptr && kept_.insert(next).second)
        for_each_node(next->body, [&](const Node& node) { pending.push_back(callee(node)); });
    }
  }

  void require_room(Index nodes) const {
    require_within_limit(nodes_ + nodes, kMostNodes, "the number of nodes, with functions inlined,");
  }

  // A few small functions that each call the next twice are refused before any is copied. Cycles and deep
  // calls are left to `append_body`.
  Index inlined_size(const Function* function, Index depth) {
    if (function == nullptr || depth > kMostCallDepth) return 0;
    if (const auto [known, is_new] = sizes_.try_emplace(function, 0); !is_new) return known->second;
    Index size = 0;
    for_each_node(function->body, [&](const Node& node) {
      size += 1 + (is_layer_call(node) ? 0 : inlined_size(callee(node), depth + 1));
    });
    return sizes_[function] = std::min(size, kMostNodes + 1);
  }

  void append_body(const Node& call, const Function& function, Index depth, std::vector<Node>& nodes) {
    check_call(call, function);
    if (std::ranges::count(callers_, &function) > 0) fail("the function calls itself");
    require_within_limit(callers_.size() + 1, kMostCallDepth, "the depth of nested function calls");
    require_room(inlined_size(&function, 0));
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
    inline_calls(body, depth);
    callers_.pop_back();
    std::ranges::move(body.nodes, std::back_inserter(nodes));
  }

  NameSource names_;
  std::map<Key, const Function*> functions_;
  std::set<const Function*> kept_;
  std::vector<const Function*> callers_;
  std::map<const Function*, Index> sizes_;
  Index nodes_ = 0;
  std::size_t inlined_bytes_ = 0;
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
