#include "quantize/calls.h"

#include <algorithm>

namespace bitwright {
namespace {

bool is_written_as_call(const Annotation& annotation) {
  const Layer::Kernel kernel = annotation.layer.kernel;
  return (kernel == Layer::Kernel::linear || kernel == Layer::Kernel::conv) && !annotation.is_portable;
}

class CallWriter {
 public:
  explicit CallWriter(Editor& editor) : editor_(editor) {}

  void connect(const Edge& edge, const std::string& value) {
    editor_.set_input(*editor_.producer(edge.node), edge.input, value);
  }

  std::string cast(const std::string& value) {
    return editor_.add(value + "_float", "Cast", {value}, {{"to", static_cast<Index>(DType::f32)}});
  }

  std::string reshape(const std::string& value, const Shape& shape) {
    return editor_.add(value, "Reshape", {value, editor_.add_constant("sizes", Constant::ints(shape))});
  }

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

  // Names the parts of a weight, with its scales and zero points ready to broadcast.
  struct Parts {
    std::string codes;
    std::string scales;
    std::string zero_points;
  };

  Parts add_parts(const std::string& name, const QuantizedWeight& weight) {
    const Shape column = column_shape(weight);
    return {editor_.add_constant(name + "_codes", weight.codes),
            editor_.add_constant(name + "_scale", weight.scales.reshaped(column)),
            editor_.add_constant(name + "_zero_point",
                                 weight.common_zero_point.value_or(weight.zero_points.reshaped(column)))};
  }

  std::string centre(const Parts& parts) {
    return editor_.add(parts.codes + "_centred", "Sub", {cast(parts.codes), cast(parts.zero_points)});
  }

  // The whole weight in float, in its own shape.
  std::string decode(const Weight& weight, const QuantizedWeight& quantized) {
    const Parts parts = add_parts(weight.edge.value, quantized);
    std::string rows = editor_.add(weight.edge.value + "_decoded", "Mul", {centre(parts), parts.scales});
    const auto [groups, outer, channels, inner] = weight.layout;
    if (outer == 1) return rows;
    const std::string split = reshape(rows, {groups, channels, outer, inner});
    return reshape(editor_.add(rows, "Transpose", {split}, {{"perm", Shape{0, 2, 1, 3}}}),
                   weight.constant.shape());
  }

  void make_lookup(const Weight& table, const QuantizedWeight& quantized) {
    const Node& gather = *editor_.producer(table.edge.node);
    const auto look_up = [&](std::string& part) {
      part = editor_.add(part + "_found", "Gather", {part, gather.inputs[1]});
    };
    Parts parts = add_parts(table.edge.value, quantized);
    look_up(parts.codes);
    look_up(parts.scales);
    if (!quantized.common_zero_point) look_up(parts.zero_points);
    editor_.replace(gather, {"Mul", {centre(parts), parts.scales}, gather.outputs});
  }

  void make_call(const Annotation& annotation, const Calls::Operands& operands) {
    const Layer& layer = annotation.layer;
    const QuantizedWeight& weight = *operands.weights[0];
    const std::string& name = layer.weights[0].edge.value;
    const Node& first = *editor_.producer(layer.nodes[0]);
    const Node& last = layer.bias ? *editor_.producer(layer.bias->edge.node) : first;

    Node call{first.is("Conv") ? "Conv" : "Linear",
              {first.inputs[0]},
              last.outputs,
              {},
              first.name,
              std::string(kFileDomain)};
    call.metadata = first.metadata;
    Constant codes = weight.codes;
    if (first.is("Conv")) {
      call.attributes = first.attributes;
    } else {
      codes = codes.reshaped({layer.weights[0].layout.rows(), layer.weights[0].layout.row_length()});
    }
    call.inputs.push_back(editor_.add_constant(name + "_codes", codes));
    call.inputs.push_back(editor_.add_constant(name + "_scale", weight.scales));
    call.inputs.push_back(
        editor_.add_constant(name + "_zero_point", weight.common_zero_point.value_or(weight.zero_points)));
    call.inputs.push_back(bias_vector(annotation, operands, last));
    call.attributes["weights"] = annotation.weights.name;
    const bool is_symmetric = annotation.activations.scale_rule == ScaleRule::symmetric;
    call.attributes["activations"] = std::string(!annotation.activations.is_scaled() ? "f32"
                                                 : is_symmetric                      ? "int8"
                                                                                     : "uint8");
    editor_.replace(last, std::move(call));
  }

  std::string bias_vector(const Annotation& annotation, const Calls::Operands& operands, const Node& reader) {
    const Layer& layer = annotation.layer;
    const Shape shape = {layer.weights[0].layout.rows()};
    if (!layer.bias) {
      return editor_.add_constant(layer.weights[0].edge.value + "_bias",
                                  Tensor::from(shape, std::vector<float>(shape[0], 0)));
    }
    const std::string& bias = reader.inputs[layer.bias->edge.input];
    if (layer.bias->constant.shape() == shape) return bias;
    if (operands.bias != nullptr) return reshape(bias, shape);
    return editor_.add_constant(bias, layer.bias->constant.reshaped(shape));
  }

 private:
  Editor& editor_;
};

}  // namespace

bool Calls::takes(const Annotation& annotation) {
  const Layer::Kernel kernel = annotation.layer.kernel;
  const bool has_product = kernel == Layer::Kernel::linear || kernel == Layer::Kernel::conv;
  return annotation.weights.is_scaled() && !(has_product && annotation.has_calibrated_inputs());
}

void Calls::add(Annotation& annotation) {
  const Layer& layer = annotation.layer;
  Format format = annotation.weights;
  if (is_written_as_call(annotation)) format.element = DType::u8;  // which shifts signed codes by 128
  Operands operands;
  for (const Weight& weight : layer.weights) operands.weights.push_back(store_.quantize(weight, format));
  const bool rounds_bias = layer.bias && annotation.bias && annotation.bias->is_scaled();
  if (rounds_bias) operands.bias = store_.quantize(*layer.bias, *annotation.bias);
  if (std::ranges::count(operands.weights, nullptr) > 0 || (rounds_bias && operands.bias == nullptr))
    return annotation.keep_float("its weights or its bias hold NaN, infinity or a mask");
  read_.insert(operands.weights.begin(), operands.weights.end());
  operands_.emplace(&annotation, std::move(operands));
}

void Calls::convert(Editor& editor, const Annotation& annotation) const {
  const Layer& layer = annotation.layer;
  const Operands& operands = operands_.at(&annotation);
  CallWriter writer(editor);
  if (operands.bias != nullptr) writer.connect(layer.bias->edge, writer.decode(*layer.bias, *operands.bias));
  if (is_written_as_call(annotation)) return writer.make_call(annotation, operands);
  if (layer.kernel == Layer::Kernel::lookup)
    return writer.make_lookup(layer.weights[0], *operands.weights[0]);
  for (std::size_t i = 0; i < layer.weights.size(); ++i)
    writer.connect(layer.weights[i].edge, writer.decode(layer.weights[i], *operands.weights[i]));
}

std::string decode_weight(Editor& editor, const Weight& weight, const QuantizedWeight& quantized) {
  return CallWriter(editor).decode(weight, quantized);
}

}  // namespace bitwright
