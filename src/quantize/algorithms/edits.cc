#include "quantize/algorithms/edits.h"

#include <algorithm>

#include "ops/packed_matrix.h"
#include "ops/registry.h"
#include "quantize/plan/cadence_patterns.h"
#include "rewrite/channels.h"

namespace bitwright {
namespace {

std::vector<float> inverses_of(std::span<const float> factors) {
  std::vector<float> inverses;
  for (const float factor : factors) inverses.push_back(1 / factor);
  return inverses;
}

// In the shape that broadcasts along the channels of the layer's input.
Tensor along_channels(const Layer& layer, const std::vector<float>& factors) {
  Shape shape = {std::ssize(factors)};
  if (layer.kernel == Layer::Kernel::conv) shape.resize(layer.weights[0].constant.shape().size() - 1, 1);
  return Tensor::from(shape, factors);
}

// `source` is seen in the shape `view`, against which `factors` broadcast.
Constant multiplied(const Constant& source, const Shape& view, const Tensor& factors) {
  return {source.type(),
          [=] { return compute("Mul", {source.load().reshaped(view), factors}).reshaped(source.shape()); }};
}

void replace_weight(Editor& editor, Weight& weight, const std::string& suffix, const Constant& constant) {
  weight.constant = constant;
  weight.edge.value = editor.add_constant(weight.edge.value + suffix, constant);
  editor.set_input(*editor.producer(weight.edge.node), weight.edge.input, weight.edge.value);
}

void multiply_inputs(Editor& editor, Layer& layer, const std::vector<float>& factors) {
  Weight& weight = layer.weights[0];
  const RowLayout& layout = weight.layout;
  Shape view = {layout.outer, layout.channels, layout.inner};
  Shape shape = {layout.outer, 1, layout.inner};
  if (layer.kernel == Layer::Kernel::conv) {
    const Index per_group = weight.constant.shape()[1];
    const Index groups = std::ssize(factors) / per_group;
    view = {groups, layout.channels / groups, per_group, layout.inner / per_group};
    shape = {groups, 1, per_group, 1};
  }
  replace_weight(editor, weight, "_smoothed",
                 multiplied(weight.constant, view, Tensor::from(shape, factors)));
}

void multiply_outputs(Editor& editor, Layer& layer, const std::vector<float>& factors) {
  Weight& weight = layer.weights[0];
  const RowLayout& layout = weight.layout;
  const Tensor column = Tensor::from({layout.channels, 1}, factors);
  replace_weight(editor, weight, "_smoothed",
                 multiplied(weight.constant, {layout.outer, layout.channels, layout.inner}, column));
  if (layer.bias)
    replace_weight(editor, *layer.bias, "_smoothed",
                   multiplied(layer.bias->constant, column.shape(), column));
}

// Whether outputs of very different sizes would be rounded as finely as they are now.
bool has_independent_outputs(const Annotation& annotation) {
  const Format& weights = annotation.weights;
  const bool shares_scales =
      weights.is_tiled || has_blocks_along_outputs(weights) ||
      (weights.is_scaled() && !weights.has_blocks() && weights.per == Grouping::tensor);
  const bool has_scaled_bias = annotation.bias && annotation.bias->is_scaled();
  return !shares_scales && !has_scaled_bias && annotation.outputs.is_f32() &&
         !is_cadence(annotation.arithmetic);
}

bool reads_shape_alone(const Node* node) { return node->is("Shape") || node->is("Size"); }

// What must change for a value's channels to come out multiplied.
struct Fold {
  std::vector<std::string> values;  // all that change
  std::vector<std::pair<const Node*, std::size_t>> constants;
  TunedLayer* layer = nullptr;
  // With both, a sum or a product might broadcast along another axis than the one that the factors follow.
  bool passes_reshape = false;
  bool has_operand_of_other_width = false;
};

// The layers that read one value with the same factors.
using SmoothedReaders = std::vector<TunedLayer*>;

class Smoother {
 public:
  Smoother(std::span<TunedLayer> layers, KnownTypes types) : types_(std::move(types)) {
    for (TunedLayer& tuned : layers) {
      const Annotation& annotation = *tuned.annotation;
      const Layer& layer = annotation.layer;
      if (!annotation.is_float()) rounded_nodes_.insert(layer.nodes.begin(), layer.nodes.end());
      if (!has_product(layer)) continue;
      by_output_[layer.output] = &tuned;
      if (!tuned.input_factors.empty()) by_first_node_[layer.nodes[0]] = &tuned;
    }
  }

  void edit(Editor& editor) {
    editor.for_each_node([&](const Node& node) {
      const auto found = by_first_node_.find(node_id(node));
      if (found != by_first_node_.end()) smooth(editor, take_readers(editor, *found->second));
    });
  }

  const std::unordered_map<std::string, std::string>& new_names() const { return new_names_; }

