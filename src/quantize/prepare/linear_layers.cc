#include <algorithm>

#include "quantize/prepare/passes.h"
#include "rewrite/pick_channels.h"
#include "rewrite/simplify.h"

namespace bitwright {
namespace {

Constant bias_or_zeros(const Layer& layer) {
  const Shape shape = {layer.weights[0].layout.rows()};
  return layer.bias ? layer.bias->constant.reshaped(shape)
                    : Tensor::from(shape, std::vector<float>(shape[0], 0));
}

}  // namespace

std::optional<Layer> linear_layer_giving(const Editor& editor, const KnownTypes& types,
                                         const std::string& value) {
  const Node* const last = editor.producer(value);
  if (last == nullptr) return std::nullopt;
  for (const std::string& product : last->is("Add") ? last->inputs : std::vector{value}) {
    const Node* const first = editor.producer(product);
    std::optional<Layer> layer = first != nullptr ? find_linear({editor, types, {}}, *first) : std::nullopt;
    if (!layer || layer->output != value || layer->kernel != Layer::Kernel::linear ||
        layer->weights[0].constant.dtype() != DType::f32) {
      continue;
    }
    name_layer(editor, *layer);
    return layer;
  }
  return std::nullopt;
}

std::string add_reordered_layer(Editor& editor, const std::vector<Layer>& layers, const Shape& order) {
  std::vector<Constant> weights;
  std::vector<Constant> biases;
  std::vector<std::string> names;
  for (const Layer& layer : layers) {
    weights.push_back(layer.weights[0].constant);
    biases.push_back(bias_or_zeros(layer));
    for (const std::string& alias : layer.aliases) {
      if (std::ranges::count(names, alias) == 0) names.push_back(alias);
    }
  }
  const Layer& first = layers[0];
  Node product = *editor.producer(first.nodes[0]);
  const Index axis = product.get<Index>("transB", 0) != 0 ? 0 : 1;
  product.inputs = {product.inputs[0],
                    editor.add_constant(product.inputs[1], pick_channels(weights, axis, order))};
  // A new name keeps `compare` from lining these channels up with the source's.
  product.outputs = {editor.fresh_name(product.outputs[0] + "_reordered")};
  product.metadata.insert_or_assign(kLayerNamesKey, join(names, "\n"));
  if (std::ranges::none_of(layers, [](const Layer& layer) { return layer.bias.has_value(); }))
    return editor.add(std::move(product)).outputs[0];
  const std::string bias = editor.add_constant(first.name + "_bias", pick_channels(biases, 0, order));
  if (product.is("MatMul"))
    return editor.add(first.output + "_reordered", "Add", {editor.add(std::move(product)).outputs[0], bias});
  product.inputs.push_back(bias);
  return editor.add(std::move(product)).outputs[0];
}

}  // namespace bitwright
