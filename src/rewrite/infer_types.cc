#include "rewrite/infer_types.h"

#include <algorithm>
#include <limits>

#include "base/dtype.h"
#include "base/input_limits.h"
#include "ops/registry.h"

namespace bitwright {
namespace {

using Sizes = std::vector<std::optional<Index>>;

constexpr Index kSmall = 64;  // elements; enough for any shape, axis list or padding
constexpr Index kFreeSize = std::numeric_limits<Index>::min() + 7;
constexpr Index kFirstTrial = 24;  // divisible by much, for Split and SpaceToDepth
constexpr Index kSecondTrial = 48;

bool is_one_of(const Node& node, std::initializer_list<std::string_view> ops) {
  return node.domain.empty() && std::ranges::find(ops, node.op) != ops.end();
}

bool broadcasts(const Node& node) {
  return is_one_of(node, {"Add", "Sub",   "Mul",  "Div",         "Pow",     "Mod",           "Min",
                          "Max", "Sum",   "Mean", "PRelu",       "Where",   "And",           "Or",
                          "Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"});
}

bool has_free_size(const Tensor& tensor) {
  return tensor.dtype() == DType::i64 && std::ranges::count(tensor.values<Index>(), kFreeSize) > 0;
}

KnownType known(const TensorType& type) { return {type.dtype, {type.shape.begin(), type.shape.end()}}; }

KnownType with_free_sizes(const KnownType& type) { return {type.dtype, Sizes(type.shape.size())}; }

// A run refuses any other, and passes may multiply the sizes of this one unchecked.
bool is_possible(const KnownType& type) {
  double count = 1;
  for (const std::optional<Index>& size : type.shape) {
    if (size.value_or(1) < 0) return false;
    count *= static_cast<double>(std::max<Index>(size.value_or(1), 1));
  }
  return type.rank() <= kMostRank && count <= static_cast<double>(kMostElements);
}

// What holds for a value that is one or the other.
std::optional<KnownType> either(const std::optional<KnownType>& a, const std::optional<KnownType>& b) {
  if (!a || !b || a->dtype != b->dtype || a->rank() != b->rank()) return std::nullopt;
  KnownType result = *a;
  for (Index i = 0; i < result.rank(); ++i) {
    if (a->shape[i] != b->shape[i]) result.shape[i].reset();
  }
  return result;
}

// A size other than 1 decides the result, whatever it meets.
Sizes broadcast(Sizes a, Sizes b) {
  if (a.size() < b.size()) std::swap(a, b);
  b.insert(b.begin(), a.size() - b.size(), 1);
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (a[i] == 1 || (!a[i] && b[i] != 1)) a[i] = b[i];
  }
  return a;
}

// Two trials can agree by chance where a size is clamped or divided, so these stay free regardless.
void keep_free_axes(const Node& node, const KnownType& input, KnownType& output) {
  const bool has_window = is_one_of(node, {"Conv", "ConvInteger", "MaxPool", "AveragePool", "LpPool"});
  if (!has_window && !is_one_of(node, {"Slice", "Resize", "Split"})) return;
  for (Index i = has_window ? 2 : 0; i < std::min(input.rank(), output.rank()); ++i) {
    if (!input.shape[i]) output.shape[i].reset();
  }
}

// The size that a layer's weight decides, even when nothing else is known.
void fix_output_channels(const Node& node, const KnownType& weight, KnownType& output) {
  if (weight.rank() < 2 || output.rank() < 1) return;
  if (node.is("MatMul")) output.shape.back() = weight.shape.back();
  if (node.is("Gemm")) output.shape.back() = weight.shape[node.get<Index>("transB", 0) != 0 ? 0 : 1];
  if (node.is("Conv")) output.shape.at(1) = weight.shape[0];
}

}  // namespace

// One node's shape rule, with stand-ins for its inputs.
class TypeInference::Trial {
 public:
  Trial(const TypeInference& inference, const Node& node, const OpDef& definition)
      : inference_(inference), node_(node), op_(make_op(definition, node)) {}

