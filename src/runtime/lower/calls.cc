#include "runtime/lower/calls.h"

#include "ops/convolution.h"
#include "ops/packed_matrix.h"
#include "ops/registry.h"
#include "ops/rounding.h"
#include "runtime/execute/program.h"

namespace bitwright {
namespace {

Format run_time_format(Attributes& attributes, const std::string& key) {
  return with_context(text("attribute \"{}\"", key), [&] {
    Format format = parse_format(attributes.get<std::string>(key, "f32"));
    if (const std::string refusal = run_time_refusal(format); !refusal.empty()) fail("{}", refusal);
    return format;
  });
}

void require_operands(const Node& call, std::size_t most_inputs) {
  if (call.inputs.size() > most_inputs || call.outputs.size() != 1) {
    fail("it must have at most {} inputs and one output, found {} and {}", most_inputs, call.inputs.size(),
         call.outputs.size());
  }
}

std::optional<Constant> stored_input(const Editor& editor, const Node& call, std::size_t i) {
  std::optional<Constant> constant = constant_input(editor, call, i);
  if (call.has_input(i) && !constant) fail("its input \"{}\" must be a constant", call.inputs[i]);
  return constant;
}

Node rounding_step(const Format& format, std::string input, std::string output) {
  return {.op = "Round",
          .inputs = {std::move(input)},
          .outputs = {std::move(output)},
          .attributes = {{"format", to_string(format)}},
          .domain = std::string(kRuntimeDomain)};
}

// Axis 1 stands for the channels of images. `rank` is 0 if it is not known.
void place_rounding(Editor& editor, const Node& old, const Format& format, Index axis, Index rank) {
  Node step = rounding_step(format, old.inputs[0], old.outputs[0]);
  step.name = old.name;
  const bool moves_channels = axis == 1 && rank > 2 && !rounds_each_alone(format);
  if (!rounds_each_alone(format)) {
    step.attributes["axis"] = moves_channels ? -1 : axis;
    step.attributes["per_image"] = Index{axis == 1 ? 1 : 0};
  }
  if (moves_channels) return replace_channels_last(editor, old, std::move(step), rank);
  editor.replace(old, std::move(step));
}

void lower_round_call(Editor& editor, const Node& call, const KnownTypes& types) {
  require_operands(call, 1);
  Attributes attributes(call);
  const Format format = run_time_format(attributes, "format");
  const auto axis = attributes.require<Index>("axis");
  attributes.require_all_read();
  if (axis != -1 && axis != -2 && axis != 1) fail("its axis must be -1, -2 or 1, found {}", axis);
  const auto type = types.find(call.inputs[0]);
  place_rounding(editor, call, format, axis, type != types.end() ? type->second.rank() : 0);
}

// A table stays in its codes for the readers that only look up rows.
void lower_decode_call(Editor& editor, const Node& call) {
  require_operands(call, 4);
  Attributes attributes(call);
  const auto shape = attributes.require<Shape>("shape");
  if (shape.empty() || shape.size() > 2) fail("its shape must have rank 1 or 2, found {}", to_string(shape));
  PackedMatrix matrix{parse_format(attributes.require<std::string>("format")),
                      shape.size() == 2 ? shape[0] : 1, shape.back()};
  attributes.require_all_read();
  for (std::size_t i = 0; i < matrix.parts.size(); ++i) matrix.parts[i] = stored_input(editor, call, i);
  matrix.check();
  editor.replace_with_constants(call, {matrix.decoded().reshaped(shape)});
  if (shape.size() == 1) return;
  for (const Node* reader : std::vector(editor.readers(call.outputs[0]))) {
    const auto axis = reader->is("Gather") ? reader->get<Index>("axis", 0) : 1;
    if ((axis != 0 && axis != -2) || reader->inputs[1] == call.outputs[0]) continue;
    editor.replace(*reader, {.op = "Lookup",
                             .inputs = {reader->inputs[1]},
                             .outputs = reader->outputs,
                             .attributes = {{"table", Payload{matrix}}},
                             .domain = std::string(kRuntimeDomain)});
  }
}

// The weights of Linear or Conv, in either of a file's two forms.
class CallWeights {
 public:
  CallWeights(const Editor& editor, const Node& call, Attributes& attributes) {
    const std::optional<Shape> shape = attributes.find<Shape>("weight_shape");
    is_byte_form_ = !shape;
    matrix_.parts = {stored_input(editor, call, kCallCodes), stored_input(editor, call, kCallScales),
                     stored_input(editor, call, kCallZeroPoints),
                     stored_input(editor, call, kCallOuterScales)};
    const std::optional<Constant>& codes = matrix_.parts[kPackedCodes];
    if (!codes) fail("it has no weights");
    shape_ = shape.value_or(codes->shape());
    if ((call.op == "Linear" ? shape_.size() != 2 : shape_.size() < 3) || element_count(shape_) == 0)
      fail("it cannot have weights of shape {}", to_string(shape_));
    matrix_.rows = shape_[0];
    matrix_.columns = element_count(shape_) / shape_[0];
    const auto format = attributes.get<std::string>("weights", "f32");
    if (is_byte_form_) {
      take_byte_form(*codes);
    } else {
      matrix_.format = parse_format(format);
      if (has_blocks_along_outputs(matrix_.format)) std::swap(matrix_.rows, matrix_.columns);
    }
    matrix_.check();
  }

  const Format& format() const { return matrix_.format; }
  const Shape& shape() const { return shape_; }

  Constant decoded() const { return shaped(matrix_.decoded()); }

  LayerWeights as_floats() const {
    if (shape_.size() > 2) return {decoded()};
    LayerWeights weights = matrix_.as_floats();
    weights.output_axis = has_blocks_along_outputs(format()) ? 1 : 0;
    return weights;
  }

