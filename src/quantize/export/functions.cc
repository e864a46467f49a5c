#include "quantize/export/functions.h"

#include <limits>
#include <numeric>

#include "ops/packed_matrix.h"
#include "quantize/export/functions_formats.h"
#include "rewrite/import/import.h"
#include "runtime/lower/calls.h"

namespace bitwright {
namespace {

TermAttributes forwarded_conv_attributes() {
  TermAttributes attributes = {{"auto_pad", AttributeReference{"auto_pad", kStringAttribute}},
                               {"group", AttributeReference{"group", kIntAttribute}}};
  for (const char* name : {"dilations", "kernel_shape", "pads", "strides"})
    attributes[name] = AttributeReference{name, kIntsAttribute};
  return attributes;
}

// `x` with `count` more axes of size 1 at its end.
Term widened(const Term& x, Index count) {
  Shape axes(count);
  std::iota(axes.begin(), axes.end(), -count);
  return formula("Unsqueeze", {x, x.body->ints(axes)});
}

// The body of Linear or Conv.
class LayerBody {
 public:
  /// `weight_rank` is that of the byte form's codes.
  LayerBody(const Node& call, Index weight_rank)
      : call_(call), attributes_(call), settings_(attributes_), weight_rank_(weight_rank) {
    x_ = body_.input("X");
    codes_ = body_.input("W");
    scales_ = body_.input("W_scale");
    zero_points_ = body_.input("W_zero_point");
    bias_ = body_.input("B");
    if (!call.has_input(kCallBias)) bias_ = {};
    if (!is_byte_form()) outer_scales_ = body_.input("W_outer_scale");
  }

  Graph build() && {
    const bool is_linear = call_.op == "Linear";
    const bool is_integer = is_byte_form() && settings_.has_byte_activations();
    const Term result = is_linear ? (is_integer ? integer_linear() : float_linear())
                                  : (is_integer ? integer_conv() : float_conv());
    return std::move(body_).finish(spell_rounding(settings_.outputs, result, is_linear ? -1 : 1));
  }

 private:
  // The input's rows as uint8 codes, with their parameters in columns of shape [rows, 1].
  struct QuantizedRows {
    Term codes;
    Term scale;
    Term zero_point;  // float
  };

  bool is_byte_form() const { return !call_.attributes.contains("weight_shape"); }
  Term plus_bias(const Term& product) const { return bias_ ? product + bias_ : product; }

  Term centred_weights(DType type) const {
    const Term zero_points = widened(cast_term(zero_points_, type), weight_rank_ - 1);
    return cast_term(codes_, type) - zero_points;
  }

  // `matrix_to_weights` of the decoded matrix, or with `as_columns` a linear layer's [K, N].
  Term float_weights(bool as_columns) {
    if (is_byte_form()) {
      const Term centred = centred_weights(DType::f32);
      const Term weights = centred * widened(scales_, weight_rank_ - 1);
      return as_columns ? transpose_term(weights, {1, 0}) : weights;
    }
    const Format format = parse_format(call_.get<std::string>("weights", "f32"));
    const bool has_columns = has_blocks_along_outputs(format);
    const Term shape = body_.ints_attribute("weight_shape");
    const Term outputs = slice_term(shape, 0, 1);
    const Term depth = product_of(shape) / outputs;
    Term matrix = spell_decoding(format, {codes_, scales_, zero_points_, outer_scales_},
                                 has_columns ? depth : outputs, has_columns ? outputs : depth);
    if (has_columns != as_columns) matrix = transpose_term(matrix, {1, 0});
    if (as_columns) return matrix;
    const Term channels = slice_term(shape, 1, 2);
    return reshape_term(
        transpose_term(reshape_term(matrix, {outputs, depth / channels, channels}), {0, 2, 1}), {shape});
  }

  Term float_linear() {
    const Term weights = float_weights(true);
    if (settings_.arithmetic.split) return plus_bias(split_product(weights));
    return plus_bias(formula("MatMul", {spell_rounding(settings_.activations, x_, -1), weights}));
  }

  Term split_product(const Term& weights) const {
    const auto rounded = [](const Term& x) { return spell_rounding(find_format("bf16"), x, -1); };
    const Term x_high = rounded(x_);
    const Term w_high = rounded(weights);
    return formula("MatMul",
                   {formula("Concat", {x_high, x_high, rounded(x_ - x_high)}, {{"axis", Index{-1}}}),
                    formula("Concat", {w_high, rounded(weights - w_high), w_high}, {{"axis", Index{0}}})});
  }

