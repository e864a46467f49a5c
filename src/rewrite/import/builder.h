// Replacing one node with a formula of standard operators:
//
//   void quick_gelu(Builder& b) {
//     const Value x = b.input(0);
//     b.output(0, x * apply("Sigmoid", {x * b.attributes.get<float>("alpha", 1.702F)}));
//   }
//
// A formula must account for everything that the node has. If it leaves an attribute or an input unread, or a
// wanted output unset, or throws, the node stays as it is and carries the reason.
#pragma once

#include "graph/editor.h"
#include "ops/op.h"
#include "rewrite/infer_types.h"

namespace bitwright::importing {

/// Type inference that is put off until a formula asks, which most do not.
class Types {
 public:
  explicit Types(const Graph& graph) : inference_(graph) {}

  /// Nodes must come in an order in which they can run.
  void add(const Node& node) { pending_.push_back(node); }
  void add(const std::string& name, const Constant& constant) { inference_.add_constant(name, constant); }
  /// Null if unknown. It lasts until the next call.
  const KnownType* of(const std::string& value);

 private:
  TypeInference inference_;
  std::vector<Node> pending_;
};

class Builder;
using AttributeMap = std::map<std::string, Attribute>;

/// A value of the graph being built, or an omitted input.
struct Value {
  Builder* builder = nullptr;
  std::string name;

  explicit operator bool() const { return !name.empty(); }
  /// Null unless it is a constant.
  const Constant* constant() const;
  /// `undefined` if it is not known before running.
  DType dtype() const;
  std::optional<Index> rank() const;
  /// The size of an axis, if it is the same in every run. Negative axes count from the end.
  std::optional<Index> size(Index axis) const;
};

class Builder {
 public:
  Builder(Editor& editor, Types& types, const Node& node);

  Attributes attributes;

  const Node& node() const { return attributes.node(); }
  /// Throws if it is omitted.
  Value input(std::size_t i);
  Value optional_input(std::size_t i);
  /// Those of these attributes that the node has, for an operator that will check them.
  AttributeMap forward(const std::vector<std::string>& keys);
  /// Whether anything reads output `i`.
  bool wants(std::size_t i) const;
  void output(std::size_t i, const Value& value);

  /// Instead of a formula: a copy of the node, to change. What it keeps is checked by its operator.
  Node& amend();

  bool has_formula() const { return !outputs_.empty(); }
  Index node_count() const { return std::ssize(nodes_); }

  std::string fresh_name(const std::string& suffix);
  std::vector<Value> add(const std::string& op, const std::vector<Value>& inputs, AttributeMap settings,
                         int outputs);
  /// Adds metadata to the node that made `value`.
  void annotate(const Value& value, const std::string& key, const std::string& text);

  /// `name` is a hint. By default it follows the node's first output.
  Value constant(const Constant& value, const std::string& name = {});
  Value ints(const Shape& values) { return constant(Constant::ints(values)); }
  Value integer(Index value) { return constant(Constant::scalar(value)); }
  /// A scalar of the floating-point type of `like`.
  Value real(double value, const Value& like);

  /// Puts what was built in the node's place.
  void commit();

 private:
  friend struct Value;

  void require_all_used() const;
  void name_output(std::size_t i, const std::string& value);

  Editor& editor_;
  Types& types_;
  std::vector<Node> nodes_;
  std::optional<Node> amended_;
  std::set<std::size_t> inputs_used_;
  std::map<std::size_t, std::string> outputs_;
};

/// Leaves the node in the graph, with the reason why it cannot run.
void refuse(Editor& editor, const Node& node, const std::string& reason);

/// Calls `formula` for each node of the tree that `applies` to, in order.
void rewrite_nodes(Graph& graph, FunctionRef<bool(const Node&)> applies, FunctionRef<void(Builder&)> formula);

/// A standard operator with one output. The first input must be present.
Value apply(const std::string& op, const std::vector<Value>& inputs, AttributeMap attributes = {});

/// An omitted operand of + counts as zero, so optional biases and masks need no test.
Value operator+(const Value& a, const Value& b);
Value operator-(const Value& a, const Value& b);
Value operator*(const Value& a, const Value& b);
Value operator/(const Value& a, const Value& b);
Value operator*(const Value& a, double factor);

Value cast(const Value& x, DType to);
Value cast_like(const Value& x, const Value& like);
/// In `shape`, 0 keeps the size of that axis, and -1 takes what is left.
Value reshape(const Value& x, const Shape& shape);
Value transpose(const Value& x, const Shape& order);
Value unsqueeze(const Value& x, const Shape& axes);
Value concat(const std::vector<Value>& parts, Index axis);
/// `begin` and `end` are vectors of one int64.
Value slice(const Value& x, Index axis, const Value& begin, const Value& end);
Value slice(const Value& x, Index axis, Index begin, Index end);
/// The size of an axis, as a vector of one int64.
Value size_of(const Value& x, Index axis);
/// 0, 1, ... up to `count`, a vector of one int64.
Value count_up(const Value& count);
/// Softmax, LogSoftmax or Hardmax over all the axes from `axis` on, as before opset 13.
Value over_trailing_axes(const std::string& op, const Value& x, Index axis);

}  // namespace bitwright::importing
