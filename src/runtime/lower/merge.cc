// One wide layer packs and quantizes its rows once, where several would each do so. Every output keeps its
// own weights, scales and sum, so the results have the same bits.
#include <algorithm>

#include "ops/operands.h"
#include "ops/registry.h"
#include "rewrite/gating_match.h"
#include "rewrite/pick_channels.h"
#include "runtime/execute/program.h"
#include "runtime/lower/caches.h"
#include "runtime/lower/passes.h"
#include "runtime/lower/transformer.h"

namespace bitwright {
namespace {

Index scale_blocks(const LayerSpec& spec) {
  return spec.weights.block > 0 ? ceil_div(spec.shape().inputs, spec.weights.block) : 1;
}

// A linear layer with nothing fused but its bias, and the factors of `take_query_scale`. The matrix engine's
// work stays as the plan has cut it.
bool is_mergeable(const Node* node) {
  const LayerSpec* const spec = node != nullptr ? layer_spec(*node) : nullptr;
  if (spec == nullptr || spec->kind != LayerKind::linear) return false;
  const Index outputs = spec->shape().outputs;
  const auto fits = [&](const std::optional<Constant>& part) {
    return !part || part->size() == 1 || part->size() == outputs * scale_blocks(*spec);
  };
  return !spec->arithmetic.is_tenstorrent() && !spec->gating && spec->output_dtype == DType::f32 &&
         !node->has_input(kLayerResidual) && fits(spec->weights.scales) && fits(spec->weights.zero_points) &&
         (!spec->bias || spec->bias->size() == outputs);
}

// Equal for layers that read the same rows.
std::vector<std::string> rows_read(const Editor& editor, const Node& layer) {
  std::vector<std::string> inputs = layer.inputs;
  inputs.resize(kLayerScale + 1);
  const Node* const split = editor.producer(inputs[kLayerValues]);
  if (split != nullptr && is_runtime_step(*split, "SplitOperand")) inputs[kLayerValues] = split->inputs[0];
  return inputs;
}

bool compute_alike(const LayerSpec& a, const LayerSpec& b) {
  const auto dtype = [](const std::optional<Constant>& part) {
    return part ? part->dtype() : DType::undefined;
  };
  const LayerWeights& p = a.weights;
  const LayerWeights& q = b.weights;
  return a.input_mode == b.input_mode && a.input_scaling == b.input_scaling &&
         a.input_format == b.input_format && a.arithmetic == b.arithmetic &&
         a.needs_matrix == b.needs_matrix && a.shape().inputs == b.shape().inputs &&
         p.values.dtype() == q.values.dtype() && p.output_axis == q.output_axis && p.block == q.block &&
         dtype(p.scales) == dtype(q.scales) && dtype(p.zero_points) == dtype(q.zero_points) &&
         (!a.bias || !b.bias || dtype(a.bias) == dtype(b.bias));
}

bool can_merge(const Editor& editor, const Node& a, const Node& b) {
  return rows_read(editor, a) == rows_read(editor, b) && compute_alike(*layer_spec(a), *layer_spec(b));
}

// The scales or the zero points, with one for each output and block.
std::optional<Constant> merged_scalings(const std::vector<const Node*>& layers,
                                        std::optional<Constant> LayerWeights::* part, const Shape& order) {
  const LayerSpec& first = *layer_spec(*layers[0]);
  if (!(first.weights.*part)) return std::nullopt;
  const Index blocks = scale_blocks(first);
  const Index axis = blocks > 1 ? first.weights.output_axis : 0;
  std::vector<Constant> parts;
  for (const Node* layer : layers) {
    const LayerSpec& spec = *layer_spec(*layer);
    Shape shape(blocks > 1 ? 2 : 1, blocks);
    shape[axis] = spec.shape().outputs;
    const Constant given = (spec.weights.*part).value_or(Constant::scalar(0.0F));
    parts.push_back(given.size() == element_count(shape)
                        ? given.reshaped(shape)
                        : compute("Expand", {given.load().reshaped({}), Constant::ints(shape).load()}));
  }
  return pick_channels(parts, axis, order);
}

std::optional<Constant> merged_bias(const std::vector<const Node*>& layers, const Shape& order) {
  DType dtype = DType::undefined;
  for (const Node* layer : layers) {
    if (const std::optional<Constant>& bias = layer_spec(*layer)->bias) dtype = bias->dtype();
  }
  if (dtype == DType::undefined) return std::nullopt;
  std::vector<Constant> parts;
  for (const Node* layer : layers) {
    const LayerSpec& spec = *layer_spec(*layer);
    Tensor zeros(dtype, {spec.shape().outputs});
    std::fill_n(zeros.bytes(), zeros.byte_size(), std::byte{0});
    parts.push_back(spec.bias ? spec.bias->reshaped(zeros.shape()) : zeros);
  }
  return pick_channels(parts, 0, order);
}

std::string merged_factors(Editor& editor, const std::vector<const Node*>& layers, const Shape& order) {
  if (std::ranges::none_of(layers, [](const Node* layer) { return layer->has_input(kLayerFactor); }))
    return "";
  std::vector<Constant> parts;
  for (const Node* layer : layers) {
    const Index outputs = layer_spec(*layer)->shape().outputs;
    parts.push_back(constant_input(editor, *layer, kLayerFactor)
                        .value_or(Tensor::from({outputs}, std::vector<float>(outputs, 1))));
  }
  return editor.add_constant("factors", pick_channels(parts, 0, order));
}

// A layer with the outputs of `layers`, counted through them all, in `order`.
Node merged_layer(Editor& editor, const std::vector<const Node*>& layers, const Shape& order,
                  const std::optional<Activation>& gating) {
  std::vector<Constant> values;
  std::vector<std::string> names;
  for (const Node* layer : layers) {
    values.push_back(layer_spec(*layer)->weights.values);
    names.push_back(layer->name.empty() ? layer->outputs[0] : layer->name);
  }
  LayerSpec spec = *layer_spec(*layers[0]);
  spec.weights.values = pick_channels(values, spec.weights.output_axis, order);
  spec.weights.scales = merged_scalings(layers, &LayerWeights::scales, order);
  spec.weights.zero_points = merged_scalings(layers, &LayerWeights::zero_points, order);
  spec.bias = merged_bias(layers, order);
  spec.gating = gating;
  Node merged = layer_node(spec, layers[0]->inputs, editor.fresh_name(layers[0]->outputs[0] + "_merged"));
  merged.inputs.resize(kLayerInputs);
  merged.inputs[kLayerFactor] = merged_factors(editor, layers, order);
  merged.name = join(names, " + ");
  return merged;
}

void merge_gate(Editor& editor, const KnownTypes& types, const Node& product) {
  const std::optional<GatingMatch> found = match_gating(editor, types, product);
  if (!found) return;
  std::vector<const Node*> layers;
  for (const std::string& source : found->sources) layers.push_back(editor.producer(source));
  if (!std::ranges::all_of(layers, is_mergeable) || !can_merge(editor, *layers.front(), *layers.back()))
    return;
  Node gated = merged_layer(editor, layers, found->order, found->activation);
  if (found->is_cut) {
    const Channels channels(editor, types);
    const Shape shape = joined({Shape(channels.rank(found->gate) - 2, 0),
                                {channels.size(found->gate, -2), channels.size(found->gate)}});
    gated = {"Reshape",
             {editor.add(std::move(gated)).outputs[0], editor.add_constant("sizes", Constant::ints(shape))}};
  }
  gated.outputs = product.outputs;
  editor.replace(product, std::move(gated));
}

const Node* attention_reading(const Editor& editor, std::string value) {
  while (const Node* const reader = element_reader(editor, value)) {
    if (is_runtime_step(*reader, "Attention"))
      return std::count(reader->inputs.begin(), reader->inputs.begin() + 3, value) > 0 ? reader : nullptr;
    // Values on their way to a cache are copied out of the merged result, which costs less than a layer's
    // start.
    if (const Node* const attention = attention_of_cache(editor, *reader)) return attention;
    const bool is_view = only_reshapes(*reader) || reader->is("Transpose") || reader->is("Expand");
    if (!is_view || reader->inputs[0] != value) break;
    value = reader->outputs[0];
  }
  return nullptr;
}

// Whisper, BART and OPT scale their queries before they cut them into heads. The layer can do that itself.
void take_query_scale(Editor& editor, const Node& layer) {
  const Node* const product = is_mergeable(&layer) ? editor.sole_reader(layer.outputs[0], "Mul") : nullptr;
  if (product == nullptr || attention_reading(editor, product->outputs[0]) == nullptr) return;
  const Constant* const scale =
      editor.constant(product->inputs[product->inputs[0] == layer.outputs[0] ? 1 : 0]);
  if (scale == nullptr || scale->dtype() != DType::f32 || scale->size() != 1 || scale->shape().size() > 1)
    return;
  const Index outputs = layer_spec(layer)->shape().outputs;
  const Tensor factors = Tensor::from({outputs}, std::vector(outputs, scale->load().values<float>()[0]));
  Node scaled = layer;
  scaled.inputs.resize(kLayerInputs);
  scaled.inputs[kLayerFactor] = editor.add_constant("factors", factors);
  scaled.outputs = product->outputs;
  editor.replace(*product, std::move(scaled));
}

// The layers of one attention whose results would be read where they lie. Merging any other would cost a
// copy.
class ProjectionGroup {
 public:
  /// Returns false if the layer belongs to another group.
  bool add(const Editor& editor, const Node& layer, const Node* attention) {
    if (attention != nullptr && attention_ != nullptr && attention != attention_) return false;
    if (!layers_.empty() && !can_merge(editor, *layers_[0], layer)) return false;
    if (attention != nullptr) attention_ = attention;
    layers_.push_back(&layer);
    return true;
  }

