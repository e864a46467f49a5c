// Moving into a Conv or Gemm what exporters leave around it.
#include <algorithm>
#include <cmath>

#include "base/input_limits.h"
#include "graph/pattern.h"
#include "graph/row_layout.h"
#include "rewrite/simplify.h"
#include "rewrite/simplify_passes.h"

namespace bitwright {
namespace {

// y = x * factor + term, for each channel. With no factors, only the terms are added.
struct ChannelAffine {
  std::vector<float> factors;
  std::vector<float> terms;
};

const Constant* float_constant(const Editor& editor, const Node& node, std::size_t input) {
  const Constant* const constant = node.has_input(input) ? editor.constant(node.inputs[input]) : nullptr;
  return constant != nullptr && constant->dtype() == DType::f32 ? constant : nullptr;
}

// `count` values, from a constant that has that many or one.
std::vector<float> spread(const Constant& constant, Index count) {
  const Tensor tensor = constant.load();
  const std::span<const float> values = tensor.values<float>();
  return values.size() == 1 ? std::vector<float>(count, values[0])
                            : std::vector(values.begin(), values.end());
}

// Whether the constant broadcasts along axis 1 alone, against a tensor of `rank`.
bool is_per_channel(const Constant& constant, Index rank, Index channels) {
  const Index axis = 1 - (rank - rank_of(constant.shape()));
  if (axis > 1) return false;
  return constant.size() == 1 ||
         (axis >= 0 && constant.size() == channels && constant.shape()[axis] == channels);
}

Constant scale_channels(const Constant& weight, RowLayout layout, std::vector<float> factors) {
  return {weight.type(), [weight, layout, factors = std::move(factors)] {
            const Tensor source = weight.load();
            Tensor result(DType::f32, weight.shape());
            const float* in = source.values<float>().data();
            float* out = result.values<float>().data();
            for (Index block = 0; block < layout.groups * layout.outer; ++block) {
              for (Index channel = 0; channel < layout.channels; ++channel) {
                const float factor = factors[block / layout.outer * layout.channels + channel];
                for (Index i = 0; i < layout.inner; ++i) *out++ = *in++ * factor;
              }
            }
            return result;
          }};
}

std::optional<RowLayout> channel_layout(const Node& layer, const Shape& weight) {
  const Index rank = rank_of(weight);
  if (rank < 2 || element_count(weight) == 0) return std::nullopt;
  if (layer.is("Conv") || (layer.is("Gemm") && rank == 2 && layer.get<Index>("transB", 0) != 0)) {
    return RowLayout{1, 1, weight[0], element_count(weight, 1, rank)};
  }
  const Index groups = layer.get<Index>("group", 1);
  const bool sums_first_axis = layer.is("ConvTranspose") || (layer.is("Gemm") && rank == 2);
  if (!sums_first_axis || groups < 1 || weight[0] % groups != 0) return std::nullopt;
  return RowLayout{groups, weight[0] / groups, weight[1], element_count(weight, 2, rank)};
}

std::optional<ChannelAffine> batch_norm_affine(const Editor& editor, const Node& node, Index channels) {
  if (node.get<Index>("training_mode", 0) != 0 || node.has_output(1) || node.has_output(2))
    return std::nullopt;
  std::vector<std::vector<float>> parts;  // scale, bias, mean, variance
  for (std::size_t i = 1; i <= 4; ++i) {
    const Constant* const part = float_constant(editor, node, i);
    if (part == nullptr || part->shape() != Shape{channels}) return std::nullopt;
    parts.push_back(spread(*part, channels));
  }
  const double epsilon = node.get<float>("epsilon", 1e-5F);
  ChannelAffine affine;
  for (Index c = 0; c < channels; ++c) {
    const double factor = parts[0][c] / std::sqrt(parts[3][c] + epsilon);
    affine.factors.push_back(static_cast<float>(factor));
    affine.terms.push_back(static_cast<float>(parts[1][c] - parts[2][c] * factor));
  }
  return affine;
}

// What `node` does to its input `data`, a tensor of `rank`.
std::optional<ChannelAffine> affine_of(const Editor& editor, const Node& node, std::size_t data, Index rank,
                                       Index channels) {
  if (node.is("BatchNormalization")) return batch_norm_affine(editor, node, channels);
  const Constant* const other = float_constant(editor, node, 1 - data);
  if (other == nullptr || !is_per_channel(*other, rank, channels)) return std::nullopt;
  if (node.is("Add")) return ChannelAffine{{}, spread(*other, channels)};
  return ChannelAffine{spread(*other, channels), std::vector<float>(channels, 0)};
}

// A MatMul of matrices, with or without a bias, becomes a Gemm so that the batch norm after it can fold.
void make_gemm_before(Editor& editor, const Node& norm, const KnownTypes& types) {
  using namespace pattern;
  static const Pattern product = op("MatMul", {value("x"), constant("w")});
  static const Pattern layer = either({op("Add", {product, constant("b")}), product});
  const Node* const last = editor.producer(norm.inputs[0]);
  const std::optional<Match> found = last != nullptr ? match(editor, *last, layer) : std::nullopt;
  if (!found || !is_enclosed(editor, *found)) return;
  const KnownType* const x = find_type(types, (*found)["x"]);
  const Shape& weight = editor.constant((*found)["w"])->shape();
  if (x == nullptr || x->rank() != 2 || weight.size() != 2) return;
  Node gemm = *found->nodes.back();
  gemm.op = "Gemm";
  gemm.outputs = last->outputs;
  if (found->has("b")) {
    if (editor.constant((*found)["b"])->shape() != Shape{weight[1]}) return;
    gemm.inputs.push_back((*found)["b"]);
  }
  editor.replace(*last, std::move(gemm));
}

// Each fold wraps the weight's recipe once more, and loading it recurses as deep.
bool starts_long_chain(const Editor& editor, const Node* node) {
  constexpr int kLongestChain = 256;
  for (int length = 0; length < kLongestChain; ++length) {
    node = editor.sole_reader(node->outputs[0]);
    if (node == nullptr || !(node->is("Mul") || node->is("Add") || node->is("BatchNormalization")))
      return false;
  }
  return true;
}

bool fold_input(Editor& editor, const Node& node, std::size_t data) {
  const Node* const layer = editor.producer(node.inputs[data]);
  if (layer == nullptr || editor.sole_reader(node.inputs[data]) == nullptr) return false;
  const Constant* const weight = float_constant(editor, *layer, 1);
  const std::optional<RowLayout> layout =
      weight != nullptr ? channel_layout(*layer, weight->shape()) : std::nullopt;
  if (!layout) return false;
  const Index channels = layout->rows();
  const Constant* const bias = float_constant(editor, *layer, 2);
  if (layer->has_input(2) && (bias == nullptr || bias->shape() != Shape{channels})) return false;
  std::optional<ChannelAffine> affine = affine_of(editor, node, data, rank_of(weight->shape()), channels);
  if (!affine || starts_long_chain(editor, &node)) return false;

  Node folded = *layer;
  std::vector<float> terms = bias != nullptr ? spread(*bias, channels) : std::vector<float>(channels, 0);
  if (!affine->factors.empty()) {
    // A scaled copy of a shared weight would have to be stored beside the original.
    if (editor.sole_reader(layer->inputs[1]) == nullptr) return false;
    if (!std::ranges::all_of(affine->factors, [](float factor) { return std::isfinite(factor); }))
      return false;
    folded.metadata.emplace(kSourceWeightKey, layer->inputs[1]);
    for (Index c = 0; c < channels; ++c) terms[c] *= affine->factors[c];
    folded.inputs[1] =
        editor.add_constant(layer->inputs[1], scale_channels(*weight, *layout, affine->factors));
  }
  for (Index c = 0; c < channels; ++c) terms[c] += affine->terms[c];
  const std::string bias_name = bias != nullptr ? layer->inputs[2] : layer->inputs[1] + "_offset";
  folded.inputs.resize(3);
  folded.inputs[2] = editor.add_constant(bias_name, Tensor::from({channels}, terms));
  folded.outputs = {node.outputs[0]};
  editor.replace(node, std::move(folded));
  return true;
}

std::string scaled(Editor& editor, const std::string& value, float factor) {
  if (factor == 1) return value;
  const std::string number = editor.add_constant(value + "_factor", Constant::scalar(factor));
  return editor.add(value + "_scaled", "Mul", {value, number});
}

}  // namespace

bool make_gemm_plain(Editor& editor, const Node& node) {
  const Constant* const weight = node.is("Gemm") ? float_constant(editor, node, 1) : nullptr;
  if (weight == nullptr || weight->shape().size() != 2) return false;
  const Index transposed = node.get<Index>("transB", 0) != 0 ? 1 : 0;
  const Index channels = weight->shape()[1 - transposed];
  const auto alpha = node.get<float>("alpha", 1);
  const auto beta = node.get<float>("beta", 1);
  const Constant* const bias = float_constant(editor, node, 2);
  const bool has_plain_bias =
      beta == 1 && (!node.has_input(2) || (bias != nullptr && bias->shape() == Shape{channels}));
  if (alpha == 1 && has_plain_bias && node.get<Index>("transA", 0) == 0) return false;

  Node gemm{"Gemm", {node.inputs[0], node.inputs[1]}, node.outputs, {{"transB", transposed}}, node.name};
  gemm.metadata = node.metadata;
  gemm.metadata.emplace(kSourceWeightKey, node.inputs[1]);
  if (node.get<Index>("transA", 0) != 0) {
    gemm.inputs[0] =
        editor.add(node.inputs[0] + "_transposed", "Transpose", {node.inputs[0]}, {{"perm", Shape{1, 0}}});
  }
  if (alpha != 1 && editor.sole_reader(node.inputs[1]) != nullptr) {
    gemm.inputs[1] =
        editor.add_constant(node.inputs[1], scale_channels(*weight, {.inner = weight->size()}, {alpha}));
  } else {
    gemm.inputs[0] = scaled(editor, gemm.inputs[0], alpha);
  }

  if (!node.has_input(2) || beta == 0) {
    editor.replace(node, std::move(gemm));
  } else if (bias != nullptr && is_per_channel(*bias, 2, channels)) {
    std::vector<float> terms = spread(*bias, channels);
    for (float& term : terms) term *= beta;
    gemm.inputs.push_back(editor.add_constant(node.inputs[2], Tensor::from({channels}, terms)));
    editor.replace(node, std::move(gemm));
  } else {
    gemm.outputs = {editor.fresh_name(node.outputs[0] + "_product")};
    const std::string product = editor.add(std::move(gemm)).outputs[0];
    const std::string name = node.name.empty() ? "" : node.name + "_add";
    editor.replace(node, {"Add", {product, scaled(editor, node.inputs[2], beta)}, node.outputs, {}, name});
  }
  return true;
}

bool fold_into_layer(Editor& editor, const Node& node, const KnownTypes& types) {
  if (node.is("BatchNormalization")) {
    make_gemm_before(editor, node, types);
    return fold_input(editor, node, 0);
  }
  return (node.is("Mul") || node.is("Add")) && (fold_input(editor, node, 0) || fold_input(editor, node, 1));
}

bool absorb_padding(Editor& editor, const Node& node) {
  const Node* const pad = node.is("Conv") ? editor.producer(node.inputs[0], "Pad") : nullptr;
  if (pad == nullptr || !pad->has_input(1) || pad->has_input(3)) return false;
  if (pad->get<std::string>("mode", "constant") != "constant") return false;
  if (pad->has_input(2) && number_in(editor, pad->inputs[2]) != 0.0) return false;
  if (node.get<std::string>("auto_pad", "NOTSET") != "NOTSET") return false;
  const Shape added = ints_in(editor, pad->inputs[1]).value_or(Shape());
  const Index rank = rank_of(added) / 2;
  if (rank < 3 || rank_of(added) != 2 * rank || std::ranges::min(added) < 0) return false;
  if (std::ranges::max(added) > kMostWindowSize) return false;
  if (added[0] != 0 || added[1] != 0 || added[rank] != 0 || added[rank + 1] != 0) return false;
  auto pads = node.get<Shape>("pads", Shape(2 * (rank - 2), 0));
  if (rank_of(pads) != 2 * (rank - 2)) return false;
  for (Index axis = 2; axis < rank; ++axis) {
    pads[axis - 2] += added[axis];
    pads[axis - 2 + rank - 2] += added[axis + rank];
  }
  Node padded = node;
  padded.inputs[0] = pad->inputs[0];
  padded.attributes.insert_or_assign("pads", pads);
  editor.replace(node, std::move(padded));
  return true;
}

}  // namespace bitwright
