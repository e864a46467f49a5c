// Integer weights less their zero points, for the convolutions whose lanes are wider than a byte.
#pragma once

#include <numeric>

#include "kernels/gemm/weights.h"

namespace bitwright {

/// The weights have one scaling for each output.
inline std::int16_t centred_weight(const QuantizedWeights& weights, Index output, Index k) {
  return static_cast<std::int16_t>(weights.codes[output * weights.depth + k] -
                                   weights.scalings[output].zero_point);
}

/// What the epilogue needs to know of them.
class CentredTerms {
 public:
  CentredTerms() = default;
  explicit CentredTerms(const QuantizedWeights& weights) {
    for (Index output = 0; output < weights.columns; ++output) {
      const std::int8_t* const codes = weights.codes.data() + output * weights.depth;
      const Scaling scaling = weights.scalings[output];
      scales_.push_back(scaling.scale);
      sums_.push_back(std::accumulate(codes, codes + weights.depth,
                                      static_cast<std::int32_t>(-weights.depth * scaling.zero_point)));
    }
  }

  ColumnTerms columns() const { return {scales_.data(), sums_.data()}; }

 private:
  std::vector<float> scales_;
  std::vector<std::int32_t> sums_;
};

}  // namespace bitwright
