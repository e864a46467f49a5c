#include "ops/work.h"

#include <algorithm>

#include "base/dtype.h"

namespace bitwright {
namespace {

Work work_on_lanes(Lane lane, double products) {
  using Unit = Work::Unit;
  constexpr std::array kUnits = {Unit::f32, Unit::bf16, Unit::int16, Unit::int8};  // by Lane
  Work work;
  work.operations[static_cast<std::size_t>(kUnits[static_cast<std::size_t>(lane)])] = 2 * products;
  return work;
}

}  // namespace

Work work_of_products(Lane lane, std::initializer_list<Index> sizes) {
  double products = 1;
  for (const Index size : sizes) products *= static_cast<double>(size);
  return work_on_lanes(lane, products);
}

Work work_of_layer(const LayerSpec& spec, const LayerGeometry& geometry, const ConvolutionPlan& plan) {
  if (plan.work) {
    Work work = work_on_lanes(plan.work->lane, plan.work->products);
    work.weight_bytes = static_cast<double>(plan.work->weight_bytes);
    return work;
  }
  // Every weight is used once at each place.
  const Constant& weights = spec.weights.values;
  Work work = work_of_products(is_coded(spec.left_type()) ? Lane::u8i8x4 : Lane::f32,
                               {geometry.images, geometry.window.output_pixels(), weights.size()});
  work.weight_bytes = static_cast<double>(byte_size(weights.dtype(), weights.size()));
  return work;
}

Work work_of_attention(Lane lane, const AttentionSize& size, bool is_causal) {
  const Index square = std::min(size.queries, size.keys);
  const Index scores = size.queries * size.keys - (is_causal ? square * (square - 1) / 2 : 0);
  return work_of_products(lane, {size.heads, size.key_size + size.value_size, scores});
}

}  // namespace bitwright