  std::optional<LayerWeights> as_codes() const {
    std::optional<LayerWeights> weights = matrix_.as_codes();
    const std::optional<Constant>& stored = matrix_.parts[kPackedCodes];
    if (weights) weights->values = shaped(is_byte_form_ && stored ? *stored : weights->values);
    return weights;
  }

 private:
  Constant shaped(const Constant& matrix) const {
    return is_byte_form_ ? matrix.reshaped(shape_) : matrix_to_weights(format(), matrix, shape_);
  }

  // It is a matrix in uint8, with the scales of its rows where those of blocks would be.
  void take_byte_form(const Constant& codes) {
    matrix_.format = find_format("uint8");
    std::swap(matrix_.parts[kPackedScales], matrix_.parts[kPackedOuterScales]);
    std::optional<Constant>& zero_points = matrix_.parts[kPackedZeroPoints];
    if (zero_points && zero_points->shape().empty())
      zero_points = compute("Expand", {zero_points->load(), Constant::ints({matrix_.rows}).load()});
    matrix_.parts[kPackedCodes] = codes.reshaped({matrix_.rows, matrix_.columns});
  }

  PackedMatrix matrix_;
  Shape shape_;
  bool is_byte_form_ = false;
};

// Has the layer multiply codes, if its formats allow.
bool use_integer_kernels(const CallWeights& weights, const CallSettings& settings, LayerSpec& spec) {
  const bool has_words = settings.activations == find_format("int16");
  if (!settings.has_byte_activations() && !has_words) return false;
  const std::optional<LayerWeights> codes = weights.as_codes();
  if (!codes || !suits_integer_kernels(spec.kind, *codes, spec.shape())) return false;
  spec.weights = *codes;
  spec.input_mode = LayerInputMode::measured;
  spec.input_format = settings.activations;
  if (!has_words) spec.input_format.element = DType::u8;
  return true;
}

// Returns the layer's input. A linear layer rounds its rows as it packs them.
std::string round_layer_input(Editor& editor, const Node& call, const Format& format, LayerSpec& spec) {
  const std::string& input = call.inputs[kCallValues];
  if (format.is_f32()) return input;
  const bool is_linear = spec.kind == LayerKind::linear;
  if (is_linear && !format.hadamard) {
    spec.input_mode = LayerInputMode::rounded;
    spec.input_format = format;
    return input;
  }
  const std::string rounded = editor.fresh_name(input + "_rounded");
  const Node& placeholder = editor.add({"Identity", {input}, {rounded}, {}, call.name});
  place_rounding(editor, placeholder, format, is_linear ? -1 : 1, rank_of(spec.weights.values.shape()));
  return rounded;
}

void lower_layer_call(Editor& editor, const Node& call) {
  require_operands(call, kCallOuterScales + 1);
  Attributes attributes(call);
  const CallSettings settings(attributes);
  const CallWeights weights(editor, call, attributes);
  const bool is_linear = call.op == "Linear";
  LayerSpec spec = is_linear ? LayerSpec{LayerKind::linear, weights.as_floats()}
                             : convolution_spec(attributes, LayerKind::conv, weights.as_floats());
  attributes.require_all_read();
  spec.bias = stored_input(editor, call, kCallBias);
  if (spec.bias && spec.bias->type() != TensorType{DType::f32, {weights.shape()[0]}})
    fail("its bias must be float32[{}], found {}", weights.shape()[0], to_string(spec.bias->type()));
  if (settings.arithmetic.narrow) fail("only attention can be narrow");
  if (settings.arithmetic.split &&
      !(is_linear && weights.format().is_f32() && settings.activations.is_f32())) {
    fail("only a linear layer with float32 weights and activations can be split");
  }
  if (settings.arithmetic.is_tenstorrent()) {
    const Format& f32 = find_format("f32");
    check_engine_formats(settings.arithmetic, weights.format(), settings.activations, f32, settings.outputs);
    spec.arithmetic = settings.arithmetic;
    spec.engine_output = settings.outputs;
  } else if (settings.arithmetic.split) {
    return lower_split_linear(editor, call, weights.decoded(), spec.bias);
  } else if (use_integer_kernels(weights, settings, spec)) {
    return place_layer(editor, call, call, spec, {call.inputs[kCallValues]});
  } else if (is_linear && settings.activations.is_f32()) {
    spec.weights = weights.as_codes().value_or(spec.weights);  // which stay small in memory
  }
  const std::string input = round_layer_input(editor, call, settings.activations, spec);
  place_layer(editor, call, call, spec, {input});
}

}  // namespace

CallSettings::CallSettings(Attributes& attributes)
    : activations(run_time_format(attributes, "activations")),
      outputs(run_time_format(attributes, "outputs")),
      arithmetic(make_arithmetic(parse_options(attributes.get<std::string>("arithmetic", "")))) {
  if (arithmetic.device == Arithmetic::Device::cadence) fail("Cadence's layers are not written as calls");
  if (!outputs.is_f32() && !arithmetic.is_tenstorrent())
    fail(R"(attribute "outputs" needs a Tenstorrent arithmetic)");
  check_narrow_format(arithmetic, activations);
}

bool CallSettings::has_byte_activations() const {
  return activations == find_format("int8") || activations == find_format("uint8");
}

void lower_call(Editor& editor, const Node& node, const KnownTypes& types) {
  if (node.op == "Round") return lower_round_call(editor, node, types);
  if (node.op == "Decode") return lower_decode_call(editor, node);
  lower_layer_call(editor, node);
}

bool is_elementwise_rounding(const Node& node) {
  return is_runtime_step(node, "Round") && !node.attributes.contains("axis");
}

}  // namespace bitwright
