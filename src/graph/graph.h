// The one graph type, from import to execution. It mirrors ONNX: nodes refer to values by name.
//
// After import (rewrite/import/import.h) these hold, and every rewrite keeps them:
//  - nodes are in an order in which they can run;
//  - every name is defined once in the whole tree of graphs, except that a constant is listed in each graph
//    that reads it, so no rewrite has to look outside its own graph;
//  - standard operators have their meaning from opset 21 or later.
#pragma once

#include <any>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "base/function_ref.h"
#include "graph/constant.h"

namespace bitwright {

/// The domain of the model-local functions that we write.
inline constexpr std::string_view kFileDomain = "bitwright";

struct Graph;

/// Subgraphs are shared between copies of a node, so they are replaced and never changed in place.
using Subgraph = std::shared_ptr<const Graph>;

/// In a function's body: the value of the calling node's attribute `name`.
struct AttributeReference {
  std::string name;
  int onnx_type = 0;
};

/// An attribute of a kind that no operator here takes, such as a sparse tensor. It is refused when read.
struct UnsupportedAttribute {
  std::string kind;
};

/// What lowering attaches to a step of its own. It never comes from a file or goes to one.
struct Payload {
  std::any value;
};

using Attribute = std::variant<Index, float, std::string, Shape, std::vector<float>, std::vector<std::string>,
                               Constant, Subgraph, AttributeReference, UnsupportedAttribute, Payload>;

struct Node {
  std::string op;
  std::vector<std::string> inputs;  ///< "" is an omitted optional input
  std::vector<std::string> outputs;
  std::map<std::string, Attribute> attributes;
  std::string name;
  std::string domain;    ///< "" for standard operators
  std::string overload;  ///< picks among model-local functions of one name
  std::map<std::string, std::string> metadata;

  /// Whether this is the standard operator `standard_op`.
  bool is(std::string_view standard_op) const { return op == standard_op && domain.empty(); }
  bool has_input(std::size_t i) const { return i < inputs.size() && !inputs[i].empty(); }
  bool has_output(std::size_t i) const { return i < outputs.size() && !outputs[i].empty(); }

  /// The attribute, or null if it is absent. Throws if it is not a T.
  template <class T>
  const T* find(const std::string& key) const {
    const auto found = attributes.find(key);
    if (found == attributes.end()) return nullptr;
    const T* const value = std::get_if<T>(&found->second);
    if (value == nullptr) fail_on_attribute_type(key);
    return value;
  }

  template <class T>
  T get(const std::string& key, const std::type_identity_t<T>& otherwise) const {
    const T* const value = find<T>(key);
    return value != nullptr ? *value : otherwise;
  }

 private:
  [[noreturn]] void fail_on_attribute_type(const std::string& key) const;
};

struct Graph {
  std::string name;
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  std::vector<Node> nodes;
  std::map<std::string, Constant> constants;
};

/// A model-local function. Its body's inputs and outputs have names only.
struct Function {
  std::string domain;
  std::string name;
  std::string overload;
  std::map<std::string, std::optional<Attribute>> attributes;  ///< with their defaults
  std::map<std::string, Index> opsets;
  Graph body;
};

struct Model {
  Graph graph;
  std::vector<Function> functions;
  std::map<std::string, Index> opsets;  ///< by domain
  std::map<std::string, std::string> metadata;
  Index ir_version = 0;
  std::string producer;
  std::string description;
  std::uint64_t file_bytes = 0;  ///< of the files that it was read from
};

/// For messages: `node "up.3" (Resize)`. A node with no name goes by its first output.
std::string describe(const Node& node);
/// The operator's name, after its domain and a dot if it has one.
std::string qualified_op(const Node& node);

bool has_subgraph(const Node& node);
/// The values that the node's subgraphs read from the graphs around them, each once, in a fixed order.
std::vector<std::string> captured_values(const Node& node);
/// The node's inputs, omitted ones included, and then its captured values.
std::vector<std::string> values_read(const Node& node);

/// Visits every node, those of subgraphs included.
void for_each_node(const Graph& graph, FunctionRef<void(const Node&)> visit);
/// Visits the graph and then, recursively, each subgraph.
void for_each_graph(const Graph& graph, FunctionRef<void(const Graph&)> visit);
/// Replaces each direct subgraph of `node` with a copy that `edit` has changed.
void edit_subgraphs(Node& node, FunctionRef<void(Graph&)> edit);

/// Puts the nodes in an order in which they can run, moving as few as it can. Throws on a cycle.
void sort_nodes(Graph& graph);

}  // namespace bitwright
