#include "quantize/layers/layers.h"

#include <algorithm>

#include "base/dtype.h"
#include "graph/pattern.h"

namespace bitwright {
namespace {

Edge edge(const Node& node, std::size_t input) { return {node_id(node), input, node.inputs[input]}; }

const Constant* real_constant(const Editor& editor, const Node& node, std::size_t input) {
  const Constant* const constant = node.has_input(input) ? editor.constant(node.inputs[input]) : nullptr;
  return constant != nullptr && is_floating(constant->dtype()) && constant->size() > 0 ? constant : nullptr;
}

// One row for each index of the axes from `first` up to `last`.
RowLayout rows_along(const Shape& shape, Index first, Index last) {
  return {1, element_count(shape, 0, first), element_count(shape, first, last),
          element_count(shape, last, rank_of(shape))};
}

// A stack of matrices whose rows are summed over, or whose columns are.
RowLayout matrix_layout(const Shape& shape, bool sums_last_axis) {
  const Index rank = rank_of(shape);
  if (sums_last_axis || rank < 2) return rows_along(shape, 0, std::max<Index>(rank - 1, 0));
  return {element_count(shape, 0, rank - 2), shape[rank - 2], shape[rank - 1], 1};
}

Layer layer_of(const Node& node) { return {.nodes = {node_id(node)}, .output = node_id(node)}; }

void take_bias(const Editor& editor, const Node& node, std::size_t input, Layer& layer) {
  if (const Constant* const bias = real_constant(editor, node, input)) {
    layer.bias = Weight{edge(node, input), *bias, {.inner = bias->size()}};
  }
}

// The kernels take a bias only as a constant with one value for each channel.
bool has_plain_bias(const Node& node, const Layer& layer) {
  const Shape expected = {layer.weights[0].layout.rows()};
  return !node.has_input(2) || (layer.bias && layer.bias->constant.shape() == expected);
}

// The weight behind an operand. Exporters may repeat it to a size that is known only at run time.
std::optional<Weight> matrix_operand(const Editor& editor, const Node& node, std::size_t input,
                                     bool sums_last_axis) {
  const Node* reader = &node;
  while (real_constant(editor, *reader, input) == nullptr) {
    reader = editor.producer(reader->inputs[input]);
    input = 0;
    if (reader == nullptr || !(reader->is("Expand") || reader->is("Tile") || reader->is("Reshape"))) {
      return std::nullopt;
    }
  }
  const Constant& constant = *real_constant(editor, *reader, input);
  return Weight{edge(*reader, input), constant, matrix_layout(constant.shape(), sums_last_axis)};
}

void take_bias_add(const Surroundings& around, Layer& layer) {
  using namespace pattern;
  static const Pattern biased = op("Add", {op("MatMul", {}), constant("bias")});
  const Node* const add = around.editor.sole_reader(layer.output, "Add");
  const std::optional<Match> found = add != nullptr ? match(around.editor, *add, biased) : std::nullopt;
  if (!found) return;
  const Shape& shape = around.editor.constant((*found)["bias"])->shape();
  const Index channels = layer.weights[0].layout.rows();
  const auto product = around.types.find(layer.output);
  if (shape.empty() || shape.back() != channels || element_count(shape) != channels) return;
  if (rank_of(shape) > (product != around.types.end() ? product->second.rank() : 1)) return;
  take_bias(around.editor, *add, add->inputs[0] == layer.output ? 1 : 0, layer);
  layer.nodes.push_back(node_id(*add));
  layer.output = node_id(*add);
}

// A constant operand has a row for each index of the letters that reach the result.
RowLayout einsum_layout(std::string equation, std::size_t operand, const Shape& shape) {
  std::erase(equation, ' ');
  const std::size_t arrow = std::min(equation.find("->"), equation.size());
  std::size_t start = 0;
  for (std::size_t i = 0; i < operand; ++i) start = equation.find(',', start) + 1;
  const std::string letters = equation.substr(start, std::min(equation.find(',', start), arrow) - start);
  const auto is_kept = [&](char letter) { return equation.find(letter, arrow) != std::string::npos; };
  const auto first = std::ranges::find_if(letters, is_kept);
  if (letters.size() != shape.size() || first == letters.end()) return matrix_layout(shape, true);
  return rows_along(shape, first - letters.begin(),
                    std::find_if_not(first, letters.end(), is_kept) - letters.begin());
}

std::optional<Layer> find_einsum(const Editor& editor, const Node& node) {
  Layer layer = layer_of(node);
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    const Constant* const weight = real_constant(editor, node, i);
    if (weight == nullptr) {
      layer.inputs.push_back(edge(node, i));
    } else {
      const auto equation = node.get<std::string>("equation", "");
      layer.weights.push_back({edge(node, i), *weight, einsum_layout(equation, i, weight->shape())});
    }
  }
  return layer.weights.empty() ? std::nullopt : std::optional(layer);
}

std::optional<Layer> find_conv(const Surroundings& around, const Node& node) {
  const Constant* const weight = node.is("Conv") ? real_constant(around.editor, node, 1) : nullptr;
  if (weight == nullptr || weight->shape().size() < 3) return std::nullopt;
  Layer layer = layer_of(node);
  layer.inputs = {edge(node, 0)};
  layer.weights = {{edge(node, 1), *weight, rows_along(weight->shape(), 0, 1)}};
  take_bias(around.editor, node, 2, layer);
  if (has_plain_bias(node, layer)) layer.kernel = Layer::Kernel::conv;
  return layer;
}

using LayerFinder = decltype(LayerPattern::find);

template <std::size_t kSpatialAxes>
std::optional<Layer> find_conv_over(const Surroundings& around, const Node& node) {
  std::optional<Layer> layer = find_conv(around, node);
  return layer && layer->weights[0].constant.shape().size() == kSpatialAxes + 2 ? layer : std::nullopt;
}

template <LayerFinder kFindFirst>
std::optional<Layer> find_with_relu(const Surroundings& around, const Node& node) {
  std::optional<Layer> layer = kFindFirst(around, node);
  if (!layer) return std::nullopt;
  const std::vector<const Node*>& readers = around.editor.readers(layer->output);
  const auto relu = std::ranges::find_if(readers, [](const Node* reader) { return reader->is("Relu"); });
  if (relu == readers.end()) return std::nullopt;
  if (around.editor.sole_reader(layer->output) == nullptr)
    layer->obstacle = "the convolution's result has another user besides the Relu";
  layer->nodes.push_back(node_id(**relu));
  layer->output = node_id(**relu);
  return layer;
}

std::optional<Layer> find_conv_transpose(const Surroundings& around, const Node& node) {
  const Constant* const weight = node.is("ConvTranspose") ? real_constant(around.editor, node, 1) : nullptr;
  if (weight == nullptr || weight->shape().size() < 3) return std::nullopt;
  const Shape& shape = weight->shape();
  const auto groups = node.get<Index>("group", 1);
  if (groups < 1 || shape[0] % groups != 0) return std::nullopt;
  Layer layer = layer_of(node);
  layer.inputs = {edge(node, 0)};
  const RowLayout layout{groups, shape[0] / groups, shape[1], element_count(shape, 2, rank_of(shape))};
  layer.weights = {{edge(node, 1), *weight, layout}};
  take_bias(around.editor, node, 2, layer);
  return layer;
}

// A table whose entries are looked up, or, as for positions, cut out.
std::optional<Layer> find_embedding(const Surroundings& around, const Node& node) {
  if (!node.is("Gather") && !node.is("GatherND") && !node.is("Slice")) return std::nullopt;
  const Constant* const table = real_constant(around.editor, node, 0);
  if (table == nullptr || table->shape().size() < 2) return std::nullopt;
  const auto axis = node.get<Index>("axis", 0);
  const bool takes_rows = node.is("Gather") && (axis == 0 || axis == -rank_of(table->shape()));
  Layer layer = layer_of(node);
  const RowLayout layout =
      takes_rows ? rows_along(table->shape(), 0, 1) : matrix_layout(table->shape(), true);
  layer.weights = {{edge(node, 0), *table, layout}};
  if (takes_rows) layer.kernel = Layer::Kernel::lookup;
  return layer;
}

std::optional<Layer> find_recurrent(const Editor& editor, const Node& node, std::string_view op) {
  if (!node.is(op)) return std::nullopt;
  Layer layer = layer_of(node);
  layer.inputs = {edge(node, 0)};
  for (const std::size_t i : {1, 2}) {
    const Constant* const weight = real_constant(editor, node, i);
    if (weight != nullptr)
      layer.weights.push_back({edge(node, i), *weight, matrix_layout(weight->shape(), true)});
  }
  take_bias(editor, node, 3, layer);
  return layer.weights.empty() ? std::nullopt : std::optional(layer);
}

std::optional<Layer> find_gru(const Surroundings& around, const Node& node) {
  return find_recurrent(around.editor, node, "GRU");
}
std::optional<Layer> find_lstm(const Surroundings& around, const Node& node) {
  return find_recurrent(around.editor, node, "LSTM");
}
std::optional<Layer> find_rnn(const Surroundings& around, const Node& node) {
  return find_recurrent(around.editor, node, "RNN");
}

// An operator whose inputs are all float activations, and none a constant.
std::optional<Layer> find_plain(const Surroundings& around, const Node& node, std::string_view op) {
  const auto is_constant = [&](const std::string& input) { return around.editor.constant(input) != nullptr; };
  if (!node.is(op) || std::ranges::any_of(node.inputs, is_constant)) return std::nullopt;
  return layer_on_activations(around, node, node.inputs.size());
}

std::optional<Layer> find_relu(const Surroundings& around, const Node& node) {
  return find_plain(around, node, "Relu");
}
std::optional<Layer> find_softmax(const Surroundings& around, const Node& node) {
  return find_plain(around, node, "Softmax");
}

// A normalization's scale and bias stay float.
std::optional<Layer> find_layer_norm(const Surroundings& around, const Node& node) {
  return node.is("LayerNormalization") ? layer_on_activations(around, node, 1) : std::nullopt;
}
std::optional<Layer> find_rms_norm(const Surroundings& around, const Node& node) {
  return node.is("RMSNormalization") ? layer_on_activations(around, node, 1) : std::nullopt;
}

std::optional<Layer> find_matmul(const Surroundings& around, const Node& node) {
  return find_linear(around, node) ? std::nullopt : find_plain(around, node, "MatMul");
}

// What is added just before a softmax is a mask.
std::optional<Layer> find_add(const Surroundings& around, const Node& node) {
  if (!node.is("Add") || around.editor.sole_reader(node_id(node), "Softmax") != nullptr) return std::nullopt;
  return find_plain(around, node, "Add");
}

// The sum of a calibrated convolution's result and a tensor that is rounded anyway, or is another such
// result.
std::optional<Layer> find_residual_add(const Surroundings& around, const Node& node) {
  std::optional<Layer> layer = find_add(around, node);
  if (!layer) return std::nullopt;
  const auto is_calibrated_conv = [&](const Node* other) {
    return other != nullptr && other->is("Conv") && around.calibrated.contains(node_id(*other));
  };
  const auto is_result = [&](const Edge& input) {
    return is_calibrated_conv(around.editor.producer(input.value));
  };
  const auto is_rounded = [&](const Edge& input) {
    return is_result(input) || std::ranges::any_of(around.editor.readers(input.value), is_calibrated_conv);
  };
  const bool fits =
      std::ranges::any_of(layer->inputs, is_result) && std::ranges::all_of(layer->inputs, is_rounded);
  return fits ? layer : std::nullopt;
}

std::optional<Layer> find_concat(const Surroundings& around, const Node& node) {
  std::optional<Layer> layer = find_plain(around, node, "Concat");
  if (layer) layer->shares_scaling = true;
  return layer;
}

// Its first node is the Softmax, and its inputs are Q, K and V.
std::optional<Layer> find_attention(const Surroundings& around, const Node& node) {
  std::optional<AttentionMatch> match = match_attention(around.editor, around.types, node).match;
  if (!match) return std::nullopt;
  Layer layer{.nodes = {node_id(node)}, .output = node_id(*match->result)};
  for (const Node* part : match->nodes) {
    if (part != &node) layer.nodes.push_back(node_id(*part));
    for (std::size_t i = 0; i < part->inputs.size(); ++i) {
      const std::string& value = part->inputs[i];
      if (value == match->q || value == match->k || value == match->v)
        layer.inputs.push_back({node_id(*part), i, value});
    }
  }
  // The layer outlives the editor that these point into.
  match->scores = match->softmax = match->result = nullptr;
  match->nodes.clear();
  layer.attention = std::move(match);
  return layer;
}

}  // namespace

