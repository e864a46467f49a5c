#include <algorithm>

#include "runtime/execute/program.h"
#include "runtime/lower/passes.h"
#include "runtime/lower/transformer.h"

namespace bitwright {
namespace {

bool normalizes_tokens(const Editor& editor, const KnownTypes& types, const Node& node) {
  if ((!node.is("LayerNormalization") && !node.is("RMSNormalization")) || node.outputs.size() != 1)
    return false;
  const auto axis = node.get<Index>("axis", -1);
  const auto type = types.find(node.inputs[0]);
  if (axis != -1 && (type == types.end() || axis != type->second.rank() - 1)) return false;
  const Constant* const scale = editor.constant(node.inputs[1]);
  const Constant* const bias = node.has_input(2) ? editor.constant(node.inputs[2]) : scale;
  return scale != nullptr && bias != nullptr && scale->dtype() == DType::f32 && scale->shape().size() == 1 &&
         scale->size() > 1 && bias->type() == scale->type();
}

// The linear layers that would quantize each token of `value`, all in one way.
std::vector<const Node*> quantizing_readers(const Editor& editor, const std::string& value) {
  std::vector<const Node*> layers;
  for (const Node* reader : editor.readers(value)) {
    const LayerSpec* const spec = layer_spec(*reader);
    const bool quantizes = spec != nullptr && spec->kind == LayerKind::linear &&
                           spec->input_mode == LayerInputMode::measured &&
                           spec->input_format.element == DType::u8 && reader->inputs[kLayerValues] == value;
    if (quantizes && std::ranges::count(layers, reader) == 0 &&
        (layers.empty() || layer_spec(*layers[0])->input_format == spec->input_format)) {
      layers.push_back(reader);
    }
  }
  return layers;
}

void read_token_codes(Editor& editor, const Node& layer, const std::string& codes,
                      const std::string& scalings) {
  LayerSpec spec = *layer_spec(layer);
  spec.input_mode = LayerInputMode::token_codes;
  Node reading = layer_node(spec, layer.inputs, layer.outputs[0]);
  reading.name = layer.name;
  reading.inputs.resize(kLayerInputs);
  reading.inputs[kLayerValues] = codes;
  reading.inputs[kLayerScale] = scalings;
  editor.replace(layer, std::move(reading));
}

}  // namespace

void emit_normalized_codes(Editor& editor, const KnownTypes& types) {
  editor.for_each_node([&](const Node& node) {
    if (!normalizes_tokens(editor, types, node)) return;
    const std::string floats = node.outputs[0];
    const std::vector<const Node*> layers = quantizing_readers(editor, floats);
    if (layers.empty()) return;
    const std::string codes = editor.fresh_name(floats + "_codes");
    const std::string scalings = editor.fresh_name(floats + "_scalings");
    Node fused{"NormalizedCodes",
               node.inputs,
               {codes, scalings},
               {{"format", Payload{layer_spec(*layers[0])->input_format}},
                {"epsilon", node.get<float>("epsilon", 1e-5F)},
                {"centred", Index{node.is("LayerNormalization") ? 1 : 0}}},
               node.name.empty() ? floats : node.name,
               std::string(kRuntimeDomain)};
    if (editor.sole_reader(floats) == nullptr || std::ranges::count(layers[0]->inputs, floats) > 1) {
      fused.outputs.push_back(floats);
      editor.replace(node, std::move(fused));
    } else {
      editor.add(std::move(fused));
    }
    for (const Node* layer : layers) read_token_codes(editor, *layer, codes, scalings);
  });
}

}  // namespace bitwright
