// GPTQ: weights are rounded one input at a time, and each error is made up for by the weights that are left.
#pragma once

#include "quantize/algorithms/grids.h"
#include "quantize/algorithms/matrices.h"

namespace bitwright {

/// How the errors of rounded weights move the others, for one Hessian H, the mean of x x^T.
///
/// With H = U D U^T for an upper triangle U with ones on its diagonal, weight k is rounded after the sum over
/// j < k of U[j][k] * (weight j - its rounded value) has been added to it. This gives GPTQ's result from one
/// factoring, with no inverse. Inputs are taken in order of falling energy.
class ErrorFeedback {
 public:
  /// `hessian(i, j)` is asked for i >= j only. Each entry of the diagonal gains `damping` times the sum of
  /// itself and the typical entry; a share of their mean would let a few huge inputs drown all others.
  ErrorFeedback(Index inputs, FunctionRef<float(Index, Index)> hessian, double damping, ThreadPool& pool);

  /// Moves outputs `begin` to `end` onto their grids. An output is a row of `matrix` or, if
  /// `is_transposed`, a column.
  void round(Tensor& matrix, bool is_transposed, Index begin, Index end, const Grids& grids,
             ThreadPool& pool) const;

 private:
  class Panel;

  bool factor(FunctionRef<float(Index, Index)> hessian, std::span<const float> energies, double damping,
              ThreadPool& pool);

  std::vector<Index> order_;
  Tensor feedback_;  // [k][j] is U[j][k], by places in `order_`
};

}  // namespace bitwright
