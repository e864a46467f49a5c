#include "ops/cadence.h"

#include <cmath>

namespace bitwright {
namespace {

constexpr const char* kArithmeticKey = "bitwright.arithmetic";

}  // namespace

bool has_cadence_mark(const Node& node) {
  const auto found = node.metadata.find(kArithmeticKey);
  return found != node.metadata.end() && found->second == "cadence";
}

void add_cadence_mark(Node& node) { node.metadata[kArithmeticKey] = "cadence"; }

float requantizing_ratio(float input_scale, float other_scale, float output_scale) {
  return static_cast<float>(static_cast<double>(input_scale) * other_scale / output_scale);
}

MultiplierAndShift split_ratio(float ratio) {
  int shift = 0;
  const float fraction = std::frexp(ratio, &shift);
  return {static_cast<std::int32_t>(std::ldexp(fraction, 31)), shift};
}

}  // namespace bitwright
