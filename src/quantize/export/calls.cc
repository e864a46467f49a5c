#include "quantize/export/calls.h"

#include <algorithm>

#include "ops/constant_parts.h"
#include "quantize/export/attention_call.h"
#include "quantize/export/layer_edits.h"
#include "quantize/plan/setting_checks.h"
#include "quantize/plan/stored_matrix.h"
#include "runtime/lower/calls.h"

namespace bitwright {
namespace {

bool is_written_as_call(const Annotation& annotation) {
  const bool needs_kernel =
      needs_call(annotation.arithmetic) || is_rounded_at_run_time(annotation.activations);
  if (annotation.layer.attention) return needs_kernel;
  if (!has_product(annotation.layer)) return false;
  const bool is_standard =
      annotation.weights.is_f32() || (annotation.is_portable && is_plain_integer(annotation.weights));
  return needs_kernel || !is_standard;
}

// Signed and unsigned bytes hold the same values, so a call knows only two such formats.
std::string spell_activations(const Format& format) {
  if (!is_rounded_at_run_time(format)) return "f32";
  const Format& usual = find_format(format.scale_rule == ScaleRule::affine ? "uint8" : "int8");
  Format renamed = format;
  renamed.name = usual.name;
  if (format.element.is_integer() && format.element.bits == 8) renamed.element = usual.element;
  return to_string(renamed == usual ? usual : format);
}

std::string add_reshape(Editor& editor, const std::string& value, const Shape& shape) {
  return editor.add(value, "Reshape", {value, editor.add_constant("sizes", Constant::ints(shape))});
}

// From a matrix with the weight's rows first, to the weight's own layout, if that is another.
std::string restore_layout(Editor& editor, const std::string& rows, const Weight& weight) {
  const auto [groups, outer, channels, inner] = weight.layout;
  if (outer == 1) return rows;
  const std::string split = add_reshape(editor, rows, {groups, channels, outer, inner});
  return add_reshape(editor, editor.add(rows, "Transpose", {split}, {{"perm", Shape{0, 2, 1, 3}}}),
                     weight.constant.shape());
}

// Plain integer codes, and the standard operators that decode them.
class PlainCodes {
 public:
  PlainCodes(Editor& editor, const std::string& name, const QuantizedWeight& weight)
      : editor_(editor), has_one_zero_point_(weight.common_zero_point.has_value()) {
    const Shape column = column_shape(weight);
    codes_ = editor.add_constant(name + "_codes", weight.codes);
    scales_ = editor.add_constant(name + "_scale", weight.scales.reshaped(column));
    zero_points_ = editor.add_constant(
        name + "_zero_point", weight.common_zero_point.value_or(weight.zero_points.reshaped(column)));
  }

  void keep_only_rows(const std::string& indices) {
    const auto look_up = [&](std::string& part) {
      part = editor_.add(part + "_found", "Gather", {part, indices});
    };
    look_up(codes_);
    look_up(scales_);
    if (!has_one_zero_point_) look_up(zero_points_);
  }

  // The last node, which is yet to be added.
  Node decoding(const std::string& result) {
    const std::string centred = editor_.add(codes_ + "_centred", "Sub", {cast(codes_), cast(zero_points_)});
    return {"Mul", {centred, scales_}, {result}};
  }

 private:
  // The shape in which a vector with one entry for each row broadcasts against the codes.
  static Shape column_shape(const QuantizedWeight& weight) {
    Shape shape = weight.codes.shape();
    Index rows = weight.scales.size();
    for (Index& size : shape) {
      if (rows == 1) size = 1;
      rows /= size;
    }
    return shape;
  }

  std::string cast(const std::string& value) {
    return editor_.add(value + "_float", "Cast", {value}, {{"to", static_cast<Index>(DType::f32)}});
  }

  Editor& editor_;
  bool has_one_zero_point_;
  std::string codes_;
  std::string scales_;
  std::string zero_points_;
};

// Rewrites one layer.
class CallWriter {
 public:
  CallWriter(Editor& editor, const Annotation& annotation, const Calls::Operands& operands)
      : editor_(editor), annotation_(annotation), layer_(annotation.layer), operands_(operands) {}

  void write() {
    if (!is_written_as_call(annotation_)) {
      round_inputs();
      decode_weights();
    } else if (layer_.attention) {
      place_call(*editor_.producer(layer_.output), attention_call(editor_, layer_));
    } else {
      call_layer();
    }
    if (is_rounded_at_run_time(annotation_.outputs) && !packs_outputs_) round_output();
  }

 private:
  static Node file_call(std::string op, std::vector<std::string> inputs, std::string output,
                        std::map<std::string, Attribute> attributes) {
    while (inputs.back().empty()) inputs.pop_back();
    return {std::move(op),           std::move(inputs), {std::move(output)}, std::move(attributes), {},
            std::string(kFileDomain)};
  }

