#include "quantize/plan/cadence_patterns.h"

#include <algorithm>
#include <set>

namespace bitwright {
namespace {

// The W8A32 operators work on this many channels at a time.
constexpr Index kW8A32Lanes = 4;
constexpr Index kW8A32Kernel = 3;

using CadenceFinder = std::optional<Layer> (*)(const LayerPattern&, const Surroundings&, const Node&);
// Each gives the condition that a layer fails, or "".
using CadenceCondition = std::string (*)(const Surroundings&, const Node&, const Layer&);

const KnownType* known_type(const Surroundings& around, const std::string& value) {
  const auto found = around.types.find(value);
  return found != around.types.end() ? &found->second : nullptr;
}

std::optional<Layer> find_as_usual(const LayerPattern& pattern, const Surroundings& around,
                                   const Node& node) {
  return pattern.find(around, node);
}

// Any constant but a linear layer's matrix is an activation here.
std::optional<Layer> find_any_product(const LayerPattern& /*pattern*/, const Surroundings& around,
                                      const Node& node) {
  if (!node.is("MatMul")) return std::nullopt;
  const Constant* const right = around.editor.constant(node.inputs[1]);
  if (right != nullptr && right->shape().size() == 2) return std::nullopt;
  std::optional<Layer> layer = layer_on_activations(around, node, 2);
  const KnownType* const left = known_type(around, node.inputs[0]);
  if (layer && left != nullptr && left->rank() > 0) layer->sum_length = left->shape.back();
  return layer;
}

std::optional<Layer> find_any_sum(const LayerPattern& /*pattern*/, const Surroundings& around,
                                  const Node& node) {
  return node.is("Add") && !is_bias_add(around, node) ? layer_on_activations(around, node, 2) : std::nullopt;
}

std::optional<Layer> find_any_concat(const LayerPattern& /*pattern*/, const Surroundings& around,
                                     const Node& node) {
  std::optional<Layer> layer =
      node.is("Concat") ? layer_on_activations(around, node, node.inputs.size()) : std::nullopt;
  if (layer) layer->shares_scaling = true;
  return layer;
}

std::string no_condition(const Surroundings& /*around*/, const Node& /*node*/, const Layer& /*layer*/) {
  return {};
}

std::string linear_condition(const Surroundings& /*around*/, const Node& node, const Layer& layer) {
  if (node.is("Einsum")) return "Cadence has no operator for Einsum";
  if (layer.kernel == Layer::Kernel::linear) return {};
  return "it needs a constant matrix on the right, and no bias but a constant vector";
}

std::string conv_condition(const Surroundings& /*around*/, const Node& /*node*/, const Layer& layer) {
  if (layer.weights[0].constant.shape().size() > 4)
    return "Cadence's convolutions have one or two spatial axes";
  return layer.kernel == Layer::Kernel::conv ? "" : "its bias is not a constant vector";
}

// A number in PyTorch's source becomes a constant with no axes.
std::string sum_condition(const Surroundings& around, const Node& node, const Layer& /*layer*/) {
  const bool adds_number = std::ranges::any_of(node.inputs, [&](const std::string& input) {
    const Constant* const constant = around.editor.constant(input);
    return constant != nullptr && constant->shape().empty();
  });
  return adds_number ? "it adds a number, and both operands must be tensors" : "";
}

std::string layer_norm_condition(const Surroundings& around, const Node& node, const Layer& /*layer*/) {
  if (node.has_output(1) || node.has_output(2)) return "it also gives out its mean or its deviation";
  const auto axis = node.get<Index>("axis", -1);
  const KnownType* const input = known_type(around, node.inputs[0]);
  const bool is_last = axis == -1 || (input != nullptr && axis == input->rank() - 1);
  return is_last ? "" : "Cadence's kernel normalizes the last axis alone";
}

std::string fills_lanes(std::string_view what, Index count) {
  return count % kW8A32Lanes == 0
             ? ""
             : text("W8A32 needs a multiple of {} {}, found {}", kW8A32Lanes, what, count);
}

std::string first_failure(std::initializer_list<std::string> failures) {
  const auto* const found = std::ranges::find_if_not(failures, &std::string::empty);
  return found != failures.end() ? *found : "";
}

std::string needs_bias(const Layer& layer) { return layer.bias ? "" : "W8A32 needs a constant bias"; }

// A free first axis is the batch, which is 1 on the device.
std::string has_one_row(const KnownType* input) {
  if (input == nullptr) return "W8A32 needs an input of one row, and this one's shape is not known";
  if (input->rank() < 2) return "W8A32 needs an input of one row, found a vector";
  const std::optional<Index> rows = input->shape[input->rank() - 2];
  if (rows ? *rows == 1 : input->rank() == 2) return {};
  return text("W8A32 needs an input of one row, found {}", rows ? std::to_string(*rows) : "a free number");
}

std::string w8a32_linear_condition(const Surroundings& around, const Node& node, const Layer& layer) {
  return first_failure({linear_condition(around, node, layer), needs_bias(layer),
                        fills_lanes("inputs", layer.weights[0].layout.row_length()),
                        has_one_row(known_type(around, node.inputs[0]))});
}

std::string w8a32_conv_condition(const Surroundings& /*around*/, const Node& node, const Layer& layer) {
  const Shape& shape = layer.weights[0].constant.shape();
  const auto needs_default = [&](const std::string& key, Index usual) {
    const auto values = node.get<Shape>(key, {});
    const bool is_usual = std::ranges::count(values, usual) == rank_of(values);
    return is_usual ? "" : text("W8A32 needs {} of {}, found {}", key, usual, to_string(values));
  };
  if (shape.size() != 3) return "W8A32 needs a convolution with one spatial axis";
  const auto groups = node.get<Index>("group", 1);
  const bool pads = node.get<std::string>("auto_pad", "").starts_with("SAME");
  return first_failure(
      {needs_bias(layer), needs_default("strides", 1), needs_default("pads", 0),
       pads ? "W8A32 needs no padding" : "", needs_default("dilations", 1),
       groups == 1 ? "" : text("W8A32 needs one group, found {}", groups),
       shape[2] == kW8A32Kernel ? "" : text("W8A32 needs a kernel of {}, found {}", kW8A32Kernel, shape[2]),
       fills_lanes("input channels", shape[1]), fills_lanes("output channels", shape[0])});
}

std::string w8a32_gru_condition(const Surroundings& /*around*/, const Node& node, const Layer& layer) {
  if (layer.weights.size() != 2) return "W8A32 needs constant weights";
  if (node.get<std::string>("direction", "forward") != "forward") return "W8A32 runs forward only";
  const std::vector<std::string> usual = {"Sigmoid", "Tanh"};
  if (node.get<Index>("linear_before_reset", 0) == 0 || node.attributes.contains("clip") ||
      node.get<std::vector<std::string>>("activations", usual) != usual || node.has_input(4)) {
    return "W8A32 needs PyTorch's GRU: linear_before_reset = 1, the usual activations, no clip and no "
           "lengths";
  }
  return first_failure({needs_bias(layer), fills_lanes("inputs", layer.weights[0].layout.row_length()),
                        fills_lanes("state values", layer.weights[1].layout.row_length())});
}

struct CadencePattern {
  std::string_view name;
  std::vector<std::string_view> ops;
  CadenceCondition integer_condition;  // null where Cadence has no such operator
  CadenceCondition w8a32_condition = nullptr;
  CadenceFinder find = find_as_usual;
};

const std::vector<CadencePattern>& cadence_patterns() {
  static const std::vector<CadencePattern> patterns = {
      {"linear", {"Gemm", "MatMul"}, linear_condition, w8a32_linear_condition},
      {"conv", {"Conv"}, conv_condition, w8a32_conv_condition},
      {"conv1d", {"Conv"}, conv_condition, w8a32_conv_condition},
      {"conv2d", {"Conv"}, conv_condition},
      {"conv_relu", {"Conv", "Relu"}, conv_condition},
      {"conv1d_relu", {"Conv", "Relu"}, conv_condition},
      {"conv2d_relu", {"Conv", "Relu"}, conv_condition},
      {"gru", {"GRU"}, nullptr, w8a32_gru_condition},
      {"matmul", {"MatMul"}, no_condition, nullptr, find_any_product},
      {"add", {"Add"}, sum_condition, nullptr, find_any_sum},
      {"concat", {"Concat"}, no_condition, nullptr, find_any_concat},
      {"relu", {"Relu"}, no_condition},
      {"layer_norm", {"LayerNormalization"}, layer_norm_condition},
      {"softmax", {"Softmax"}, no_condition},
      {"rms_norm", {"RMSNormalization"}, nullptr},
  };
  return patterns;
}

const CadencePattern* cadence_version(const LayerPattern& pattern) {
  const auto found = std::ranges::find(cadence_patterns(), pattern.name, &CadencePattern::name);
  return found != cadence_patterns().end() ? &*found : nullptr;
}

bool is_signed_per_tensor(const Format& format, int most_bits) {
  const bool is_signed = format.element == DType::i8 || (format.element == DType::i16 && most_bits == 16);
  return is_signed && format.is_scaled() && format.per == Grouping::tensor && !format.has_blocks() &&
         format.scale_type == ScaleType::f32 && format.rounding == CodeRounding::nearest && !format.hadamard;
}

bool is_w8a32_format(const Format& format) {
  return is_signed_per_tensor(format, 8) && format.scale_rule == ScaleRule::symmetric;
}

std::string cadence_format_fault(const Rule& rule) {
  if (rule.activations.is_f32() && rule.outputs.is_f32()) {
    const bool fits =
        rule.weights.is_f32() || (is_w8a32_format(rule.weights) && rule.bias && is_w8a32_format(*rule.bias));
    return fits
               ? ""
               : R"(beside float activations, Cadence's weights and bias are symmetric int8 with per = "tensor")";
  }
  if (!is_signed_per_tensor(rule.activations, 16) || !is_signed_per_tensor(rule.outputs, 16) ||
      rule.activations.element != rule.outputs.element) {
    return R"(Cadence's activations and outputs are both int8 or both int16, with per = "tensor")";
  }
  if (!std::ranges::any_of(rule.patterns, &LayerPattern::has_weights)) return {};
  if (!is_signed_per_tensor(rule.weights, 8)) return R"(Cadence's weights are int8 with per = "tensor")";
  return rule.bias ? "beside integer activations, Cadence's bias is int32" : "";
}

}  // namespace

std::optional<Layer> find_for_cadence(const LayerPattern& pattern, bool is_w8a32, const Surroundings& around,
                                      const Node& node) {
  const CadencePattern* const version = cadence_version(pattern);
  std::optional<Layer> layer = version != nullptr ? version->find(pattern, around, node) : std::nullopt;
  if (!layer || !layer->obstacle.empty()) return layer;
  const CadenceCondition condition = is_w8a32 ? version->w8a32_condition : version->integer_condition;
  if (condition != nullptr) layer->obstacle = condition(around, node, *layer);
  return layer;
}

bool suits_cadence(const LayerPattern& pattern, const Rule& rule) {
  const CadencePattern* const version = cadence_version(pattern);
  if (version == nullptr) return false;
  if (!rule.activations.is_f32()) return version->integer_condition != nullptr;
  return rule.weights.is_f32() || version->w8a32_condition != nullptr;
}

std::string cadence_rule_fault(const Rule& rule) {
  for (const LayerPattern* pattern : rule.patterns) {
    if (!suits_cadence(*pattern, rule))
      return text("Cadence has no operator for the pattern \"{}\" in these formats", pattern->name);
  }
  return cadence_format_fault(rule);
}

std::vector<std::string> operators_kept_whole(const Plan& plan) {
  std::set<std::string_view> ops;
  for (const Rule& rule : plan.rules) {
    if (!is_cadence(rule.arithmetic)) continue;
    for (const LayerPattern* pattern : rule.patterns) {
      if (const CadencePattern* const version = cadence_version(*pattern))
        ops.insert(version->ops.begin(), version->ops.end());
    }
  }
  return {ops.begin(), ops.end()};
}

}  // namespace bitwright