  /// Empty if the rule fails. With `guess`, small tensors of unknown elements hold ones.
  std::vector<KnownType> run(Index free_size, bool guess = false) const {
    try {
      std::vector<Tensor> tensors(node_.inputs.size());
      std::vector<const Tensor*> pointers(tensors.size(), nullptr);
      for (std::size_t i = 0; i < tensors.size(); ++i) {
        if (!node_.has_input(i)) continue;
        tensors[i] = stand_in(node_.inputs[i], free_size, guess);
        pointers[i] = &tensors[i];
      }
      ThreadPool pool(1);
      const RunContext context{pool};
      std::any state;
      Inputs inputs(pointers, context, state);
      std::vector<KnownType> results;
      for (const TensorType& type : op_->prepare(inputs).outputs) results.push_back(known(type));
      return results;
    } catch (const Error&) {
      return {};
    } catch (const ValueUnknown&) {
      return {};
    }
  }

  /// Element types and ranks alone. A free size may have to equal one of the fixed sizes.
  std::vector<KnownType> ranks() const {
    Shape candidates = {1, kFirstTrial};
    for (const std::string& input : node_.inputs) {
      if (input.empty()) continue;
      for (const std::optional<Index>& size : inference_.type(input)->shape) {
        if (size && std::ranges::count(candidates, *size) == 0) candidates.push_back(*size);
      }
    }
    for (const Index size : candidates) {
      std::vector<KnownType> results = run(size, true);
      std::ranges::transform(results, results.begin(), with_free_sizes);
      if (!results.empty()) return results;
    }
    return {};
  }

 private:
  Tensor stand_in(const std::string& value, Index free_size, bool guess) const {
    if (std::optional<Tensor> elements = inference_.elements(value)) return *std::move(elements);
    const KnownType& type = *inference_.type(value);
    Shape shape;
    for (const std::optional<Index>& size : type.shape) shape.push_back(size.value_or(free_size));
    if (!guess || element_count(shape) > kSmall) return {type.dtype, shape, nullptr};
    Tensor ones(type.dtype, shape);
    dispatch(NativeTypes{}, type.dtype, [&]<class T>(T) { std::ranges::fill(ones.values<T>(), T{1}); });
    return ones;
  }

  const TypeInference& inference_;
  const Node& node_;
  std::unique_ptr<Op> op_;
};

std::optional<Shape> KnownType::fixed_shape() const {
  Shape sizes;
  for (const std::optional<Index>& size : shape) {
    if (!size) return std::nullopt;
    sizes.push_back(*size);
  }
  return sizes;
}

TypeInference::TypeInference(const Graph& graph) {
  for (const auto& [name, constant] : graph.constants) add_constant(name, constant);
  for (const ValueInfo& input : graph.inputs) {
    if (!input.shape || dtype_bits(input.dtype) == 0) continue;
    KnownType type{input.dtype};
    for (const Dimension& axis : *input.shape) type.shape.push_back(axis.size);
    set(input.name, type);
  }
}

void TypeInference::add_constant(const std::string& name, const Constant& constant) {
  set(name, known(constant.type()));
  if (constant.size() <= kSmall) elements_.emplace(name, constant);
}

const KnownType* TypeInference::type(const std::string& value) const {
  const auto found = types_.find(value);
  return found == types_.end() ? nullptr : &found->second;
}

std::optional<Tensor> TypeInference::elements(const std::string& value) const {
  std::optional<Tensor> tensor = partial_elements(value);
  return tensor && !has_free_size(*tensor) ? tensor : std::nullopt;
}

std::optional<Tensor> TypeInference::partial_elements(const std::string& value) const {
  const auto found = elements_.find(value);
  return found == elements_.end() ? std::nullopt : std::optional(found->second.load());
}

std::optional<KnownType> TypeInference::copy_of(const std::string& value) const {
  const KnownType* const found = type(value);
  return found == nullptr ? std::nullopt : std::optional(*found);
}

void TypeInference::set(const std::string& value, const std::optional<KnownType>& type) {
  elements_.erase(value);
  types_.erase(value);
  if (type && !value.empty() && is_possible(*type)) types_.emplace(value, *type);
}

