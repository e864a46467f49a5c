// Rewrites of QuantizeLinear and DequantizeLinear that leave every value as it was.
#include <algorithm>
#include <cmath>

#include "graph/pattern.h"
#include "runtime/execute/program.h"
#include "runtime/lower/codes.h"

namespace bitwright {
namespace {

// The node's zero point as a new uint8 constant.
std::string unsigned_zero_point(Editor& editor, const Node& node, DType codes) {
  const std::byte stored =
      node.has_input(2) ? *editor.constant(node.inputs[2])->load().bytes() : std::byte{0};
  const auto value = std::to_integer<std::uint8_t>(codes == DType::i8 ? stored ^ std::byte{0x80} : stored);
  return editor.add_constant("zero_point", Constant::scalar(value));
}

bool is_max_pool(const Node& node) { return is_runtime_step(node, "MaxPool"); }

// Quantizing is monotone, so it commutes with these.
bool only_selects(const Node& node) {
  return node.is("Concat") || is_max_pool(node) ||
         (node.is("Resize") && node.get<std::string>("mode", "nearest") == "nearest" &&
          node.get<std::string>("coordinate_transformation_mode", "") != "tf_crop_and_resize");
}

// A QuantizeLinear like `model`, which may ask for an arithmetic, on other operands.
const Node& add_quantizing(Editor& editor, const Node& model, const std::string& hint,
                           std::vector<std::string> inputs) {
  return editor.add({.op = model.op,
                     .inputs = std::move(inputs),
                     .outputs = {editor.fresh_name(hint)},
                     .metadata = model.metadata});
}

// Dequantizing is monotone too, so a pool can choose among the codes.
void pool_codes(Editor& editor, const Node& pool) {
  const Node* const dequantize = editor.producer(pool.inputs[0], "DequantizeLinear");
  if (dequantize == nullptr || !unsigned_scaling(editor, *dequantize)) return;
  Node on_codes = pool;
  on_codes.inputs = {dequantize->inputs[0]};
  on_codes.outputs = {editor.fresh_name(pool.outputs[0] + "_codes")};
  const std::string pooled = editor.add(std::move(on_codes)).outputs[0];
  editor.replace(pool,
                 {dequantize->op, {pooled, dequantize->inputs[1], dequantize->inputs[2]}, pool.outputs});
}

// The mean of an image decodes its codes as it reads them.
void average_codes(Editor& editor, const Node& pool) {
  const Node* const dequantize = editor.producer(pool.inputs[0], "DequantizeLinear");
  const std::optional<Scaling> scaling =
      dequantize != nullptr ? unsigned_scaling(editor, *dequantize) : std::nullopt;
  if (!scaling) return;
  Node on_codes = pool;
  on_codes.inputs = {dequantize->inputs[0]};
  on_codes.attributes["scaling"] = Payload{*scaling};
  editor.replace(pool, std::move(on_codes));
}

void hoist(Editor& editor, const Node& quantize, std::vector<const Node*>& pending) {
  const Node* const source = editor.producer(quantize.inputs[0]);
  const std::optional<Scaling> scaling = unsigned_scaling(editor, quantize);
  if (source == nullptr || !scaling) return;
  if (source->is("DequantizeLinear") && unsigned_scaling(editor, *source) == scaling) {
    return editor.bypass(quantize, source->inputs[0]);
  }
  if (!only_selects(*source) || editor.sole_reader(quantize.inputs[0]) == nullptr) return;
  Node moved = *source;
  for (std::string& input : std::span(moved.inputs).first(moved.is("Resize") ? 1 : moved.inputs.size())) {
    pending.push_back(
        &add_quantizing(editor, quantize, input + "_codes", {input, quantize.inputs[1], quantize.inputs[2]}));
    input = pending.back()->outputs[0];
  }
  moved.outputs = quantize.outputs;
  editor.replace(quantize, std::move(moved));
}

}  // namespace

std::optional<float> scale_of(const Editor& editor, const Node& node) {
  const std::optional<double> scale = number_in(editor, node.inputs[1]);
  if (!scale || editor.constant(node.inputs[1])->dtype() != DType::f32) return std::nullopt;
  const auto value = static_cast<float>(*scale);
  const auto precision =
      static_cast<DType>(node.get<Index>(node.is("QuantizeLinear") ? "precision" : "output_dtype", 0));
  const bool in_float = precision == DType::undefined || precision == DType::f32;
  return in_float && std::isnormal(value) && value > 0 ? std::optional(value) : std::nullopt;
}

DType code_type(const Editor& editor, const Node& node, const KnownTypes& types) {
  if (node.has_input(2)) {
    const Constant* const zero_point = editor.constant(node.inputs[2]);
    return zero_point != nullptr && zero_point->size() == 1 ? zero_point->dtype() : DType::undefined;
  }
  const auto found = types.find(node.is("QuantizeLinear") ? node.outputs[0] : node.inputs[0]);
  return found != types.end() ? found->second.dtype : DType::undefined;
}

bool is_scale_of_sums(float scale, float input_scale, float weight_scale) {
  return std::abs(scale - input_scale * weight_scale) <= scale * 0x1p-22F;
}

std::optional<Scaling> unsigned_scaling(const Editor& editor, const Node& node) {
  if (!(node.is("QuantizeLinear") || node.is("DequantizeLinear")) || !node.has_input(2)) return std::nullopt;
  const std::optional<float> scale = scale_of(editor, node);
  if (!scale || code_type(editor, node, {}) != DType::u8) return std::nullopt;
  return Scaling{*scale, editor.constant(node.inputs[2])->load().values<std::uint8_t>()[0]};
}

std::optional<Scaling> word_scaling(const Editor& editor, const Node& node) {
  const std::optional<float> scale = scale_of(editor, node);
  if (!scale || code_type(editor, node, {}) != DType::i16) return std::nullopt;
  return Scaling{*scale, editor.constant(node.inputs[2])->load().values<std::int16_t>()[0]};
}

std::optional<Constant> integer_bias(const Editor& editor, const std::string& value, const LayerSpec& spec) {
  const Node* const node = editor.producer(value, "DequantizeLinear");
  const std::optional<Constant>& weight_scales = spec.weights.scales;
  if (node == nullptr || spec.input_mode != LayerInputMode::fixed || !weight_scales ||
      weight_scales->size() != 1)
    return std::nullopt;
  const std::optional<Constant> codes = constant_input(editor, *node, 0);
  const std::optional<float> scale = scale_of(editor, *node);
  if (!codes || codes->dtype() != DType::i32 || codes->shape() != Shape{spec.shape().outputs} || !scale ||
      !is_scale_of_sums(*scale, spec.input_scaling.scale, weight_scales->load().values<float>()[0])) {
    return std::nullopt;
  }
  if (node->has_input(2) && (code_type(editor, *node, {}) != DType::i32 ||
                             editor.constant(node->inputs[2])->load().values<std::int32_t>()[0] != 0)) {
    return std::nullopt;
  }
  // Products of bytes are summed in int32, and those of words in something wider.
  const Index room = INT32_MAX - std::min(spec.shape().depth(), kSafeDepth) * 255 * 255;
  const Tensor terms = codes->load();
  const bool fits =
      std::ranges::all_of(terms.values<std::int32_t>(), [&](Index term) { return std::abs(term) <= room; });
  return fits || spec.left_type() == LeftType::words ? codes : std::nullopt;
}

std::string shift_to_unsigned(Editor& editor, const std::string& codes) {
  const std::string wrapped =
      editor.add(codes + "_bits", "Cast", {codes}, {{"to", static_cast<Index>(DType::u8)}});
  return editor.add(codes + "_unsigned", "Add",
                    {wrapped, editor.add_constant("offset", Constant::scalar<std::uint8_t>(128))});
}

void use_unsigned_codes(Editor& editor, const KnownTypes& types) {
  std::map<std::string, std::string> unsigned_twins;
  const auto make_twin = [&](const std::string& codes) {
    const Node* const quantize = editor.producer(codes, "QuantizeLinear");
    if (quantize == nullptr || !scale_of(editor, *quantize) ||
        code_type(editor, *quantize, types) != DType::i8) {
      return shift_to_unsigned(editor, codes);
    }
    const std::string zero_point = unsigned_zero_point(editor, *quantize, DType::i8);
    return add_quantizing(editor, *quantize, codes + "_unsigned",
                          {quantize->inputs[0], quantize->inputs[1], zero_point})
        .outputs[0];
  };
  editor.for_each_node([&](const Node& node) {
    if (!(node.is("QuantizeLinear") || node.is("DequantizeLinear")) || !scale_of(editor, node)) return;
    if (editor.constant(node.inputs[0]) != nullptr) return;
    const DType codes = code_type(editor, node, types);
    if (codes == DType::u8 && !node.has_input(2))
      editor.set_input(node, 2, unsigned_zero_point(editor, node, codes));
    if (codes != DType::i8 || node.is("QuantizeLinear")) return;
    std::string& twin = unsigned_twins[node.inputs[0]];
    if (editor.producer(twin) == nullptr) twin = make_twin(node.inputs[0]);
    editor.replace(node,
                   {node.op, {twin, node.inputs[1], unsigned_zero_point(editor, node, codes)}, node.outputs});
  });
}

void hoist_quantizing(Editor& editor) {
  editor.for_each_node([&](const Node& node) {
    if (is_max_pool(node)) return pool_codes(editor, node);
    if (is_runtime_step(node, "GlobalAveragePool")) return average_codes(editor, node);
    for (std::vector<const Node*> pending = {&node}; !pending.empty();) {
      const Node& next = *pending.back();
      pending.pop_back();
      if (next.is("QuantizeLinear")) hoist(editor, next, pending);
    }
  });
}

}  // namespace bitwright