const std::string& node_id(const Node& node) {
  static const std::string none;
  const auto first = std::ranges::find_if_not(node.outputs, &std::string::empty);
  return first == node.outputs.end() ? none : *first;
}

Index Layer::weight_count() const {
  Index count = 0;
  for (const Weight& weight : weights) count += weight.constant.size();
  return count;
}

std::optional<Layer> find_linear(const Surroundings& around, const Node& node) {
  const Editor& editor = around.editor;
  if (node.is("Einsum")) return find_einsum(editor, node);
  if (!node.is("MatMul") && !node.is("Gemm")) return std::nullopt;
  Layer layer = layer_of(node);
  const std::optional<Weight> right = matrix_operand(editor, node, 1, node.get<Index>("transB", 0) != 0);
  const std::optional<Weight> weight =
      right ? right : matrix_operand(editor, node, 0, node.get<Index>("transA", 0) == 0);
  if (!weight) return std::nullopt;
  layer.weights = {*weight};
  layer.inputs = {edge(node, right ? 0 : 1)};
  take_bias(editor, node, 2, layer);
  if (right && right->edge.node == node_id(node) && right->constant.shape().size() == 2 &&
      has_plain_bias(node, layer)) {
    layer.kernel = Layer::Kernel::linear;
    if (node.is("MatMul")) take_bias_add(around, layer);
  }
  return layer;
}

