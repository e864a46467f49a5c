#include "base/dtype.h"
#include "graph/pattern.h"
#include "ops/convolution.h"
#include "ops/registry.h"
#include "rewrite/import/import.h"
#include "runtime/lower/calls.h"
#include "runtime/lower/codes.h"

namespace bitwright {
namespace {

// A DequantizeLinear to float32 of nothing but constants.
struct Dequantized {
  Constant codes;
  Constant scales;
  std::optional<Constant> zero_points;
  const Node* node;
};

std::optional<Dequantized> find_dequantized(const Editor& editor, const std::string& value) {
  const Node* const node = editor.producer(value, "DequantizeLinear");
  if (node == nullptr) return std::nullopt;
  const std::optional<Constant> codes = constant_input(editor, *node, 0);
  const std::optional<Constant> scales = constant_input(editor, *node, 1);
  const std::optional<Constant> zero_points = constant_input(editor, *node, 2);
  const auto output = static_cast<DType>(node->get<Index>("output_dtype", 0));
  if (!codes || !scales || scales->dtype() != DType::f32 || (node->has_input(2) && !zero_points) ||
      (output != DType::undefined && output != DType::f32)) {
    return std::nullopt;
  }
  return Dequantized{*codes, *scales, zero_points, node};
}

std::optional<Constant> find_bias(const Editor& editor, const std::string& value) {
  if (const Constant* const constant = editor.constant(value)) return *constant;
  const std::optional<Dequantized> found = find_dequantized(editor, value);
  if (!found) return std::nullopt;
  std::vector<Tensor> inputs = {found->codes.load(), found->scales.load()};
  if (found->zero_points) inputs.push_back(found->zero_points->load());
  return compute("DequantizeLinear", inputs, found->node->attributes);
}

// Whether the scales run along the outputs, or in blocks along a matrix's depth.
bool scales_suit(const Dequantized& found, Index output_axis) {
  const Shape& shape = found.codes.shape();
  const Index block = found.node->get<Index>("block_size", 0);
  if (found.scales.size() == 1 && block == 0) return true;
  const Index axis = normalize_axis(found.node->get<Index>("axis", 1), rank_of(shape));
  if (block == 0) return axis == output_axis && found.scales.shape() == Shape{shape[axis]};
  Shape blocks = shape;
  blocks[axis] = ceil_div(shape[axis], std::max<Index>(block, 1));
  return shape.size() == 2 && axis != output_axis && found.scales.shape() == blocks;
}

std::optional<LayerWeights> find_weights(const Editor& editor, const std::string& value, LayerKind kind,
                                         Index output_axis) {
  const auto is_usable = [&](const Constant& weights) {
    return weights.size() > 0 &&
           (kind == LayerKind::linear ? weights.shape().size() == 2 : weights.shape().size() > 2);
  };
  if (const Constant* const constant = editor.constant(value)) {
    if (constant->dtype() != DType::f32 || !is_usable(*constant)) return std::nullopt;
    return LayerWeights{*constant, output_axis};
  }
  const Node* const transpose = editor.producer(value, "Transpose");
  if (kind == LayerKind::linear && transpose != nullptr &&
      transpose->get<Shape>("perm", {1, 0}) == Shape{1, 0}) {
    return find_weights(editor, transpose->inputs[0], kind, 1 - output_axis);
  }
  const std::optional<Dequantized> found = find_dequantized(editor, value);
  if (!found || kind == LayerKind::conv_transpose || !is_usable(found->codes) ||
      !is_integer(found->codes.dtype()) || dtype_bits(found->codes.dtype()) > 8 ||
      !scales_suit(*found, output_axis)) {
    return std::nullopt;
  }
  return LayerWeights{found->codes, output_axis, found->scales, found->zero_points,
                      found->node->get<Index>("block_size", 0)};
}

LayerKind kind_of(const Node& node) {
  if (node.op == "ConvTranspose") return LayerKind::conv_transpose;
  return node.op.starts_with("Conv") ? LayerKind::conv : LayerKind::linear;
}

// Reads the codes behind a dequantized input, if the weights are codes too.
void take_input_codes(const Editor& editor, const Node& node, LayerSpec& spec,
                      std::vector<std::string>& inputs) {
  if (!spec.weights.scales) return;
  const Node* const dequantize = editor.producer(inputs[0], "DequantizeLinear");
  const Node* const measure =
      dequantize != nullptr ? editor.producer(dequantize->inputs[0], "DynamicQuantizeLinear") : nullptr;
  const std::optional<Scaling> words =
      dequantize != nullptr && spec.weights.block == 0 ? word_scaling(editor, *dequantize) : std::nullopt;
  const std::optional<Scaling> scaling =
      dequantize != nullptr && !words ? unsigned_scaling(editor, *dequantize) : words;
  const bool is_given =
      measure != nullptr && measure->outputs.size() == 3 && measure->outputs == dequantize->inputs;
  const bool asks_for_codes = node.metadata.contains(kActivationsKey);
  if (!(scaling || is_given || asks_for_codes) ||
      !suits_integer_kernels(spec.kind, spec.weights, spec.shape()))
    return;
  if (scaling) {
    spec.input_mode = LayerInputMode::fixed;
    spec.input_scaling = *scaling;
    if (words) spec.input_format = find_format("int16");
    inputs = {dequantize->inputs[0]};
  } else if (is_given) {
    spec.input_mode = LayerInputMode::given;
    inputs = {measure->outputs[0], "", measure->outputs[2], measure->outputs[1]};
  } else {
    spec.input_mode = LayerInputMode::measured;
  }
}

bool is_plain_gemm(const Node& node) {
  return node.is("Gemm") && node.get<float>("alpha", 1) == 1 && node.get<Index>("transA", 0) == 0 &&
         (!node.has_input(2) || node.get<float>("beta", 1) == 1);
}

// MatMul, Gemm, Conv and ConvTranspose, whose operands may come from DequantizeLinear.
void lower_float_form(Editor& editor, const Node& node) {
  const bool outputs_first = kind_of(node) != LayerKind::linear || node.get<Index>("transB", 0) != 0;
  const std::optional<LayerWeights> weights =
      find_weights(editor, node.inputs[1], kind_of(node), outputs_first ? 0 : 1);
  if (!weights) return;
  LayerSpec spec = start_spec(node, *weights);
  std::vector<std::string> inputs = {node.inputs[0]};
  take_input_codes(editor, node, spec, inputs);
  // A convolution reuses each weight so often that decoding it once is better than keeping it small.
  if (spec.kind != LayerKind::linear && weights->scales && spec.input_mode == LayerInputMode::floats) return;
  if (node.has_input(2)) {
    spec.bias = integer_bias(editor, node.inputs[2], spec);
    if (!spec.bias) spec.bias = find_bias(editor, node.inputs[2]);
    if (!spec.bias || spec.bias->size() != spec.shape().outputs || spec.bias->shape().empty() ||
        spec.bias->shape().back() != spec.shape().outputs) {
      if (spec.kind != LayerKind::linear) return;
      spec.bias.reset();
      inputs.resize(std::max<std::size_t>(inputs.size(), kLayerResidual + 1));
      inputs[kLayerResidual] = node.inputs[2];
    }
  }
  // Only an integer bias must be taken now, while it is still codes.
  const Node* const add = node.is("MatMul") ? editor.sole_reader(node.outputs[0], "Add") : nullptr;
  if (add != nullptr)
    spec.bias = integer_bias(editor, add->inputs[add->inputs[0] == node.outputs[0] ? 1 : 0], spec);
  place_layer(editor, node, add != nullptr && spec.bias ? *add : node, spec, std::move(inputs));
}

// The Mul that ends Cast(sums) * (input scale * weight scales), as dynamic quantizers write it. It fills in
// the scales. Null if the sums are used in any other way.
const Node* take_scales(const Editor& editor, const Node& node, LayerSpec& spec,
                        std::vector<std::string>& inputs) {
  using namespace pattern;
  static const Pattern scaled =
      op("Mul", {op("Cast", {value()}).as("sums"), op("Mul", {value("input"), constant("weights")})});
  const Node* const cast = editor.sole_reader(node.outputs[0], "Cast");
  const Node* const last = cast != nullptr ? editor.sole_reader(cast->outputs[0]) : nullptr;
  const std::optional<Match> found = last != nullptr ? match(editor, *last, scaled) : std::nullopt;
  if (!found || (*found)["sums"] != cast->outputs[0]) return nullptr;
  const Constant& scales = *editor.constant((*found)["weights"]);
  const bool fits =
      scales.shape().size() <= 1 &&
      (scales.size() == 1 || (spec.kind == LayerKind::linear && scales.size() == spec.shape().outputs));
  if (!fits || editor.producer((*found)["input"], "DynamicQuantizeLinear") == nullptr ||
      editor.producer((*found)["input"])->outputs[0] == (*found)["input"]) {
    return nullptr;
  }
  spec.weights.scales = scales;
  spec.output_dtype = DType::f32;
  inputs.push_back((*found)["input"]);
  return last;
}

// MatMulInteger and ConvInteger.
void lower_integer_form(Editor& editor, const Node& node, const KnownTypes& types) {
  const auto one_byte = [](DType dtype) { return dtype == DType::u8 || dtype == DType::i8; };
  const auto known = [&](std::size_t i) {
    return node.has_input(i) ? types.find(node.inputs[i]) : types.end();
  };
  const bool is_measured = editor.producer(node.inputs[0], "DynamicQuantizeLinear") != nullptr;
  const bool one_zero_point = !node.has_input(2) ||
                              editor.producer(node.inputs[2], "DynamicQuantizeLinear") != nullptr ||
                              (known(2) != types.end() && known(2)->second.shape.empty());
  const DType codes = is_measured               ? DType::u8
                      : known(0) != types.end() ? known(0)->second.dtype
                                                : DType::undefined;
  const std::optional<Constant> weights = constant_input(editor, node, 1);
  const bool is_linear = kind_of(node) == LayerKind::linear;
  if (!one_byte(codes) || !one_zero_point || !weights || !one_byte(weights->dtype()) ||
      weights->size() == 0 || (is_linear && weights->shape().size() != 2) ||
      (node.has_input(3) && !constant_input(editor, node, 3))) {
    return;
  }
  LayerSpec spec = start_spec(node, {*weights, is_linear ? 1 : 0, {}, constant_input(editor, node, 3)});
  spec.input_mode = LayerInputMode::given;
  spec.output_dtype = DType::i32;
  std::vector<std::string> inputs = {node.inputs[0], "", node.has_input(2) ? node.inputs[2] : ""};
  const Node* const last = take_scales(editor, node, spec, inputs);
  // A layer gives sums that could overflow only as floats.
  if (spec.shape().depth() > kSafeDepth &&
      (last == nullptr || !suits_integer_kernels(spec.kind, spec.weights, spec.shape())))
    return;
  if (codes == DType::i8) {
    if (!node.has_input(2))
      inputs[kLayerZeroPoint] = editor.add_constant("zero_point", Constant::scalar<std::int8_t>(0));
    for (const LayerInput i : {kLayerValues, kLayerZeroPoint})
      inputs[i] = shift_to_unsigned(editor, inputs[i]);
  }
  place_layer(editor, node, last != nullptr ? *last : node, spec, std::move(inputs));
}

}  // namespace

std::optional<Constant> constant_input(const Editor& editor, const Node& node, std::size_t i) {
  const Constant* const constant = node.has_input(i) ? editor.constant(node.inputs[i]) : nullptr;
  return constant != nullptr ? std::optional(*constant) : std::nullopt;
}

LayerSpec start_spec(const Node& node, LayerWeights weights) {
  if (kind_of(node) == LayerKind::linear) {
    return {.kind = LayerKind::linear, .weights = std::move(weights), .needs_matrix = node.is("Gemm")};
  }
  Attributes attributes(node);
  return convolution_spec(attributes, kind_of(node), std::move(weights));
}

void place_layer(Editor& editor, const Node& named, const Node& last, const LayerSpec& spec,
                 std::vector<std::string> inputs) {
  Node layer = layer_node(spec, std::move(inputs), last.outputs[0]);
  layer.name = named.name.empty() ? named.outputs[0] : named.name;
  if (spec.kind == LayerKind::linear) {
    editor.replace(last, std::move(layer));
  } else {
    replace_channels_last(editor, last, std::move(layer), rank_of(spec.weights.values.shape()));
  }
}

void make_layers(Editor& editor, const KnownTypes& types) {
  editor.for_each_node([&](const Node& node) {
    if (!node.has_input(0) || !node.has_output(0)) return;
    with_context(describe(node), [&] {
      if (is_layer_call(node)) {
        lower_call(editor, node, types);
      } else if (node.is("MatMulInteger") || node.is("ConvInteger")) {
        lower_integer_form(editor, node, types);
      } else if (node.is("MatMul") || is_plain_gemm(node) || node.is("Conv") || node.is("ConvTranspose")) {
        lower_float_form(editor, node);
      }
    });
  });
}

}  // namespace bitwright