  Term float_conv() {
    std::vector<Term> inputs = {spell_rounding(settings_.activations, x_, 1), float_weights(false)};
    if (bias_) inputs.push_back(bias_);
    return formula("Conv", inputs, forwarded_conv_attributes());
  }

  // A row is X from `axis` on.
  QuantizedRows quantize_rows(Index axis) {
    Format format = settings_.activations;
    format.element = DType::u8;
    const Term rows = formula("Flatten", {x_}, {{"axis", axis}});
    auto [scale, zero_point] = spell_integer_scale(format, rows, {-1});
    zero_point = formula("Expand", {zero_point, formula("Shape", {scale})});
    // QuantizeLinear rounds, offsets and clamps in one pass. It would divide, so it gets scales of 1.
    const Term zero_points = formula("Squeeze", {cast_term(zero_point, DType::u8), body_.ints({-1})});
    const Term ones = formula("Expand", {body_.number(1), formula("Shape", {zero_points})});
    const Term scaled = rows * formula("Reciprocal", {scale});
    return {formula("QuantizeLinear", {scaled, ones, zero_points}, {{"axis", Index{0}}}), scale, zero_point};
  }

  // MatMulInteger takes one zero point for all of X, so each row's is taken off through the weights' sums.
  Term integer_linear() {
    const QuantizedRows x = quantize_rows(-1);
    const Term sums = formula("MatMulInteger", {x.codes, transpose_term(codes_, {1, 0}), {}, zero_points_});
    const Term weight_sums =
        formula("ReduceSum", {centred_weights(DType::i32), body_.ints({-1})}, {{"keepdims", Index{0}}});
    const Term centred_sums = sums - cast_term(x.zero_point, DType::i32) * weight_sums;
    const Term result = plus_bias(cast_term(centred_sums, DType::f32) * x.scale * scales_);
    return reshape_term(result, {formula("Shape", {x_}, {{"end", Index{-1}}}), formula("Shape", {scales_})});
  }

  // ConvInteger takes one zero point for the whole batch, and is slow. Float holds these integers as well.
  Term integer_conv() {
    const QuantizedRows x = quantize_rows(1);
    const Term centred_rows = cast_term(x.codes, DType::f32) - x.zero_point;
    const Term sums =
        formula("Conv", {reshape_term(centred_rows, {formula("Shape", {x_})}), centred_weights(DType::f32)},
                forwarded_conv_attributes());
    const Term product = sums * widened(x.scale * scales_, weight_rank_ - 2);
    return bias_ ? product + widened(bias_, weight_rank_ - 2) : product;
  }

