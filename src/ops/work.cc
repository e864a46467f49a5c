#include "ops/work.h"

#include <algorithm>

#include "base/dtype.h"

namespace bitwright {
namespace {

Work::Unit unit_of(LeftType left) {
  if (left == LeftType::codes) return Work::Unit::int8;
  if (left == LeftType::words) return Work::Unit::int16;
  return left == LeftType::bf16 ? Work::Unit::bf16 : Work::Unit::f32;
}

double stored_bytes(const Constant& constant) { return static_cast<double>(byte_size(constant.dtype(), constant.size())); }

}  // namespace

Work work_of_products(Work::Unit unit, double products) {
  Work work;
  work.operations[static_cast<std::size_t>(unit)] = 2 * products;
  return work;
}

Work work_of_layer(const LayerSpec& spec, const LayerGeometry& geometry) {
  // Every weight is used once at each place. A transposed convolution's window runs the other way, so its places
  // are the window's outputs too.
  const LayerWeights& weights = spec.weights;
  const auto places = static_cast<double>(geometry.images * geometry.window.output_pixels());
  Work work = work_of_products(unit_of(spec.left_type()), places * static_cast<double>(weights.values.size()));
  const bool is_narrowed = spec.left_type() == LeftType::bf16 && weights.values.dtype() == DType::f32;
  work.weight_bytes = stored_bytes(weights.values) / (is_narrowed ? 2 : 1);
  if (weights.scales) work.weight_bytes += stored_bytes(*weights.scales);
  if (spec.bias) work.weight_bytes += stored_bytes(*spec.bias);
  return work;
}

Work work_of_attention(Work::Unit unit, const AttentionSize& size, bool is_causal) {
  const Index square = std::min(size.queries, size.keys);
  const Index scores = size.queries * size.keys - (is_causal ? square * (square - 1) / 2 : 0);
  return work_of_products(unit, static_cast<double>(size.heads * (size.key_size + size.value_size)) * static_cast<double>(scores));
}

}  // namespace bitwright