  void merge(Editor& editor) const {
    if (layers_.size() < 2) return;
    Index total = 0;
    for (const Node* layer : layers_) total += layer_spec(*layer)->shape().outputs;
    const std::string merged =
        editor.add(merged_layer(editor, layers_, all_axes(total), std::nullopt)).outputs[0];
    const auto ints = [&](Index value) { return editor.add_constant("columns", Constant::ints({value})); };
    Index first = 0;
    for (const Node* layer : layers_) {
      const Index count = layer_spec(*layer)->shape().outputs;
      const Node* const reader = element_reader(editor, layer->outputs[0]);
      editor.replace(*layer, {"Slice", {merged, ints(first), ints(first + count), ints(-1)}, layer->outputs});
      if (column_multiple(editor, *reader) > 0) read_columns(editor, *reader, merged, first, count);
      first += count;
    }
  }

 private:
  std::vector<const Node*> layers_;
  const Node* attention_ = nullptr;
};

void merge_projections(Editor& editor) {
  // Queries, keys and values may differ in their formats, so this many groups can be open on one input.
  constexpr std::size_t kOpenGroups = 3;
  std::map<std::vector<std::string>, std::vector<ProjectionGroup>> groups;
  editor.for_each_node([&](const Node& layer) {
    const Node* const reader = is_mergeable(&layer) ? element_reader(editor, layer.outputs[0]) : nullptr;
    if (reader == nullptr) return;
    const Index multiple = reader->inputs[0] == layer.outputs[0] ? column_multiple(editor, *reader) : 0;
    const Node* const attention = attention_reading(editor, (multiple > 0 ? *reader : layer).outputs[0]);
    if (multiple > 0 ? layer_spec(layer)->shape().outputs % multiple != 0 : attention == nullptr) return;
    std::vector<ProjectionGroup>& open = groups[rows_read(editor, layer)];
    for (ProjectionGroup& group : std::span(open).last(std::min(open.size(), kOpenGroups))) {
      if (group.add(editor, layer, attention)) return;
    }
    open.emplace_back().add(editor, layer, attention);
  });
  for (const auto& [rows, open] : groups) {
    for (const ProjectionGroup& group : open) group.merge(editor);
  }
}

}  // namespace

bool is_attention_operand(const Editor& editor, const std::string& value) {
  return attention_reading(editor, value) != nullptr;
}

void merge_layers(Editor& editor, const KnownTypes& types) {
  editor.for_each_node([&](const Node& node) { merge_gate(editor, types, node); });
  editor.for_each_node([&](const Node& node) { take_query_scale(editor, node); });
  merge_projections(editor);
}

}  // namespace bitwright