  const Node& call_;
  Attributes attributes_;
  CallSettings settings_;
  Index weight_rank_;
  FunctionBody body_;
  Term x_;
  Term codes_;
  Term scales_;
  Term zero_points_;
  Term bias_;
  Term outer_scales_;
};

Graph attention_body(const Node& call) {
  Attributes attributes(call);
  const CallSettings settings(attributes);
  FunctionBody body;
  std::vector<std::string> inputs;
  for (const char* name : {"Q", "K", "V", "Scale", "Condition", "Fill"})
    inputs.push_back(body.input(name).name);
  while (inputs.size() < call.inputs.size())
    inputs.push_back(body.input(text("Mask_{}", inputs.size() - kCallMasks)).name);
  for (const AttentionCallInput i : {kCallQueries, kCallKeys, kCallAttended})
    inputs[i] = spell_rounding(settings.activations, {&body, inputs[i]}, i == kCallKeys ? -2 : -1).name;
  for (const AttentionCallInput i : {kCallCondition, kCallFill}) {
    if (!call.has_input(i)) inputs[i].clear();
  }
  const auto add = [&](const std::string& op, const std::vector<std::string>& names) {
    std::vector<Term> operands;
    operands.reserve(names.size());
    for (const std::string& name : names) operands.push_back({&body, name});
    return body.add(op, operands).name;
  };
  const std::string weights = spell_attention_weights(attributes, inputs, body.number(0).name, add);
  const Term result = {&body, add("MatMul", {weights, inputs[kCallAttended]})};
  return std::move(body).finish(spell_rounding(settings.outputs, result, -1));
}

Graph round_body(const Node& call) {
  FunctionBody body;
  const Format format = parse_format(call.get<std::string>("format", ""));
  const Term rounded = spell_rounding(format, body.input("X"), call.get<Index>("axis", -1));
  return std::move(body).finish(rounded);
}

Graph decode_body(const Node& call) {
  FunctionBody body;
  const std::array parts = {body.input("W"), body.input("W_scale"), body.input("W_zero_point"),
                            body.input("W_outer_scale")};
  const Term shape = body.ints_attribute("shape");
  const Term rows = product_of(slice_term(shape, 0, -1));
  const Term columns = slice_term(shape, -1, std::numeric_limits<Index>::max());
  const Term matrix = spell_decoding(parse_format(call.get<std::string>("format", "")), parts, rows, columns);
  return std::move(body).finish(reshape_term(matrix, {shape}));
}

// Spells all that decides a call's body. Shapes and a device's summation do not.
std::string overload_of(const Node& call, Index weight_rank) {
  const auto setting = [&](const std::string& key) { return call.get<std::string>(key, "f32"); };
  if (call.op == "Decode") return setting("format");
  if (call.op == "Round") return text("{},axis={}", setting("format"), call.get<Index>("axis", -1));
  std::string overload = setting("activations");
  const bool is_byte_form = call.op != "Attention" && !call.attributes.contains("weight_shape");
  if (is_byte_form && call.op == "Conv") overload += text("_{}d", weight_rank - 2);
  if (call.attributes.contains("weight_shape")) overload += ",weights=" + setting("weights");
  if (setting("outputs") != "f32") overload += ",outputs=" + setting("outputs");
  if (call.op != "Attention") {
    Attributes attributes(call);
    if (CallSettings(attributes).arithmetic.split) overload += ",split";
    return call.has_input(kCallBias) ? overload : overload + ",no_bias";
  }
  if (call.inputs.size() > kCallMasks) overload += text(",masks={}", call.inputs.size() - kCallMasks);
  if (call.has_input(kCallCondition)) overload += ",selects";
  for (const std::string flag : {"keeps_where_true", "selects_first", "zero_nan_rows"}) {
    if (call.get<Index>(flag, 0) != 0) overload += "," + flag;
  }
  return overload;
}

Graph body_of(const Node& call, Index weight_rank) {
  if (call.op == "Decode") return decode_body(call);
  if (call.op == "Round") return round_body(call);
  if (call.op == "Attention") return attention_body(call);
  return LayerBody(call, weight_rank).build();
}

Index stored_weight_rank(const Graph& graph, const Node& call) {
  if ((call.op != "Linear" && call.op != "Conv") || call.attributes.contains("weight_shape")) return 0;
  const auto weight = graph.constants.find(call.has_input(kCallCodes) ? call.inputs[kCallCodes] : "");
  if (weight == graph.constants.end() || weight->second.shape().size() < 2)
    fail("its weights must be a constant of rank 2 or more");
  return rank_of(weight->second.shape());
}

void name_overloads(Graph& graph, std::map<std::string, Function>& functions) {
  for (Node& node : graph.nodes) {
    edit_subgraphs(node, [&](Graph& subgraph) { name_overloads(subgraph, functions); });
    if (node.domain != kFileDomain) continue;
    with_context(describe(node), [&] {
      const Index weight_rank = stored_weight_rank(graph, node);
      node.overload = overload_of(node, weight_rank);
      Function& function = functions[node.op + node.overload];
      if (function.name.empty())
        function = {node.domain, node.op, node.overload, {}, {}, body_of(node, weight_rank)};
      for (const auto& [key, value] : node.attributes) function.attributes[key] = std::nullopt;
      if (node.op != "Conv") return;
      for (const auto& [key, value] : forwarded_conv_attributes()) function.attributes[key] = std::nullopt;
    });
  }
}

}  // namespace

void define_layer_functions(Model& model) {
  std::map<std::string, Function> functions;
  name_overloads(model.graph, functions);
  model.opsets = {{"", model.opsets.at("")}};
  model.functions.clear();
  for (auto& [name, function] : functions) {
    function.opsets = model.opsets;
    model.functions.push_back(std::move(function));
  }
  if (!functions.empty()) model.opsets[std::string(kFileDomain)] = kFormatVersion;
}

}  // namespace bitwright
