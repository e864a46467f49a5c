// What can be known of each value without running the model.
//
// Operators' own shape rules do the work: they are prepared on tensors with no elements behind them. Where an
// input has free sizes, the rule is tried with two different sizes in their place, and only what agrees
// counts as fixed. Small integer tensors are computed along the way, so shape arithmetic is followed.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "graph/graph.h"

namespace bitwright {

struct KnownType {
  DType dtype = DType::undefined;
  std::vector<std::optional<Index>> shape;  ///< a size is absent if it can differ from run to run

  Index rank() const { return std::ssize(shape); }
  /// The shape, if every size is fixed.
  std::optional<Shape> fixed_shape() const;
  bool operator==(const KnownType&) const = default;
};

/// By value name. A value is absent if its element type or its rank is unknown.
using KnownTypes = std::unordered_map<std::string, KnownType>;

/// Null if unknown.
inline const KnownType* find_type(const KnownTypes& types, const std::string& value) {
  const auto found = types.find(value);
  return found == types.end() ? nullptr : &found->second;
}

/// -1 if unknown.
inline Index known_rank(const KnownTypes& types, const std::string& value) {
  const KnownType* const type = find_type(types, value);
  return type != nullptr ? type->rank() : -1;
}

/// Covers subgraphs too. It loads no large weight, and a node that fails leaves its results unknown.
KnownTypes infer_types(const Graph& graph);

/// The same, one node at a time, for passes that change the graph as they go.
class TypeInference {
 public:
  /// Declares the inputs and constants of the outermost graph.
  explicit TypeInference(const Graph& graph);

  void add_constant(const std::string& name, const Constant& constant);
  /// Infers the node's results, and all the values of its subgraphs.
  void visit(const Node& node);

  /// Null if unknown.
  const KnownType* type(const std::string& value) const;
  /// The elements of a small tensor that is the same on every run.
  std::optional<Tensor> elements(const std::string& value) const;
  KnownTypes take() && { return std::move(types_); }

 private:
  class Trial;

  void set(const std::string& value, const std::optional<KnownType>& type);
  std::optional<KnownType> copy_of(const std::string& value) const;
  std::optional<Tensor> partial_elements(const std::string& value) const;
  void visit_body(const Graph& graph);
  void visit_if(const Node& node);
  void visit_loop(const Node& node);
  void visit_scan(const Node& node);
  void visit_layer_call(const Node& node);
  void visit_operator(const Node& node);
  void compute_elements(const Node& node);
  std::optional<KnownType> by_own_rule(const Node& node) const;

  KnownTypes types_;
  /// Small tensors. In one that came from a shape, a free size is marked by a value that no size has.
  std::unordered_map<std::string, Constant> elements_;
  /// Loops whose carried values change rank, by the name of the body's first input.
  std::unordered_set<std::string> unsteady_loops_;
};

}  // namespace bitwright