  Index channel_axis() const { return annotation_.pattern.starts_with("conv") ? 1 : -1; }

  void round_inputs() {
    if (!is_rounded_at_run_time(annotation_.activations)) return;
    for (const Edge& input : layer_.inputs) {
      const Index axis = annotation_.pattern == "matmul" && input.input == 1 ? -2 : channel_axis();
      const Node& round =
          editor_.add(file_call("Round", {input.value}, editor_.fresh_name(input.value + "_rounded"),
                                {{"format", to_string(annotation_.activations)}, {"axis", axis}}));
      connect_edge(editor_, input, round.outputs[0]);
    }
  }

  void round_output() {
    editor_.add(file_call("Round", {rename_exact_result(editor_, layer_.output)}, layer_.output,
                          {{"format", to_string(annotation_.outputs)}, {"axis", channel_axis()}}));
  }

  // By `PackedPart`, with "" for those that are absent.
  std::vector<std::string> add_parts(const std::string& name, const PackedMatrix& matrix) {
    constexpr std::array kSuffixes = {"_codes", "_scale", "_zero_point", "_outer_scale"};
    std::vector<std::string> names;
    for (std::size_t i = 0; i < kSuffixes.size(); ++i) {
      const std::optional<Constant>& part = matrix.parts[i];
      names.push_back(part ? editor_.add_constant(name + kSuffixes[i], *part) : "");
    }
    return names;
  }

  std::string call_decode(const std::string& name, const PackedMatrix& matrix, const Shape& shape) {
    return editor_
        .add(file_call("Decode", add_parts(name, matrix), editor_.fresh_name(name + "_decoded"),
                       {{"format", to_string(matrix.format)}, {"shape", shape}}))
        .outputs[0];
  }

  std::string decode_packed(const Weight& weight, const PackedMatrix& matrix) {
    std::string rows = call_decode(weight.edge.value, matrix, {matrix.rows, matrix.columns});
    if (is_stored_as_columns(annotation_))
      rows = editor_.add(rows, "Transpose", {rows}, {{"perm", Shape{1, 0}}});
    const RowLayout& layout = weight.layout;
    if (layout.outer > 1) return restore_layout(editor_, rows, weight);
    const Shape& shape = weight.constant.shape();
    return shape == Shape{layout.rows(), layout.row_length()} ? rows : add_reshape(editor_, rows, shape);
  }

  void decode_bias(const Weight& bias) {
    const auto [plain, packed] = operands_.bias;
    if (plain != nullptr) return connect_edge(editor_, bias.edge, decode_weight(editor_, bias, *plain));
    const std::string vector = call_decode(bias.edge.value, *packed, {bias.constant.size()});
    connect_edge(editor_, bias.edge, add_reshape(editor_, vector, bias.constant.shape()));
  }

  void decode_weights() {
    if (layer_.bias && operands_.bias) decode_bias(*layer_.bias);
    for (std::size_t i = 0; i < operands_.weights.size(); ++i) {
      const Weight& weight = layer_.weights[i];
      const auto [plain, packed] = operands_.weights[i];
      if (packed != nullptr) {
        connect_edge(editor_, weight.edge, decode_packed(weight, *packed));
      } else if (layer_.kernel == Layer::Kernel::lookup) {
        const Node& gather = *editor_.producer(weight.edge.node);
        PlainCodes table(editor_, weight.edge.value, *plain);
        table.keep_only_rows(gather.inputs[1]);
        editor_.replace(gather, table.decoding(gather.outputs[0]));
      } else {
        connect_edge(editor_, weight.edge, decode_weight(editor_, weight, *plain));
      }
    }
  }

  void call_layer() {
    const Weight& weight = layer_.weights[0];
    const std::string& name = weight.edge.value;
    const Node& first = *editor_.producer(layer_.nodes[0]);
    const Node& last = layer_.bias ? *editor_.producer(layer_.bias->edge.node) : first;
    const Shape shape = call_weight_shape(layer_);
    const auto [plain, packed] = operands_.weights[0];

    std::vector<std::string> inputs;
    if (packed != nullptr) {
      inputs = add_parts(name, *packed);
    } else {
      inputs = {
          editor_.add_constant(name + "_codes", plain->codes.reshaped(shape)),
          editor_.add_constant(name + "_scale", plain->scales),
          editor_.add_constant(name + "_zero_point", plain->common_zero_point.value_or(plain->zero_points))};
    }
    inputs.insert(inputs.begin(), first.inputs[0]);
    inputs.insert(inputs.begin() + kCallBias, bias_vector(shape[0]));

    Node call = file_call(first.is("Conv") ? "Conv" : "Linear", std::move(inputs), last.outputs[0], {});
    call.name = first.name;
    call.metadata = first.metadata;
    if (first.is("Conv")) call.attributes = first.attributes;
    call.attributes["weights"] = packed != nullptr ? to_string(packed->format) : annotation_.weights.name;
    if (packed != nullptr) call.attributes["weight_shape"] = shape;
    place_call(last, std::move(call));
  }

