// Recovering operators that exporters spell out as arithmetic.
#include <algorithm>
#include <array>
#include <numbers>
#include <set>

#include "graph/pattern.h"
#include "rewrite/simplify_passes.h"

namespace bitwright {
namespace {

using pattern::constant;
using pattern::either;
using pattern::number;
using pattern::op;
using pattern::value;

Pattern times(const Pattern& a, const Pattern& b) { return op("Mul", {a, b}); }
Pattern plus(const Pattern& a, const Pattern& b) { return op("Add", {a, b}); }

Pattern times(const Pattern& a, const Pattern& b, const Pattern& c) {
  return either({times(times(a, b), c), times(times(a, c), b), times(times(b, c), a)});
}

Pattern square(const Pattern& x) { return either({op("Pow", {x, number(2)}), times(x, x)}); }

Pattern gelu(const Pattern& curve) {
  const Pattern x = value("x");
  const Pattern gate = plus(curve, number(1));
  return either({times(x, gate, number(0.5)), op("Div", {times(x, gate), number(2)}),
                 times(x, op("Div", {gate, number(2)})), times(gate, op("Div", {x, number(2)}))});
}

Pattern erf_curve() {
  const Pattern x = value("x");
  constexpr double kRoot = std::numbers::sqrt2;
  return op("Erf", {either({op("Div", {x, number(kRoot)}), times(x, number(1 / kRoot))})});
}

Pattern tanh_curve() {
  const Pattern x = value("x");
  const Pattern slope = number(std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  const Pattern weight = number(0.044715);
  const Pattern weighted_square = either({times(weight, square(x)), times(weight, x, x)});
  const Pattern cube = either({op("Pow", {x, number(3)}), times(x, square(x))});
  const Pattern weighted_cube = either({times(weight, cube), times(x, weighted_square)});
  return op(
      "Tanh",
      {either({times(slope, plus(x, weighted_cube)), times(slope, x, plus(number(1), weighted_square))})});
}

// x / sqrt(mean(x * x) + epsilon)
Pattern divided_by_rms(const Pattern& x) {
  const Pattern mean = op("ReduceMean", {square(x), value("axes")}).as("mean of squares");
  const Pattern padded = plus(mean, constant("epsilon"));
  const Pattern root = op("Sqrt", {padded});
  const Pattern inverse =
      either({op("Reciprocal", {root}), op("Div", {number(1), root}), op("Pow", {padded, number(-0.5)})});
  return either({op("Div", {x, root}), times(x, inverse)});
}

// How many of the last axes a ReduceMean covers; 0 if it covers others, or drops them.
Index trailing_axes(const Editor& editor, const Node& mean, const KnownType* type) {
  if (!mean.has_input(1) || mean.get<Index>("keepdims", 1) == 0) return 0;
  Shape axes = ints_in(editor, mean.inputs[1]).value_or(Shape());
  for (Index& axis : axes) {
    if (axis >= 0 && type != nullptr) axis -= type->rank();
  }
  std::ranges::sort(axes);
  for (Index i = 0; i < rank_of(axes); ++i) {
    if (axes[i] != i - rank_of(axes)) return 0;
  }
  return rank_of(axes);
}

// Grows a normalization over the factor and the term that follow it.
class NormalizationTail {
 public:
  NormalizationTail(Editor& editor, const Node& last, const KnownType* type, Index axes)
      : editor_(editor), last_(&last), rank_(type != nullptr ? type->rank() : axes), sizes_(axes) {
    if (type != nullptr && type->rank() >= axes) sizes_.assign(type->shape.end() - axes, type->shape.end());
  }

  /// The constant operand of a following `op` that has one value for each normalized element, or "".
  std::string take(std::string_view op) {
    const Node* const next = editor_.sole_reader(last_->outputs[0], op);
    if (next == nullptr) return {};
    const std::string& name = next->inputs[next->inputs[0] == last_->outputs[0] ? 1 : 0];
    const Constant* const operand = editor_.constant(name);
    if (operand == nullptr || operand->dtype() != DType::f32) return {};
    const Shape& shape = operand->shape();
    if (shape.size() < sizes_.size() || rank_of(shape) > rank_) return {};
    const Shape tail(shape.end() - std::ssize(sizes_), shape.end());
    const auto fits = [](const std::optional<Index>& size, Index own) {
      return size ? size == own : own > 1;
    };
    if (element_count(tail) != operand->size() || !std::ranges::equal(sizes_, tail, fits)) return {};
    sizes_.assign(tail.begin(), tail.end());
    last_ = next;
    return tail == shape ? name : editor_.add_constant(name, operand->reshaped(tail));
  }

  /// A scale of ones, or "" if the normalized sizes are not fixed.
  std::string ones() {
    const std::optional<Shape> shape = KnownType{DType::f32, sizes_}.fixed_shape();
    constexpr Index kMostOnes = 1 << 24;  // the sizes are only declared, and may be any
    if (!shape || element_count(*shape) > kMostOnes) return {};
    const std::vector<float> values(element_count(*shape), 1);
    return editor_.add_constant(last_->outputs[0] + "_scale", Tensor::from(*shape, values));
  }

  const Node& last() const { return *last_; }

 private:
  Editor& editor_;
  const Node* last_;
  Index rank_;
  std::vector<std::optional<Index>> sizes_;
};

// The letters of an Einsum's two operands and its result. Digits stand for the axes of an ellipsis.
std::optional<std::array<std::string, 3>> einsum_terms(std::string equation, Index rank) {
  std::erase(equation, ' ');
  const std::size_t comma = equation.find(',');
  const std::size_t arrow = equation.find("->");
  if (arrow == std::string::npos || comma > arrow) return std::nullopt;
  std::array terms = {equation.substr(0, comma), equation.substr(comma + 1, arrow - comma - 1),
                      equation.substr(arrow + 2)};
  for (std::string& term : terms) {
    const std::size_t ellipsis = term.find("...");
    const Index hidden = rank - (std::ssize(term) - 3);
    if (ellipsis != std::string::npos && hidden >= 0)
      term.replace(ellipsis, 3, std::string("0123456789"), 0, hidden);
    if (std::ssize(term) != rank || std::ssize(std::set(term.begin(), term.end())) != rank)
      return std::nullopt;
  }
  return terms;
}

// The letters of `term` that `other` lacks.
std::string letters_without(std::string term, const std::string& other) {
  std::erase_if(term, [&](char letter) { return other.find(letter) != std::string::npos; });
  return term;
}

// The Transpose that turns axes `from` into axes `to`.
Shape letter_order(const std::string& from, const std::string& to) {
  Shape order;
  for (const char letter : to) order.push_back(static_cast<Index>(from.find(letter)));
  return order;
}

}  // namespace

bool recover_matmul(Editor& editor, const Node& node, const KnownTypes& types) {
  if (!node.is("Einsum") || node.inputs.size() != 2) return false;
  const KnownType* const left = find_type(types, node.inputs[0]);
  const KnownType* const right = find_type(types, node.inputs[1]);
  if (left == nullptr || right == nullptr || left->dtype != DType::f32 || left->rank() != right->rank() ||
      editor.constant(node.inputs[0]) != nullptr || editor.constant(node.inputs[1]) != nullptr) {
    return false;
  }
  const auto terms = einsum_terms(node.get<std::string>("equation", ""), left->rank());
  if (!terms) return false;
  const auto& [a, b, result] = *terms;
  const std::string row = letters_without(a, b);
  const std::string column = letters_without(b, a);
  const std::string summed = letters_without(a, result);
  if (row.size() != 1 || summed.size() != 1 || summed == row || letters_without(result, a) != column)
    return false;
  // Einsum also repeats a summed axis of size 1, which MatMul does not.
  if ((left->shape[a.find(summed)] == 1) != (right->shape[b.find(summed)] == 1)) return false;

  const std::string batch = letters_without(result, row + column);
  const auto arranged = [&](const std::string& operand, const Shape& order) {
    return std::ranges::is_sorted(order)
               ? operand
               : editor.add(operand + "_arranged", "Transpose", {operand}, {{"perm", order}});
  };
  Node last{"MatMul",
            {arranged(node.inputs[0], letter_order(a, batch + row + summed)),
             arranged(node.inputs[1], letter_order(b, batch + summed + column))},
            node.outputs};
  if (const Shape order = letter_order(batch + row + column, result); !std::ranges::is_sorted(order))
    last = {"Transpose",
            {editor.add(node.outputs[0] + "_product", "MatMul", last.inputs)},
            node.outputs,
            {{"perm", order}}};
  editor.replace(node, std::move(last));
  return true;
}

bool recover_gelu(Editor& editor, const Node& node, const KnownTypes& types) {
  if (!node.is("Mul") && !node.is("Div")) return false;
  static const Pattern formula = gelu(either({erf_curve(), tanh_curve().as("tanh")}));
  const std::optional<Match> found = match(editor, node, formula);
  if (!found) return false;
  const KnownType* const type = find_type(types, (*found)["x"]);
  if (found->number_rank > (type != nullptr ? type->rank() : 0)) return false;
  const std::string approximate = found->has("tanh") ? "tanh" : "none";
  editor.replace(node, {"Gelu", {(*found)["x"]}, node.outputs, {{"approximate", approximate}}});
  return true;
}

bool recover_softmax(Editor& editor, const Node& node) {
  if (!node.is("Div") && !node.is("Sub")) return false;
  static const Pattern shifted = op("Sub", {value("x"), op("ReduceMax", {value("x"), value()}).as("max")});
  static const Pattern powers = op("Exp", {shifted.as("shifted")}).as("powers");
  static const Pattern sum = op("ReduceSum", {powers, value()}).as("sum");
  static const Pattern formula =
      either({op("Div", {powers, sum}), op("Sub", {shifted.as("shifted"), op("Log", {sum})})});
  const std::optional<Match> found = match(editor, node, formula);
  if (!found) return false;
  const auto kept_axes = [&](const std::string& label) {
    const Node& reduction = *editor.producer((*found)[label]);
    return reduction.get<Index>("keepdims", 1) != 0 ? ints_in(editor, reduction.inputs[1]).value_or(Shape())
                                                    : Shape();
  };
  const Shape axes = kept_axes("max");
  if (axes.size() != 1 || axes != kept_axes("sum")) return false;
  editor.replace(
      node, {node.is("Div") ? "Softmax" : "LogSoftmax", {(*found)["x"]}, node.outputs, {{"axis", axes[0]}}});
  return true;
}

bool recover_normalization(Editor& editor, const Node& node, const KnownTypes& types) {
  if (!node.is("Mul") && !node.is("Div")) return false;
  static const Pattern formula = divided_by_rms(value("x"));
  static const Pattern centred = op("Sub", {value("x"), op("ReduceMean", {value("x")}).as("mean")});
  const std::optional<Match> found = match(editor, node, formula);
  if (!found) return false;
  std::string x = (*found)["x"];
  const KnownType* const type = find_type(types, x);
  const Index axes = trailing_axes(editor, *editor.producer((*found)["mean of squares"]), type);
  const std::optional<double> epsilon = number_in(editor, (*found)["epsilon"]);
  const Index constant_rank =
      std::max(found->number_rank, rank_of(editor.constant((*found)["epsilon"])->shape()));
  if (axes == 0 || !epsilon || constant_rank > (type != nullptr ? type->rank() : axes)) return false;

  const Node* const before = editor.producer(x);
  const std::optional<Match> centring = before != nullptr ? match(editor, *before, centred) : std::nullopt;
  const bool is_centred =
      centring && trailing_axes(editor, *editor.producer((*centring)["mean"]), type) == axes;
  if (is_centred) x = (*centring)["x"];

  NormalizationTail tail(editor, node, type, axes);
  Node norm{is_centred ? "LayerNormalization" : "RMSNormalization", {x, tail.take("Mul")}};
  if (norm.inputs[1].empty()) norm.inputs[1] = tail.ones();
  if (norm.inputs[1].empty()) return false;
  if (const std::string bias = is_centred ? tail.take("Add") : ""; !bias.empty()) norm.inputs.push_back(bias);
  norm.outputs = tail.last().outputs;
  norm.attributes = {{"axis", -axes}, {"epsilon", static_cast<float>(*epsilon)}};
  editor.replace(tail.last(), std::move(norm));
  return true;
}

}  // namespace bitwright