void TypeInference::visit(const Node& node) {
  for (const std::string& output : node.outputs) set(output, std::nullopt);
  try {
    if (node.is("If")) {
      visit_if(node);
    } else if (node.is("Loop")) {
      visit_loop(node);
    } else if (node.is("Scan")) {
      visit_scan(node);
    } else if (node.domain == kFileDomain) {
      visit_layer_call(node);
    } else if (node.is("Softmax") &&
               (node.attributes.contains("arithmetic") || node.attributes.contains("narrow"))) {
      set(node.outputs.at(0), copy_of(node.inputs.at(0)));  // of an Attention call that is being lowered
    } else {
      visit_operator(node);
      compute_elements(node);
    }
  } catch (const Error&) {              // NOLINT(bugprone-empty-catch): the run reports it, with real shapes
  } catch (const std::out_of_range&) {  // NOLINT(bugprone-empty-catch): a malformed node, reported on loading
  }
}

void TypeInference::visit_body(const Graph& graph) {
  for (const auto& [name, constant] : graph.constants) add_constant(name, constant);
  for (const Node& node : graph.nodes) visit(node);
}

void TypeInference::visit_if(const Node& node) {
  const auto* const then_branch = node.find<Subgraph>("then_branch");
  const auto* const else_branch = node.find<Subgraph>("else_branch");
  if (then_branch == nullptr || else_branch == nullptr) return;
  visit_body(**then_branch);
  std::vector<std::optional<KnownType>> results;
  for (const ValueInfo& output : (*then_branch)->outputs) results.push_back(copy_of(output.name));
  visit_body(**else_branch);
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    set(node.outputs[i], either(results.at(i), copy_of((*else_branch)->outputs.at(i).name)));
  }
}

// A carried value may change its sizes from turn to turn. If it changes its rank, nothing is assumed of any.
void TypeInference::visit_loop(const Node& node) {
  const auto* const attribute = node.find<Subgraph>("body");
  if (attribute == nullptr || node.inputs.size() < 2) return;
  const Graph& body = **attribute;
  const std::size_t carried = node.inputs.size() - 2;
  set(body.inputs.at(0).name, std::nullopt);  // exporters disagree on whether these two have rank 0 or 1
  set(body.inputs.at(1).name, std::nullopt);
  const std::optional<std::vector<Dimension>>& declared = body.inputs[0].shape;
  if (declared && declared->empty()) set(body.inputs[0].name, KnownType{DType::i64});
  for (std::size_t i = 0; i < carried; ++i) {
    const KnownType* const initial = type(node.inputs[i + 2]);
    set(body.inputs.at(i + 2).name,
        initial != nullptr ? std::optional(with_free_sizes(*initial)) : std::nullopt);
  }
  // Trying it twice again, at every level of nested loops, would take exponential time.
  bool holds = !unsteady_loops_.contains(body.inputs[0].name);
  if (holds) visit_body(body);
  for (std::size_t i = 0; i < carried && holds; ++i) {
    const std::optional<KnownType> before = copy_of(body.inputs[i + 2].name);
    holds &= !before || either(before, copy_of(body.outputs.at(i + 1).name)).has_value();
  }
  if (!holds) {
    unsteady_loops_.insert(body.inputs[0].name);
    for (const ValueInfo& input : body.inputs) set(input.name, std::nullopt);
    visit_body(body);
  }
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    std::optional<KnownType> result = copy_of(body.outputs.at(i + 1).name);
    if (result && i >= carried) result->shape.insert(result->shape.begin(), std::nullopt);
    if (result && i >= carried) result = with_free_sizes(*result);  // a loop may make no turn
    set(node.outputs[i], i < carried ? either(result, copy_of(node.inputs[i + 2])) : result);
  }
}

void TypeInference::visit_scan(const Node& node) {
  const auto* const attribute = node.find<Subgraph>("body");
  if (attribute == nullptr) return;
  const Graph& body = **attribute;
  const Index states = std::ssize(node.inputs) -
                       std::clamp<Index>(node.get<Index>("num_scan_inputs", 0), 0, std::ssize(node.inputs));
  const auto axes = node.get<Shape>("scan_input_axes", Shape(node.inputs.size(), 0));
  for (Index i = 0; i < std::ssize(node.inputs); ++i) {
    std::optional<KnownType> input = copy_of(node.inputs[i]);
    if (input && i >= states) {
      input->shape.erase(input->shape.begin() + normalize_axis(axes.at(i - states), input->rank()));
    }
    set(body.inputs.at(i).name, input && i < states ? with_free_sizes(*input) : input);
  }
  visit_body(body);
  for (Index i = 0; i < std::ssize(node.outputs); ++i) {
    std::optional<KnownType> result = copy_of(body.outputs.at(i).name);
    if (result && i >= states) result->shape.emplace_back();
    set(node.outputs[i], result ? std::optional(with_free_sizes(*result)) : std::nullopt);
  }
}

