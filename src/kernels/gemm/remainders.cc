#include "kernels/gemm/remainders.h"

#include <algorithm>

namespace bitwright {

void Trimmer::trim(std::span<std::int8_t> weights, Index column, std::vector<RemainderBundle>& bundles) {
  offsets_.resize(weights.size() / 4 + 2);
  const Index count = kernel_.find_unsafe_quads(weights.data(), std::ssize(weights), offsets_.data());
  for (Index i = 0; i < count; ++i) trim_quad(weights, offsets_[i]);
  bundle(column, bundles);
}

// The excess comes off the largest weight, so that one remainder is nearly always enough.
void Trimmer::trim_quad(std::span<std::int8_t> weights, Index offset) {
  while (true) {
    int positive = 0;
    int negative = 0;
    // A weight times 8 plus its place, so that plain comparisons find the places too.
    int highest = 0;
    int lowest = 0;
#pragma GCC unroll 4
    for (const int place : {0, 1, 4, 5}) {
      const int weight = offset + place < std::ssize(weights) ? weights[offset + place] : 0;
      positive += std::max(weight, 0);
      negative -= std::min(weight, 0);
      highest = std::max(highest, weight * 8 + place);
      lowest = std::min(lowest, weight * 8 + place);
    }
    const int excess = std::max(positive, negative) - kLargestSafeWeights;
    if (excess <= 0) return;
    const int sign = negative > positive ? 1 : 0;
    const Index depth = offset + (std::array{highest, lowest}[sign] & 7);
    const int amount = std::min(excess, std::abs(weights[depth]));
    weights[depth] = static_cast<std::int8_t>(weights[depth] - amount * (1 - 2 * sign));
    excess_[sign].push_back({static_cast<std::uint16_t>(depth), static_cast<std::int16_t>(amount)});
    if (amount == excess && std::min(positive, negative) <= kLargestSafeWeights) return;
  }
}

// Each sign has its own room in a bundle, so they take turns.
void Trimmer::bundle(Index column, std::vector<RemainderBundle>& bundles) {
  auto& [positive, negative] = excess_;
  while (!positive.empty() || !negative.empty()) {
    RemainderBundle next{{}, {}, static_cast<std::uint16_t>(column)};
    int used = 0;
    const auto take = [&](std::vector<Excess>& from, int& room, int sign) {
      if (used == RemainderBundle::kSize || from.empty() || from.back().amount > room) return false;
      room -= from.back().amount;
      next.depths[used] = from.back().depth;
      next.weights[used++] = static_cast<std::int8_t>(sign * from.back().amount);
      from.pop_back();
      return true;
    };
    int positive_room = kLargestSafeWeights;
    int negative_room = kLargestSafeWeights;
    for (bool took = true; took;) {
      took = take(positive, positive_room, 1);
      took |= take(negative, negative_room, -1);
    }
    bundles.push_back(next);
  }
}

}  // namespace bitwright
