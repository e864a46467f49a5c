#include "quantize/export/functions_body.h"

namespace bitwright {

Term FunctionBody::input(const std::string& name) {
  graph_.inputs.push_back({name});
  return {this, name};
}

Term FunctionBody::add(const std::string& op, const std::vector<Term>& inputs, TermAttributes attributes) {
  Node node{op, {}, {text("t{}", graph_.nodes.size())}, std::move(attributes)};
  for (const Term& input : inputs) node.inputs.push_back(input.name);
  return {this, graph_.nodes.emplace_back(std::move(node)).outputs[0]};
}

Term FunctionBody::number(float value) {
  Term& shared = shared_[text("{}", value)];
  if (!shared) shared = constant(Constant::scalar(value));
  return shared;
}

Term FunctionBody::ints(const Shape& values) {
  Term& shared = shared_[to_string(values)];
  if (!shared) shared = constant(Constant::ints(values));
  return shared;
}

Term FunctionBody::ints_attribute(const std::string& name) {
  return add("Constant", {}, {{"value_ints", AttributeReference{name, kIntsAttribute}}});
}

Graph FunctionBody::finish(const Term& result) && {
  if (graph_.nodes.empty() || graph_.nodes.back().outputs[0] != result.name) add("Identity", {result});
  graph_.nodes.back().outputs = {"Y"};
  graph_.outputs = {{"Y"}};
  return std::move(graph_);
}

Term formula(const std::string& op, const std::vector<Term>& inputs, TermAttributes attributes) {
  return inputs.at(0).body->add(op, inputs, std::move(attributes));
}

Term operator+(const Term& a, const Term& b) { return formula("Add", {a, b}); }
Term operator-(const Term& a, const Term& b) { return formula("Sub", {a, b}); }
Term operator*(const Term& a, const Term& b) { return formula("Mul", {a, b}); }
Term operator/(const Term& a, const Term& b) { return formula("Div", {a, b}); }
Term operator*(const Term& a, float b) { return b == 1 ? a : a * a.body->number(b); }
Term operator/(const Term& a, float b) { return b == 1 ? a : a / a.body->number(b); }

Term at_least(const Term& x, float least) { return formula("Max", {x, x.body->number(least)}); }
Term at_most(const Term& x, float most) { return formula("Min", {x, x.body->number(most)}); }

Term cast_term(const Term& x, DType to) { return formula("Cast", {x}, {{"to", static_cast<Index>(to)}}); }

Term reshape_term(const Term& x, const std::vector<Term>& sizes) {
  const Term shape = sizes.size() == 1 ? sizes[0] : formula("Concat", sizes, {{"axis", Index{0}}});
  return formula("Reshape", {x, shape}, {{"allowzero", Index{1}}});
}

Term transpose_term(const Term& x, const Shape& order) {
  return formula("Transpose", {x}, {{"perm", order}});
}

Term slice_term(const Term& x, Index begin, Index end) {
  return formula("Slice", {x, x.body->ints({begin}), x.body->ints({end})});
}

Term cut_to(const Term& x, const Term& end, Index axis) {
  return formula("Slice", {x, x.body->ints({0}), end, x.body->ints({axis})});
}

// The 1 is for runtimes that cannot reduce nothing.
Term product_of(const Term& sizes) {
  return formula("ReduceProd", {formula("Concat", {sizes, sizes.body->ints({1})}, {{"axis", Index{0}}})});
}

}  // namespace bitwright