// Each is typed as the float operator that it stands for.
void TypeInference::visit_layer_call(const Node& node) {
  const std::string& result = node.outputs.at(0);
  const auto float_of_shape = [](const Shape& shape) {
    element_count(shape);  // throws for sizes that no tensor has
    return KnownType{DType::f32, {shape.begin(), shape.end()}};
  };
  if (node.op == "Round") return set(result, copy_of(node.inputs.at(0)));
  if (node.op == "Decode") return set(result, float_of_shape(node.get<Shape>("shape", {})));
  const std::string operand = result + " (operand)";
  if (node.op == "Attention") {
    visit({"MatMul", {node.inputs.at(0), node.inputs.at(1)}, {operand}});
    visit({"MatMul", {operand, node.inputs.at(2)}, {result}});
    return set(operand, std::nullopt);
  }
  const KnownType* const codes = type(node.inputs.at(1));
  std::optional<KnownType> input = copy_of(node.inputs.at(0));
  if (!input || codes == nullptr || input->rank() == 0) return;
  const Shape* const shape = node.find<Shape>("weight_shape");
  const KnownType weights = shape != nullptr ? float_of_shape(*shape) : KnownType{DType::f32, codes->shape};
  if (node.op == "Linear") {
    input->shape.back() = weights.shape.at(0);
    set(result, input);
  } else if (node.op == "Conv") {
    set(operand, weights);
    Node plain{"Conv", {node.inputs[0], operand}, node.outputs, node.attributes};
    for (const char* key : {"weights", "weight_shape", "activations", "outputs", "arithmetic"})
      plain.attributes.erase(key);
    visit(plain);
    set(operand, std::nullopt);
  }
}

// For operators whose sizes come from the elements of an input, which may be only partly known.
std::optional<KnownType> TypeInference::by_own_rule(const Node& node) const {
  std::optional<KnownType> input = copy_of(node.inputs.at(0));
  if (!input) return std::nullopt;
  if (node.is("NonZero")) return KnownType{DType::i64, {input->rank(), std::nullopt}};
  if (is_one_of(node, {"Slice", "Pad"}) && node.has_input(3) && elements(node.inputs[3]) &&
      type(node.inputs[3])->dtype == DType::i64) {
    const Tensor axes = elements(node.inputs[3]).value_or(Tensor());
    for (const Index axis : axes.values<Index>()) input->shape[normalize_axis(axis, input->rank())].reset();
    return input;
  }
  if (node.is("Split")) {
    input->shape[normalize_axis(node.get<Index>("axis", 0), input->rank())].reset();
    return input;
  }
  if (is_one_of(node, {"Slice", "Pad", "Tile", "Resize"})) return with_free_sizes(*input);
  if (!is_one_of(node, {"Reshape", "Expand"})) return std::nullopt;

  const KnownType* const target = type(node.inputs.at(1));
  if (target == nullptr || target->rank() != 1 || target->shape[0].value_or(kSmall) >= kSmall)
    return std::nullopt;
  Sizes sizes(target->shape[0].value_or(0));
  if (const std::optional<Tensor> given = partial_elements(node.inputs[1])) {
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      if (given->values<Index>()[i] > 0) sizes[i] = given->values<Index>()[i];
    }
  }
  return KnownType{input->dtype, node.is("Expand") ? broadcast(input->shape, sizes) : sizes};
}

