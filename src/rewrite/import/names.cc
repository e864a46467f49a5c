// ONNX scopes its names: a subgraph sees those of the graphs around it, and siblings may use the same ones.
#include <algorithm>
#include <unordered_set>

#include "graph/editor.h"
#include "rewrite/import/passes.h"

namespace bitwright::importing {
namespace {

using Rename = FunctionRef<std::string(const std::string&)>;

class Scope {
 public:
  Scope(const Scope* outer, Rename rename) : outer_(outer), rename_(rename) {}

  std::string define(const std::string& name) {
    if (name.empty()) fail("a value has no name");
    const auto [entry, is_new] = names_.try_emplace(name);
    if (!is_new) fail("\"{}\" is defined twice", name);
    return entry->second = rename_(name);
  }

  const std::string* find(const std::string& name) const {
    if (const auto found = names_.find(name); found != names_.end()) return &found->second;
    return outer_ != nullptr ? outer_->find(name) : nullptr;
  }

 private:
  const Scope* outer_;
  Rename rename_;
  Renames names_;
};

void define_values(Graph& graph, Scope& scope) {
  with_context("the graph's inputs", [&] {
    for (ValueInfo& input : graph.inputs) input.name = scope.define(input.name);
  });
  std::map<std::string, Constant> constants;
  for (const auto& [name, constant] : graph.constants) {
    if (!name.empty()) constants.emplace(scope.define(name), constant);
  }
  graph.constants = std::move(constants);
  for (Node& node : graph.nodes) {
    with_context(describe(node), [&] {
      for (std::string& output : node.outputs) {
        if (!output.empty()) output = scope.define(output);
      }
    });
  }
}

void resolve_in(Graph& graph, const Scope* outer, Rename rename) {
  // A node that names no result does nothing.
  std::erase_if(graph.nodes,
                [](const Node& node) { return std::ranges::all_of(node.outputs, &std::string::empty); });
  Scope scope(outer, rename);
  define_values(graph, scope);
  for (Node& node : graph.nodes) {
    with_context(describe(node), [&] {
      for (std::string& input : node.inputs) {
        if (input.empty()) continue;
        const std::string* const found = scope.find(input);
        if (found == nullptr) fail("it reads \"{}\", which no input, weight or node defines", input);
        input = *found;
      }
      edit_subgraphs(node, [&](Graph& subgraph) { resolve_in(subgraph, &scope, rename); });
    });
  }
  for (ValueInfo& output : graph.outputs) {
    const std::string* const found = scope.find(output.name);
    if (found == nullptr) fail("no input, weight or node defines the output \"{}\"", output.name);
    output.name = *found;
  }
  sort_nodes(graph);
}

}  // namespace

void resolve_names(Graph& graph, Rename rename) { resolve_in(graph, nullptr, rename); }

void make_names_unique(Graph& graph) {
  NameSource names(graph);
  std::unordered_set<std::string> taken;
  resolve_names(
      graph, [&](const std::string& name) { return taken.insert(name).second ? name : names.fresh(name); });
}

void rename_reads(Graph& graph, const Renames& renames) {
  const auto rename = [&](std::string& name) {
    if (const auto found = renames.find(name); found != renames.end()) name = found->second;
  };
  for (Node& node : graph.nodes) {
    for (std::string& input : node.inputs) rename(input);
    edit_subgraphs(node, [&](Graph& subgraph) { rename_reads(subgraph, renames); });
  }
  for (ValueInfo& output : graph.outputs) rename(output.name);
}

}  // namespace bitwright::importing