  // The byte form always has one. To a device, a bias of zeros is not the same as none.
  std::string bias_vector(Index outputs) {
    if (!layer_.bias) {
      if (operands_.weights[0].packed != nullptr) return {};
      return editor_.add_constant(layer_.weights[0].edge.value + "_bias",
                                  Tensor::from({outputs}, std::vector<float>(outputs, 0)));
    }
    const std::string& name = layer_.bias->edge.value;
    if (operands_.bias) return call_decode(name, *operands_.bias.packed, {outputs});
    if (layer_.bias->constant.shape() == Shape{outputs}) return name;
    return editor_.add_constant(name, layer_.bias->constant.reshaped({outputs}));
  }

  void place_call(const Node& last, Node call) {
    const Arithmetic& arithmetic = annotation_.arithmetic;
    call.attributes["activations"] = spell_activations(annotation_.activations);
    if (needs_call(arithmetic)) call.attributes["arithmetic"] = spell_options(options_of(arithmetic));
    packs_outputs_ = arithmetic.is_tenstorrent() && call.outputs[0] == layer_.output;
    if (packs_outputs_) call.attributes["outputs"] = to_string(annotation_.outputs);
    editor_.replace(last, std::move(call));
  }

  Editor& editor_;
  const Annotation& annotation_;
  const Layer& layer_;
  const Calls::Operands& operands_;
  bool packs_outputs_ = false;  // the call does, as its device would
};

}  // namespace

bool Calls::takes(const Annotation& annotation) {
  if (annotation.has_calibrated_inputs() && has_product(annotation.layer))
    return is_written_as_call(annotation);
  return !annotation.weights.is_f32() || needs_call(annotation.arithmetic) ||
         is_rounded_at_run_time(annotation.activations) || is_rounded_at_run_time(annotation.outputs);
}

Calls::Operand Calls::store_weight(const Annotation& annotation, const Weight& weight) {
  Format format = annotation.weights;
  const bool is_call = is_written_as_call(annotation);
  if (is_plain_integer(format) && (format.element.bits == 8 || annotation.is_portable)) {
    // This shifts signed codes by 128. A table may be tied to a call's weights.
    const bool is_table = annotation.layer.kernel == Layer::Kernel::lookup;
    if (format.element.bits == 8 && (is_call || is_table)) format.element = DType::u8;
    return {.plain = store_.quantize(weight, format)};
  }
  if (weight.chosen) return {.packed = store_.adopt(weight.chosen->packed)};
  // A device has its own ways with NaN and infinity, which its emulation must show.
  const bool takes_anything = is_call && (annotation.arithmetic.is_tenstorrent() || format.is_f32());
  return {.packed = store_.pack(stored_matrix(annotation, weight), format, takes_anything)};
}

Calls::Operand Calls::store_bias(const Annotation& annotation, const Weight& bias, const Format& format) {
  if (is_plain_integer(format) && !is_written_as_call(annotation))
    return {.plain = store_.quantize(bias, format)};
  return {.packed = store_.pack(bias.constant.reshaped({1, bias.constant.size()}), format,
                                annotation.arithmetic.is_tenstorrent())};
}

void Calls::add(Annotation& annotation) {
  const Layer& layer = annotation.layer;
  Operands operands;
  if (!annotation.weights.is_f32() || is_written_as_call(annotation)) {
    for (const Weight& weight : layer.weights) operands.weights.push_back(store_weight(annotation, weight));
  }
  bool is_stored = std::ranges::all_of(operands.weights, &Operand::operator bool);
  if (layer.bias && annotation.bias && !annotation.bias->is_f32()) {
    operands.bias = store_bias(annotation, *layer.bias, *annotation.bias);
    is_stored = is_stored && operands.bias;
  }
  if (!is_stored) {
    return annotation.keep_float(text("its weights or its bias hold NaN, infinity or a mask{}",
                                      annotation.weights.is_scaled() ? "" : ", or overflow the format"));
  }
  for (const Operand& weight : operands.weights) read_.insert(weight.plain);
  operands_.emplace(&annotation, std::move(operands));
}

void Calls::convert(Editor& editor, const Annotation& annotation) const {
  CallWriter(editor, annotation, operands_.at(&annotation)).write();
}

std::string decode_weight(Editor& editor, const Weight& weight, const QuantizedWeight& quantized) {
  const std::string& name = weight.edge.value;
  const Node decoding = PlainCodes(editor, name, quantized).decoding(editor.fresh_name(name + "_decoded"));
  return restore_layout(editor, editor.add(decoding).outputs[0], weight);
}

}  // namespace bitwright