std::optional<Layer> layer_on_activations(const Surroundings& around, const Node& node, std::size_t count) {
  Layer layer = layer_of(node);
  for (std::size_t i = 0; i < count; ++i) {
    const auto type = around.types.find(node.inputs[i]);
    if (type != around.types.end() && type->second.dtype != DType::f32) return std::nullopt;
    layer.inputs.push_back(edge(node, i));
  }
  return layer;
}

bool is_bias_add(const Surroundings& around, const Node& node) {
  return node.is("Add") && std::ranges::any_of(node.inputs, [&](const std::string& input) {
           const Node* const product = around.editor.producer(input, "MatMul");
           const std::optional<Layer> layer =
               product != nullptr ? find_linear(around, *product) : std::nullopt;
           return layer && layer->output == node_id(node);
         });
}

const std::vector<LayerPattern>& layer_patterns() {
  // clang-format off
  static const std::vector<LayerPattern> patterns = {
      // name, finder, weights, activations, run-time scales, special case,
      //     first operators, what they need
      {"linear", find_linear, true, true, true, false,
          {"Gemm", "MatMul", "Einsum"}, "a constant float operand"},
      {"conv", find_conv, true, true, true, false,
          {"Conv"}, "constant weights"},
      {"conv1d", find_conv_over<1>, true, true, true, true,
          {"Conv"}, "constant weights and one spatial axis"},
      {"conv2d", find_conv_over<2>, true, true, true, true,
          {"Conv"}, "constant weights and two spatial axes"},
      {"conv_relu", find_with_relu<find_conv>, true, true, true, true,
          {"Conv"}, "constant weights and a Relu after it"},
      {"conv1d_relu", find_with_relu<find_conv_over<1>>, true, true, true, true,
          {"Conv"}, "constant weights, one spatial axis and a Relu after it"},
      {"conv2d_relu", find_with_relu<find_conv_over<2>>, true, true, true, true,
          {"Conv"}, "constant weights, two spatial axes and a Relu after it"},
      {"conv_transpose", find_conv_transpose, true, true, false, false,
          {"ConvTranspose"}, "constant weights"},
      {"embedding", find_embedding, true, false, false, false,
          {"Gather", "GatherND", "Slice"}, "a constant float table"},
      {"gru", find_gru, true, true, false, false,
          {"GRU"}, "constant weights"},
      {"lstm", find_lstm, true, true, false, false,
          {"LSTM"}, "constant weights"},
      {"rnn", find_rnn, true, true, false, false,
          {"RNN"}, "constant weights"},
      {"attention", find_attention, false, true, true, true,
          {"Softmax"}, "a product before it and one after it, as in an attention"},
      {"matmul", find_matmul, false, true, false, false,
          {"MatMul"}, "float32 operands that are not a linear layer's"},
      {"add", find_add, false, true, false, false,
          {"Add"}, "two float32 activations, neither a bias nor a mask"},
      {"residual_add", find_residual_add, false, true, false, true,
          {"Add"}, "a calibrated convolution's result and another rounded tensor"},
      {"concat", find_concat, false, true, false, false,
          {"Concat"}, "float32 activations"},
      {"relu", find_relu, false, true, false, false,
          {"Relu"}, "a float32 input"},
      {"layer_norm", find_layer_norm, false, true, false, false,
          {"LayerNormalization"}, "a float32 input"},
      {"softmax", find_softmax, false, true, false, false,
          {"Softmax"}, "a float32 input"},
      {"rms_norm", find_rms_norm, false, false, false, false,
          {"RMSNormalization"}, "a float32 input"},
  };
  // clang-format on
  return patterns;
}

}  // namespace bitwright