 private:
  SmoothedReaders take_readers(const Editor& editor, const TunedLayer& first) {
    const Layer& layer = first.annotation->layer;
    const auto rank = [](const Layer& each) { return each.weights[0].constant.shape().size(); };
    SmoothedReaders readers;
    for (const Node* const node : editor.readers(layer.inputs[0].value)) {
      const auto found = by_first_node_.find(node_id(*node));
      if (found == by_first_node_.end() || found->second->input_factors != first.input_factors ||
          rank(found->second->annotation->layer) != rank(layer)) {
        continue;
      }
      readers.push_back(found->second);
      by_first_node_.erase(found);
    }
    return readers;
  }

  void smooth(Editor& editor, const SmoothedReaders& readers) {
    const Layer& first = readers[0]->annotation->layer;
    const std::vector<float>& factors = readers[0]->input_factors;
    const std::string value = first.inputs[0].value;
    for (TunedLayer* const reader : readers) multiply_inputs(editor, reader->annotation->layer, factors);
    Fold fold;
    if (find_fold(editor, first, std::ssize(factors), value, std::ssize(readers), fold))
      return apply_fold(editor, first, inverses_of(factors), fold);
    const std::string multipliers =
        editor.add_constant(value + "_smoothing", input_multipliers(first, factors));
    const std::string product = editor.add(value + "_smoothed", "Mul", {value, multipliers});
    for (TunedLayer* const reader : readers) {
      Edge& input = reader->annotation->layer.inputs[0];
      input.value = product;
      editor.set_input(*editor.producer(input.node), input.input, input.value);
    }
  }

  // Walks upstream from `value`, which only `readers` nodes may read, to something with a factor for each of
  // the `channels` that `layer` reads.
  bool find_fold(const Editor& editor, const Layer& layer, Index channels, const std::string& value,
                 Index readers, Fold& fold) const {
    const Node* const node = editor.producer(value);
    const std::vector<const Node*>& all = editor.readers(value);
    if (node == nullptr || node_id(*node) != value || editor.is_output(value) || new_names_.contains(value) ||
        std::ssize(all) - std::ranges::count_if(all, reads_shape_alone) != readers) {
      return false;
    }
    if (const auto found = by_output_.find(value); found != by_output_.end())
      return end_at_layer(*found->second, layer, channels, fold);
    if (rounded_nodes_.contains(value) || !node->domain.empty()) return false;
    fold.values.push_back(value);
    if (end_at_constants(editor, *node, layer, channels, fold)) return true;
    for (const std::size_t input : inputs_to_follow(editor, *node, layer)) {
      Fold longer = fold;
      if (node->is("Add")) longer.constants.emplace_back(node, 1 - input);
      longer.passes_reshape |= node->is("Reshape");
      if (node->is("Add") || node->is("Mul"))
        longer.has_operand_of_other_width |= Channels(editor, types_).size(node->inputs[input]) != channels;
      if (longer.passes_reshape && longer.has_operand_of_other_width) continue;
      if (!find_fold(editor, layer, channels, node->inputs[input], 1, longer)) continue;
      fold = std::move(longer);
      return true;
    }
    return false;
  }

  // Those whose positive factors reach the node's result. A linear layer's channels are the last axis, which
  // broadcasting keeps, and so does a Reshape between two values that both end in those channels.
  static std::vector<std::size_t> inputs_to_follow(const Editor& editor, const Node& node,
                                                   const Layer& layer) {
    if (node.is("Relu") || node.is("LeakyRelu")) return {0};
    if (layer.kernel == Layer::Kernel::conv) {
      const bool pools = node.is("MaxPool") || node.is("AveragePool") || node.is("GlobalAveragePool");
      return pools ? std::vector<std::size_t>{0} : std::vector<std::size_t>{};
    }
    if (node.is("Reshape")) return {0};
    if (node.is("Mul")) return {0, 1};
    for (const std::size_t input : {0, 1}) {
      if (node.is("Add") && editor.constant(node.inputs[1 - input]) != nullptr) return {input};
    }
    return {};
  }

  static bool end_at_layer(TunedLayer& source, const Layer& layer, Index channels, Fold& fold) {
    const Layer& earlier = source.annotation->layer;
    const Weight& weight = earlier.weights[0];
    if (weight.constant.dtype() != DType::f32 || weight.layout.rows() != channels ||
        weight.constant.shape().size() != layer.weights[0].constant.shape().size() ||
        !has_independent_outputs(*source.annotation)) {
      return false;
    }
    fold.layer = &source;
    std::ranges::copy(earlier.nodes, std::back_inserter(fold.values));
    return true;
  }

