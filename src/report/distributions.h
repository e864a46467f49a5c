// Histograms of the layers that lose most, which show why: a long tail, or values clipped at an end.
#pragma once

#include <array>
#include <cmath>

#include "report/study.h"

namespace bitwright {

/// Counts in equal bins around zero. The bins double in width until every finite value fits.
class ValueCounts {
 public:
  void add(const Tensor& tensor);

  bool is_empty() const { return low_ > high_ && not_finite_ == 0; }
  /// The finite extremes. `low` is above `high` if there are none.
  double low() const { return low_; }
  double high() const { return high_; }
  std::uint64_t not_finite() const { return not_finite_; }

  /// A power of two. Bin `first_bin() + i`, with `counts()[i]` values, starts at that multiple of it.
  double bin_width() const;
  int first_bin() const { return bin_of(low_); }
  std::vector<std::uint64_t> counts() const;

 private:
  static constexpr int kHalf = 256;  // the bins on each side of zero
  static constexpr int kLeastExponent = -160;

  int bin_of(double value) const;
  void double_width();

  int exponent_ = kLeastExponent;
  std::array<std::uint64_t, std::size_t{2} * kHalf> bins_{};
  double low_ = INFINITY;
  double high_ = -INFINITY;
  std::uint64_t not_finite_ = 0;
};

struct LayerDistributions {
  std::size_t layer = 0;  ///< its place in the study
  ValueCounts weights;    ///< the first three are the reference's
  ValueCounts input;
  ValueCounts result;
  ValueCounts other_result;
};

/// Of the few layers with the largest own errors in `figures`, the worst first. `other` is their graph.
std::vector<LayerDistributions> worst_distributions(const Study& study, const Graph& other,
                                                    const ModelFigures& figures);

}  // namespace bitwright