void TypeInference::visit_operator(const Node& node) {
  const OpDef* const definition = find_standard_op(node);
  if (definition == nullptr) return;
  const auto is_known = [&](const std::string& input) { return input.empty() || type(input) != nullptr; };
  const auto is_fixed = [&](const std::string& input) { return input.empty() || type(input)->fixed_shape(); };
  if (!std::ranges::all_of(node.inputs, is_known)) return;
  const Trial trial(*this, node, *definition);

  std::vector<KnownType> results;
  if (std::ranges::all_of(node.inputs, is_fixed)) {
    results = trial.run(1);
  } else if (node.is("Squeeze") && !node.has_input(1)) {
    return;  // its rank depends on which sizes turn out to be 1
  } else if (broadcasts(node)) {
    results = trial.run(1);
    for (KnownType& result : results) {
      result.shape.clear();
      for (const std::string& input : node.inputs) result.shape = broadcast(result.shape, type(input)->shape);
    }
  } else {
    results = trial.run(kFirstTrial);
    const std::vector<KnownType> second = trial.run(kSecondTrial);
    if (second.size() != results.size()) results.clear();
    for (std::size_t i = 0; i < results.size(); ++i) {
      const std::optional<KnownType> common = either(results[i], second[i]);
      if (!common) return;
      results[i] = *common;
      keep_free_axes(node, *type(node.inputs[0]), results[i]);
    }
  }

  if (results.empty() && node.has_input(0)) {
    const std::optional<KnownType> result = by_own_rule(node);
    const auto has_length = [&](const std::string& input) {
      return is_fixed(input) || type(input)->rank() != 1;
    };
    // The length of a list of sizes or axes can decide the rank.
    const std::size_t lists_from = node.is("ConstantOfShape") ? 0 : 1;
    const bool takes_list = node.op.starts_with("Reduce") ||
                            is_one_of(node, {"ConstantOfShape", "Reshape", "Expand", "Squeeze", "Unsqueeze"});
    if (result) {
      results.assign(node.outputs.size(), *result);
    } else if (!takes_list || std::all_of(node.inputs.begin() + lists_from, node.inputs.end(), has_length)) {
      results = trial.ranks();
      if (!results.empty() && node.has_input(1)) fix_output_channels(node, *type(node.inputs[1]), results[0]);
    }
  }
  for (std::size_t i = 0; i < std::min(results.size(), node.outputs.size()); ++i)
    set(node.outputs[i], results[i]);
}

void TypeInference::compute_elements(const Node& node) {
  const auto is_small = [&](const std::string& output) {
    const std::optional<Shape> shape = type(output) != nullptr ? type(output)->fixed_shape() : std::nullopt;
    return shape && element_count(*shape) <= kSmall;
  };
  if (!is_pure(node) || !node.has_input(0) || !std::ranges::all_of(node.outputs, is_small)) return;
  const KnownType& first = *type(node.inputs[0]);
  if (node.is("Shape")) {
    Shape sizes;
    const Index start = node.get<Index>("start", 0);
    const Index begin = std::clamp<Index>(start < 0 ? start + first.rank() : start, 0, first.rank());
    const Index count = type(node.outputs.at(0))->shape.at(0).value_or(0);
    for (Index i = begin; i < begin + count; ++i) sizes.push_back(first.shape.at(i).value_or(kFreeSize));
    elements_.emplace(node.outputs[0], Constant::ints(sizes));
    return;
  }
  if (const std::optional<Shape> shape = first.fixed_shape(); shape && node.is("Size")) {
    elements_.emplace(node.outputs.at(0), Constant::scalar(element_count(*shape)));
    return;
  }

  // An operator that only moves the elements of its data moves the marks of free sizes with them.
  const bool moves =
      is_one_of(node, {"Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Identity"});
  std::vector<Tensor> tensors(node.inputs.size());
  std::vector<const Tensor*> pointers(tensors.size(), nullptr);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!node.has_input(i)) continue;
    const std::string& input = node.inputs[i];
    const bool is_data = moves && (i == 0 || node.is("Concat"));
    std::optional<Tensor> tensor = is_data ? partial_elements(input) : elements(input);
    if (!tensor && node.is("Concat") && type(input)->dtype == DType::i64 && is_small(input)) {
      tensor = Tensor(DType::i64, type(input)->fixed_shape().value_or(Shape()));
      std::ranges::fill(tensor->values<Index>(), kFreeSize);
    }
    if (!tensor) return;
    tensors[i] = *std::move(tensor);
    pointers[i] = &tensors[i];
  }
  const std::vector<Tensor> results = evaluate(*make_op(*find_standard_op(node), node), pointers);
  for (std::size_t i = 0; i < node.outputs.size(); ++i) elements_.emplace(node.outputs[i], results.at(i));
}

KnownTypes infer_types(const Graph& graph) {
  TypeInference inference(graph);
  for (const Node& node : graph.nodes) inference.visit(node);
  return std::move(inference).take();
}

}  // namespace bitwright
