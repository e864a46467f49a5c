#include "kernels/gemm/remainders.h"

namespace bitwright {
namespace {

// Moves the first of `excess` into the bundle while they fit, and no further than place `end`.
void fill(RemainderBundle& bundle, int& used, int end, std::span<const Excess>& excess, int sign) {
  int room = kLargestSafeWeights;
  for (; used < end && !excess.empty() && excess[0].magnitude <= room; ++used, excess = excess.subspan(1)) {
    room -= excess[0].magnitude;
    bundle.depths[used] = excess[0].depth;
    bundle.weights[used] = static_cast<std::int8_t>(sign * excess[0].magnitude);
  }
}

}  // namespace

void Trimmer::trim(std::span<std::int8_t> weights, Index column, std::vector<RemainderBundle>& bundles) {
  const auto trim_sign = [&](std::vector<Excess>& room, int sign) {
    room.resize(weights.size() + kernel_.group);
    return std::span<const Excess>(room.data(),
                                   kernel_.trim(weights.data(), std::ssize(weights), sign, room.data()));
  };
  std::span<const Excess> positive = trim_sign(positive_, 1);
  std::span<const Excess> negative = trim_sign(negative_, -1);
  while (!positive.empty() || !negative.empty()) {
    RemainderBundle& bundle = bundles.emplace_back();
    bundle.column = static_cast<std::uint16_t>(column);
    // Each sign has its own room in 16 bits, so a bundle holds most if they share its places.
    const std::size_t share = RemainderBundle::kSize * negative.size() / (positive.size() + negative.size());
    int used = 0;
    fill(bundle, used, RemainderBundle::kSize - static_cast<int>(share), positive, 1);
    fill(bundle, used, RemainderBundle::kSize, negative, -1);
  }
}

}  // namespace bitwright
