#include "ops/layer_weights.h"

#include <algorithm>

#include "kernels/gemm/engine.h"
#include "ops/cast.h"
#include "ops/constant_parts.h"
#include "ops/operands.h"
#include "ops/strided.h"

namespace bitwright {
namespace {

Tensor transposed(const Tensor& tensor, const Shape& shape, const Shape& order) {
  const StridedCopy copy = StridedCopy::transposing(tensor.dtype(), shape, order);
  if (copy.moves_nothing()) return tensor;
  Tensor result(tensor.dtype(), permuted(shape, order));
  ThreadPool pool(1);
  copy.run(pool, tensor.bytes(), result.bytes());
  return result;
}

// In the order of FilterShape's matrix, [column][k].
Tensor as_matrix(LayerKind kind, const Tensor& values, Index output_axis, const FilterShape& shape) {
  if (kind == LayerKind::linear)
    return output_axis == 0 ? values : transposed(values, values.shape(), {1, 0});
  const Index inputs = shape.inputs / shape.groups;
  if (kind == LayerKind::conv) return transposed(values, {shape.outputs, inputs, shape.taps}, {0, 2, 1});
  return transposed(values, {shape.groups, inputs, shape.outputs / shape.groups, shape.taps}, {0, 3, 2, 1});
}

// Unsigned bytes move down by 128, codes and zero points alike, which leaves their differences as they were.
std::vector<std::int8_t> as_signed_bytes(const Tensor& codes) {
  std::vector<std::int8_t> result(codes.size());
  if (codes.dtype() == DType::u8) {
    std::ranges::transform(codes.values<std::uint8_t>(), result.begin(),
                           [](std::uint8_t code) { return static_cast<std::int8_t>(code - 128); });
  } else {
    convert(codes.dtype(), codes.bytes(), 0, DType::i8, result.data(), 0, codes.size());
  }
  return result;
}

// [column][block]
std::vector<Scaling> scalings_of(const LayerWeights& weights, const FilterShape& shape) {
  const Index blocks = weights.block > 0 ? ceil_div(shape.depth(), weights.block) : 1;
  const Index count = shape.outputs * blocks;
  const auto by_column = [&](const std::optional<Constant>& constant, const Constant& otherwise) {
    const Tensor values = constant.value_or(otherwise).load();
    if (values.size() != 1 && values.size() != count) {
      fail("weights of shape {} cannot have scales or zero points of shape {}",
           to_string(weights.values.shape()), to_string(values.shape()));
    }
    const bool by_block = values.size() > 1 && weights.output_axis == 1;
    return by_block ? transposed(values, {blocks, shape.outputs}, {1, 0}) : values;
  };
  const bool is_unsigned = weights.values.dtype() == DType::u8;
  if (weights.zero_points && weights.zero_points->dtype() != weights.values.dtype()) {
    fail("weights of {} cannot have zero points of {}", dtype_name(weights.values.dtype()),
         dtype_name(weights.zero_points->dtype()));
  }
  const Tensor scales = by_column(weights.scales, Constant::scalar(1.0F));
  const std::vector<std::int8_t> zero_points =
      as_signed_bytes(by_column(weights.zero_points, is_unsigned ? Constant::scalar<std::uint8_t>(0)
                                                                 : Constant::scalar<std::int8_t>(0)));

  const std::span<const float> steps = scales.values<float>();
  std::vector<Scaling> scalings(count);
  for (Index i = 0; i < count; ++i)
    scalings[i] = {steps[steps.size() > 1 ? i : 0], zero_points[zero_points.size() > 1 ? i : 0]};
  return scalings;
}

QuantizedWeights as_quantized(LayerKind kind, const LayerWeights& weights, const FilterShape& shape) {
  const bool has_blocks = weights.block > 0 && weights.block < shape.depth();
  std::vector<Scaling> scalings = scalings_of(weights, shape);
  return {as_signed_bytes(as_matrix(kind, weights.values.load(), weights.output_axis, shape)),
          std::move(scalings), shape.outputs, shape.depth(), has_blocks ? weights.block : shape.depth()};
}

bool suits_bands(LayerKind kind, const LayerWeights& weights, const FilterShape& shape) {
  constexpr Index kLeastReadByColumns = 1
                                        << 23;  // below this, the many short reads cost more than the copies
  const Constant& codes = weights.values;
  if (kind != LayerKind::linear || weights.block != 0 || shape.depth() > kSafeDepth || codes.size() == 0)
    return false;
  return weights.output_axis == 0 ? codes.has_rows()
                                  : codes.has_columns() && codes.size() >= kLeastReadByColumns;
}

// A band's copies stay in the cache and use the same pages again, where the whole's would each take new ones.
PackedWeights pack_in_bands(const LayerWeights& weights, const FilterShape& shape, LeftType left) {
  constexpr Index kMostBands = 8;  // each costs a read for every row, if the file holds the transpose
  constexpr Index kLeastBandCodes = 1 << 18;
  const std::vector<Scaling> scalings = scalings_of(weights, shape);
  const Constant columns = weights.output_axis == 0 ? weights.values : transposed_matrix(weights.values);
  const auto make_band = [&](Index first, Index count) {
    return QuantizedWeights{as_signed_bytes(columns.load_rows(first, count)),
                            {scalings.begin() + first, scalings.begin() + first + count},
                            count,
                            shape.depth(),
                            shape.depth()};
  };
  const Index band = std::max(ceil_div(shape.outputs, kMostBands), ceil_div(kLeastBandCodes, shape.depth()));
  return PackedWeights::in_bands(make_band, shape.outputs, band, left);
}

// Of float weights. Empty if they have none.
std::vector<float> output_scales(const LayerWeights& weights, Index outputs) {
  if (!weights.scales) return {};
  const Tensor scales = weights.scales->load();
  const std::span<const float> values = scales.values<float>();
  if (scales.size() == outputs) return {values.begin(), values.end()};
  if (scales.size() != 1)
    fail("{} outputs cannot have scales of shape {}", outputs, to_string(scales.shape()));
  return std::vector(outputs, values[0]);
}

}  // namespace

FilterShape filter_shape(LayerKind kind, const Shape& weights, Index output_axis, Index groups) {
  if (kind == LayerKind::linear) {
    if (weights.size() != 2) fail("the weights must be a matrix, found shape {}", to_string(weights));
    return {weights[output_axis], weights[1 - output_axis]};
  }
  if (weights.size() < 3 || groups < 1 || groups > std::max<Index>(weights[0], 1) ||
      weights[0] % groups != 0) {
    fail("weights of shape {} do not make a convolution of {} groups", to_string(weights), groups);
  }
  const Index taps = element_count(weights, 2, rank_of(weights));
  if (kind == LayerKind::conv) return {weights[0], weights[1] * groups, taps, groups, false, weights.back()};
  return {weights[1] * groups, weights[0], taps, groups, true};
}

bool suits_integer_kernels(LayerKind kind, const LayerWeights& weights, const FilterShape& shape) {
  if (weights.block == 0 && shape.depth() <= kSafeDepth) return true;
  const bool is_centred = weights.values.dtype() == DType::i8 && !weights.zero_points;
  if (is_centred && weights.block % kLaneBytes == 0 && weights.block <= kSafeDepth) return true;
  return PackedWeights::suits_integer_kernels(as_quantized(kind, weights, shape));
}

std::unique_ptr<Filters> pack_layer_weights(LayerKind kind, const LayerWeights& weights,
                                            const FilterShape& shape, LeftType left) {
  if (weights.values.dtype() != DType::f32) {
    return suits_bands(kind, weights, shape) ? linear_filters(pack_in_bands(weights, shape, left), shape)
                                             : pack_filters(as_quantized(kind, weights, shape), shape, left);
  }
  Tensor values = weights.values.load();
  if (shape.engine != nullptr) {
    values = values.clone();
    truncate_weights(shape.engine->arithmetic, values.values<float>());
  }
  if (kind != LayerKind::linear) {
    if (weights.scales) fail("a convolution's float weights cannot have scales");
    const Tensor matrix = as_matrix(kind, values, 0, shape);
    return pack_filters({matrix.values<float>().data(), shape.depth(), 1}, shape);
  }
  const float* const data = values.values<float>().data();
  const std::vector<float> scales = output_scales(weights, shape.outputs);
  return pack_linear_filters(weights.output_axis == 1 ? RightMatrix<float>{data, 1, shape.outputs}
                                                      : RightMatrix<float>{data, shape.inputs, 1},
                             scales.empty() ? nullptr : scales.data(), shape, left);
}

}  // namespace bitwright
