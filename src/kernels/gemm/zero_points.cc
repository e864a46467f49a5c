#include "kernels/gemm/zero_points.h"

#include <algorithm>
#include <utility>

namespace bitwright {
namespace {

template <class Weights, class Visit>
void for_each_block(Weights& weights, const Visit& visit) {
  const Index blocks = block_count(weights);
  for (Index i = 0; i < weights.columns * blocks; ++i) {
    const Index first = i % blocks * weights.block;
    const Index length = std::min(weights.block, weights.depth - first);
    visit(std::span(weights.codes).subspan(i / blocks * weights.depth + first, length), weights.scalings[i]);
  }
}

}  // namespace

Index block_count(const QuantizedWeights& weights) {
  return weights.block > 0 ? std::max<Index>(ceil_div(weights.depth, weights.block), 1) : 1;
}

bool zero_points_fold(const QuantizedWeights& weights) {
  bool fits = true;
  for_each_block(weights, [&](std::span<const std::int8_t> codes, Scaling scaling) {
    if (scaling.zero_point == 0 || codes.empty()) return;
    std::int8_t least = INT8_MAX;
    std::int8_t most = INT8_MIN;
    for (const std::int8_t code : codes) {  // the compiler does not vectorize std::minmax
      least = std::min(least, code);
      most = std::max(most, code);
    }
    fits &= least - scaling.zero_point >= -128 && most - scaling.zero_point <= 127;
  });
  return fits;
}

bool fold_zero_points(QuantizedWeights& weights) {
  if (!zero_points_fold(weights)) return false;
  for_each_block(weights, [](std::span<std::int8_t> codes, Scaling& scaling) {
    const std::int32_t zero_point = std::exchange(scaling.zero_point, 0);
    if (zero_point == 0) return;
    for (std::int8_t& code : codes) code = static_cast<std::int8_t>(code - zero_point);
  });
  return true;
}

}  // namespace bitwright