  static bool end_at_constants(const Editor& editor, const Node& node, const Layer& layer, Index channels,
                               Fold& fold) {
    const auto has_shape = [&](std::size_t input, const Shape& shape) {
      const Constant* const constant = editor.constant(node.inputs[input]);
      if (constant == nullptr || constant->dtype() != DType::f32) return false;
      const Shape& own = constant->shape();
      return own.size() >= shape.size() && constant->size() == channels &&
             std::equal(shape.rbegin(), shape.rend(), own.rbegin());
    };
    for (const std::size_t input : {0, 1}) {
      if (!node.is("Mul") || !has_shape(input, along_channels(layer, std::vector<float>(channels)).shape()))
        continue;
      fold.constants.emplace_back(&node, input);
      return true;
    }
    const bool is_norm = layer.kernel == Layer::Kernel::conv
                             ? node.is("BatchNormalization") || node.is("InstanceNormalization") ||
                                   node.is("GroupNormalization")
                             : node.is("LayerNormalization") || node.is("RMSNormalization");
    if (!is_norm || !has_shape(1, {channels}) || (node.has_input(2) && !has_shape(2, {channels})))
      return false;
    fold.constants.emplace_back(&node, 1);
    if (node.has_input(2)) fold.constants.emplace_back(&node, 2);
    return true;
  }

  void apply_fold(Editor& editor, const Layer& reader, const std::vector<float>& inverses, const Fold& fold) {
    for (const auto& [node, input] : fold.constants) {
      const Tensor factors =
          node->is("Mul") ? along_channels(reader, inverses) : Tensor::from({std::ssize(inverses)}, inverses);
      const std::string& name = node->inputs[input];
      const Tensor product = compute("Mul", {editor.constant(name)->load(), factors});
      editor.set_input(*node, input, editor.add_constant(name + "_smoothed", product));
    }
    if (fold.layer != nullptr) {
      fold.layer->output_factors = inverses;
      multiply_outputs(editor, fold.layer->annotation->layer, inverses);
    }
    for (const std::string& value : fold.values) new_names_[value] = editor.fresh_name(value + "_smoothed");
  }

  KnownTypes types_;
  std::unordered_set<std::string> rounded_nodes_;
  std::unordered_map<std::string, TunedLayer*> by_output_;
  std::unordered_map<std::string, TunedLayer*> by_first_node_;  // those still to be smoothed
  std::unordered_map<std::string, std::string> new_names_;
};

using Rename = FunctionRef<void(std::string&)>;

void rename_values(Graph& graph, Rename rename) {
  for (Node& node : graph.nodes) {
    std::ranges::for_each(node.inputs, rename);
    std::ranges::for_each(node.outputs, rename);
    edit_subgraphs(node, [&](Graph& subgraph) { rename_values(subgraph, rename); });
  }
}

void rename_values(Layer& layer, Rename rename) {
  std::ranges::for_each(layer.nodes, rename);
  rename(layer.output);
  for (Edge& input : layer.inputs) {
    rename(input.node);
    rename(input.value);
  }
  for (Weight& weight : layer.weights) rename(weight.edge.node);
  if (layer.bias) rename(layer.bias->edge.node);
}

// The sum takes over the product's name.
Edge add_bias_node(Editor& editor, Layer& layer, const std::string& bias) {
  const std::string result = layer.nodes[0];
  const std::string product = editor.fresh_name(result + "_product");
  Node renamed = *editor.producer(result);
  renamed.outputs[0] = product;
  editor.replace(*editor.producer(result), std::move(renamed));
  editor.add({"Add", {product, bias}, {result}});
  layer.nodes.insert(layer.nodes.begin(), product);
  layer.inputs[0].node = layer.weights[0].edge.node = product;
  return {result, 1, bias};
}

}  // namespace

void apply_smoothing(Graph& graph, Annotations& annotations, std::span<TunedLayer> layers) {
  if (std::ranges::all_of(layers, [](const TunedLayer& layer) { return layer.input_factors.empty(); }))
    return;
  Smoother smoother(layers, infer_types(graph));
  edit_graphs(graph, [&](Editor& editor) { smoother.edit(editor); });
  const auto rename = [&](std::string& value) {
    const auto found = smoother.new_names().find(value);
    if (found != smoother.new_names().end()) value = found->second;
  };
  rename_values(graph, rename);
  for (Annotation& annotation : annotations.layers) rename_values(annotation.layer, rename);
}

Tensor input_multipliers(const Layer& layer, std::span<const float> factors) {
  return along_channels(layer, inverses_of(factors));
}

void add_to_bias(Editor& editor, Layer& layer, const Tensor& terms) {
  if (layer.bias) {
    const Constant& bias = layer.bias->constant;
    return replace_weight(editor, *layer.bias, "_corrected", compute("Add", {bias.load(), terms}));
  }
  const Constant bias = terms.clone();
  Edge edge{layer.nodes[0], 2, editor.add_constant(layer.weights[0].edge.value + "_bias", bias)};
  if (const Node& first = *editor.producer(edge.node); first.is("MatMul")) {
    edge = add_bias_node(editor, layer, edge.value);
  } else {
    editor.set_input(first, edge.input, edge.value);
  }
  layer.bias = Weight{edge, bias, {.inner = terms.size()}};
}

}  // namespace bitwright
