#include "rewrite/import/builder.h"

#include <algorithm>
#include <ranges>

#include "base/input_limits.h"
#include "rewrite/import/passes.h"

namespace bitwright::importing {

namespace {

// Unlike `edit_graphs` this goes from the outside in, so that the types of captured values are known.
struct Rewriter {
  FunctionRef<bool(const Node&)> applies;
  FunctionRef<void(Builder&)> formula;
  NameSource names;
  Types types;
  Index added_nodes = 0;

  void rewrite(Graph& graph) {
    for (const auto& [name, constant] : graph.constants) types.add(name, constant);
    Editor editor(graph, names);
    editor.for_each_node([&](const Node& node) {
      rewrite(editor, has_subgraph(node) ? with_subgraphs_rewritten(editor, node) : node);
    });
    editor.finish();
  }

  const Node& with_subgraphs_rewritten(Editor& editor, const Node& node) {
    types.add(node);  // for the inputs of its subgraphs
    Node copy = node;
    edit_subgraphs(copy, [&](Graph& subgraph) { rewrite(subgraph); });
    return editor.replace(node, std::move(copy));
  }

  void rewrite(Editor& editor, const Node& node) {
    if (!applies(node) || node.attributes.contains(kRefusalKey)) return types.add(node);
    try {
      Builder builder(editor, types, node);
      formula(builder);
      builder.commit();
      added_nodes += builder.node_count() - 1;
    } catch (const Error& error) {
      refuse(editor, node, error.what());
    }
    require_within_limit(added_nodes, kMostAddedNodes, "the number of nodes that expanding operators adds");
  }
};

}  // namespace

const KnownType* Types::of(const std::string& value) {
  for (const Node& node : std::exchange(pending_, {})) inference_.visit(node);
  return inference_.type(value);
}

const Constant* Value::constant() const { return *this ? builder->editor_.constant(name) : nullptr; }

DType Value::dtype() const {
  const KnownType* const type = builder->types_.of(name);
  return type != nullptr ? type->dtype : DType::undefined;
}

std::optional<Index> Value::rank() const {
  const KnownType* const type = builder->types_.of(name);
  return type != nullptr ? std::optional(type->rank()) : std::nullopt;
}

std::optional<Index> Value::size(Index axis) const {
  const KnownType* const type = builder->types_.of(name);
  return type != nullptr ? type->shape[normalize_axis(axis, type->rank())] : std::nullopt;
}

Builder::Builder(Editor& editor, Types& types, const Node& node)
    : attributes(node), editor_(editor), types_(types) {}

Value Builder::input(std::size_t i) {
  if (!node().has_input(i)) fail("input {} is missing", i);
  return optional_input(i);
}

Value Builder::optional_input(std::size_t i) {
  inputs_used_.insert(i);
  return {this, node().has_input(i) ? node().inputs[i] : ""};
}

AttributeMap Builder::forward(const std::vector<std::string>& keys) {
  AttributeMap present;
  for (const std::string& key : keys) {
    attributes.ignore(key);
    if (const auto found = node().attributes.find(key); found != node().attributes.end())
      present.insert(*found);
  }
  return present;
}

bool Builder::wants(std::size_t i) const {
  if (!node().has_output(i)) return false;
  return editor_.is_output(node().outputs[i]) || !editor_.readers(node().outputs[i]).empty();
}

void Builder::output(std::size_t i, const Value& value) {
  if (value) outputs_[i] = value.name;
}

Node& Builder::amend() {
  if (!amended_) amended_ = node();
  return *amended_;
}

std::string Builder::fresh_name(const std::string& suffix) {
  return editor_.fresh_name(text("{}/{}", node().has_output(0) ? node().outputs[0] : node().op, suffix));
}

std::vector<Value> Builder::add(const std::string& op, const std::vector<Value>& inputs,
                                AttributeMap settings, int outputs) {
  Node added{.op = op, .attributes = std::move(settings), .name = node().name, .metadata = node().metadata};
  for (const Value& input : inputs) added.inputs.push_back(input.name);
  while (!added.inputs.empty() && added.inputs.back().empty()) added.inputs.pop_back();
  std::vector<Value> results(outputs);
  for (Value& result : results) result = {this, added.outputs.emplace_back(fresh_name(op))};
  types_.add(added);
  nodes_.push_back(std::move(added));
  return results;
}

void Builder::annotate(const Value& value, const std::string& key, const std::string& text) {
  for (Node& added : nodes_) {
    if (added.outputs[0] == value.name) added.metadata[key] = text;
  }
}

Value Builder::constant(const Constant& value, const std::string& name) {
  const std::string hint = name.empty() ? node().op + "_constant" : name;
  Value result{this, editor_.add_constant(hint, value)};
  types_.add(result.name, value);
  return result;
}

Value Builder::real(double value, const Value& like) {
  const DType dtype = like.dtype();
  if (dtype == DType::f64) return constant(Constant::scalar(value));
  const Value single = constant(Constant::scalar(static_cast<float>(value)));
  return dtype == DType::f32 ? single : apply("CastLike", {single, like});
}

void Builder::require_all_used() const {
  attributes.require_all_read();
  for (std::size_t i = 0; i < node().inputs.size(); ++i) {
    if (node().has_input(i) && !inputs_used_.contains(i)) {
      fail("input {} (\"{}\") is not supported", i, node().inputs[i]);
    }
  }
  for (std::size_t i = 0; i < node().outputs.size(); ++i) {
    if (wants(i) && !outputs_.contains(i)) fail("output {} (\"{}\") is not supported", i, node().outputs[i]);
  }
}

// The value takes the output's name, unless it is not ours to rename: an input, or an earlier output.
void Builder::name_output(std::size_t i, const std::string& value) {
  const std::string& name = node().outputs[i];
  const auto defines = [&](const Node& added) { return std::ranges::count(added.outputs, value) > 0; };
  const bool is_shared = std::ranges::count(outputs_ | std::views::values, value) > 1;
  if (is_shared || std::ranges::none_of(nodes_, defines)) {
    nodes_.push_back({.op = "Identity", .inputs = {value}, .outputs = {name}, .name = node().name});
    return;
  }
  for (Node& added : nodes_) {
    std::ranges::replace(added.inputs, value, name);
    std::ranges::replace(added.outputs, value, name);
  }
}

void Builder::commit() {
  if (has_formula()) {
    require_all_used();
    for (const auto& [i, value] : outputs_) {
      if (wants(i)) name_output(i, value);
    }
  } else {
    nodes_.push_back(amend());
  }
  for (Node& added : nodes_) types_.add(editor_.add(std::move(added)));
  editor_.replace_with_constants(node(), {});
}

void refuse(Editor& editor, const Node& node, const std::string& reason) {
  Node refused = node;
  refused.attributes[kRefusalKey] = reason;
  editor.replace(node, std::move(refused));
}

void rewrite_nodes(Graph& graph, FunctionRef<bool(const Node&)> applies,
                   FunctionRef<void(Builder&)> formula) {
  bool has_work = false;
  for_each_node(graph, [&](const Node& node) { has_work = has_work || applies(node); });
  if (has_work) Rewriter{applies, formula, NameSource(graph), Types(graph)}.rewrite(graph);
}

Value apply(const std::string& op, const std::vector<Value>& inputs, AttributeMap attributes) {
  if (!inputs[0]) fail("an input is missing");
  return inputs[0].builder->add(op, inputs, std::move(attributes), 1)[0];
}

Value operator+(const Value& a, const Value& b) {
  if (a && b) return apply("Add", {a, b});
  return a ? a : b;
}

Value operator-(const Value& a, const Value& b) { return b ? apply("Sub", {a, b}) : a; }
Value operator*(const Value& a, const Value& b) { return apply("Mul", {a, b}); }
Value operator/(const Value& a, const Value& b) { return apply("Div", {a, b}); }
Value operator*(const Value& a, double factor) { return factor == 1 ? a : a * a.builder->real(factor, a); }

Value cast(const Value& x, DType to) {
  return x.dtype() == to ? x : apply("Cast", {x}, {{"to", static_cast<Index>(to)}});
}

Value cast_like(const Value& x, const Value& like) {
  return like.dtype() != DType::undefined ? cast(x, like.dtype()) : apply("CastLike", {x, like});
}

Value reshape(const Value& x, const Shape& shape) { return apply("Reshape", {x, x.builder->ints(shape)}); }
Value transpose(const Value& x, const Shape& order) { return apply("Transpose", {x}, {{"perm", order}}); }
Value unsqueeze(const Value& x, const Shape& axes) { return apply("Unsqueeze", {x, x.builder->ints(axes)}); }
Value concat(const std::vector<Value>& parts, Index axis) { return apply("Concat", parts, {{"axis", axis}}); }

Value slice(const Value& x, Index axis, const Value& begin, const Value& end) {
  return apply("Slice", {x, begin, end, x.builder->ints({axis})});
}

Value slice(const Value& x, Index axis, Index begin, Index end) {
  return slice(x, axis, x.builder->ints({begin}), x.builder->ints({end}));
}

Value size_of(const Value& x, Index axis) {
  AttributeMap range = {{"start", axis}};
  if (axis != -1) range["end"] = axis + 1;
  return apply("Shape", {x}, range);
}

Value count_up(const Value& count) {
  return apply("Range", {count.builder->integer(0), reshape(count, {}), count.builder->integer(1)});
}

}  // namespace bitwright::importing
