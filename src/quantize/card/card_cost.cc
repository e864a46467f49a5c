#include "quantize/card/card_cost.h"

#include <algorithm>
#include <cmath>

namespace bitwright {
namespace {

constexpr Index kCyclesPerPhase = 16;  // of one tile product on one core, whatever the formats

Index tiles_along(Index size) { return ceil_div(size, kEngineTile); }

// The last two axes are padded.
Index tiles_of(Shape shape) {
  shape.insert(shape.begin(), 2, 1);
  const Index rank = rank_of(shape);
  return element_count(shape, 0, rank - 2) * tiles_along(shape[rank - 2]) * tiles_along(shape[rank - 1]);
}

Index tile_bytes_of(const Format& format) {
  return std::llround(bits_per_value(format) * kEngineTile * kEngineTile / 8);
}

std::optional<Shape> known_shape(const KnownTypes& types, const std::string& value) {
  const auto found = types.find(value);
  return found == types.end() ? std::nullopt : found->second.fixed_shape();
}

TileWork weight_work(const Layer& layer) {
  TileWork work;
  for (const Weight& weight : layer.weights) {
    const RowLayout& layout = weight.layout;
    const bool is_matrix = layout.rows() * layout.row_length() == weight.constant.size();
    work.depth = tiles_along(layout.row_length());
    work.weights += is_matrix ? layout.groups * tiles_along(layout.channels) * work.depth
                              : tiles_of(weight.constant.shape());
  }
  if (layer.bias) work.bias = tiles_along(layer.bias->constant.size());
  return work;
}

// A convolution's pixels are the rows of one matrix. A linear layer's leading axes each have their own.
TileWork product_work(const Layer& layer, const Shape& input, const Shape& output) {
  TileWork work = weight_work(layer);
  const Index columns = std::max<Index>(layer.weights[0].layout.rows(), 1);
  const bool is_conv = layer.kernel == Layer::Kernel::conv;
  const auto as_matrix = [&](const Shape& shape) {
    return is_conv ? Shape{element_count(shape) / std::max<Index>(shape[1], 1), shape[1]} : shape;
  };
  work.inputs = tiles_of(as_matrix(input));
  work.outputs = tiles_of(as_matrix(output));
  work.products = work.outputs / tiles_along(columns) * work.weights;
  return work;
}

// Scores stay on the cores. Masked tiles are counted like any other.
TileWork attention_work(const Shape& q, const Shape& k, const Shape& v, const Shape& output) {
  const Index query_tiles = tiles_of(output) / std::max<Index>(tiles_along(output.back()), 1);
  const Index key_tiles = tiles_along(v[v.size() - 2]);
  return {.products = query_tiles * key_tiles * (tiles_along(q.back()) + tiles_along(v.back())),
          .inputs = tiles_of(q) + tiles_of(k) + tiles_of(v),
          .outputs = tiles_of(output)};
}

// A split layer's operands are three times as deep, and a tile more for the bias. They are stored as float32.
TileWork as_split(TileWork work) {
  const Index depth = std::max<Index>(work.depth, 1);
  for (Index* count : {&work.products, &work.inputs, &work.weights})
    *count = *count / depth * (3 * depth + 1);
  work.bias = 0;
  return work;
}

Index weight_bytes_of(const TileWork& work, const Annotation& settings) {
  return work.weights * tile_bytes_of(settings.weights) +
         work.bias * tile_bytes_of(settings.bias.value_or(find_format("f32")));
}

}  // namespace

std::optional<TileWork> count_tile_work(const Layer& layer, const KnownTypes& types) {
  std::vector<std::string> values = {layer.output};
  if (layer.attention) {
    values.insert(values.end(), {layer.attention->q, layer.attention->k, layer.attention->v});
  } else if (layer.weights.size() == 1 && layer.inputs.size() == 1) {
    values.push_back(layer.inputs[0].value);
  } else {
    return std::nullopt;
  }
  std::vector<Shape> shapes;
  for (const std::string& value : values) {
    const std::optional<Shape> shape = known_shape(types, value);
    if (!shape || (layer.attention && shape->size() < 2)) return std::nullopt;
    shapes.push_back(*shape);
  }
  return layer.attention ? attention_work(shapes[1], shapes[2], shapes[3], shapes[0])
                         : product_work(layer, shapes[1], shapes[0]);
}

TileWork least_tile_work(const Layer& layer) {
  if (layer.weights.empty()) return {.products = 2, .inputs = 3, .outputs = 1};
  TileWork work = weight_work(layer);
  work.products = work.weights;
  work.inputs = work.depth;
  work.outputs = tiles_along(layer.weights[0].layout.rows());
  return work;
}

CardCost estimate_cost(const Card& card, const TileWork& plain, const Annotation& settings) {
  const TileWork work = settings.arithmetic.split ? as_split(plain) : plain;
  CardCost cost{.weight_bytes = weight_bytes_of(work, settings),
                .activation_bytes = work.inputs * tile_bytes_of(settings.activations) +
                                    work.outputs * tile_bytes_of(settings.outputs)};
  // No two cores share a tile of the result.
  const auto cores = static_cast<double>(std::clamp<Index>(work.outputs, 1, card.cores));
  const double computing = static_cast<double>(work.products) * kCyclesPerPhase *
                           settings.arithmetic.phases() / (cores * card.utilization);
  const double moving =
      static_cast<double>(cost.weight_bytes + cost.activation_bytes) / card.bandwidth * card.clock;
  cost.cycles = static_cast<Index>(std::ceil(std::max(computing, moving)));
  return cost;
}

Index card_weight_bytes(const Annotation& annotation) {
  const TileWork work = weight_work(annotation.layer);
  return weight_bytes_of(annotation.arithmetic.split ? as_split(work) : work, annotation);
}

}  // namespace bitwright
