// The weights of a convolution over channels-last images, packed for the algorithm that suits them.
// A linear layer is the case of one tap and one group, whose pixels are its rows.
#pragma once

#include <functional>

#include "kernels/gemm/gemm.h"

namespace bitwright {

/// Weights are given as a matrix. A convolution's is [output channel][tap, input channel of the group].
/// A transposed convolution's is [group, tap, output channel of the group][input channel of the group].
struct FilterShape {
  Index outputs;
  Index inputs;  ///< of all groups
  Index taps = 1;
  Index groups = 1;
  bool transposed = false;
  Index line_taps = 0;        ///< along the width; 0 for a linear layer or a transposed convolution
  bool is_dense_3x3 = false;  ///< two spatial axes, with strides and dilations of 1
  /// Of the result, where they are known beforehand; otherwise 0. They only help to choose the algorithm.
  Index height = 0;
  Index width = 0;
  /// If set, it sums the products, by no other algorithm than the GEMM. It must outlive the filters.
  const MatrixEngine* engine = nullptr;

  Index columns() const { return transposed ? outputs * taps : outputs; }
  Index depth() const { return inputs / groups * (transposed ? 1 : taps); }
};

/// What a GEMM kernel does in one run of a layer, for a profile.
struct KernelWork {
  Lane lane;
  double products;  ///< multiply-adds
  Index weight_bytes;
};

/// One size of input, ready to run.
struct ConvolutionPlan {
  /// `input` has no window, and its stride is the number of channels. Its `rows_per_scaling` counts output
  /// pixels.
  std::function<void(const LeftOperand& input, const Epilogue&, ThreadPool&, std::byte* scratch)> run;
  std::size_t scratch_bytes = 0;
  std::optional<KernelWork> work = {};  ///< absent if no GEMM kernel is used
};

class Filters {
 public:
  virtual ~Filters() = default;
  /// The plan refers to this object. A transposed convolution's window is that of the convolution it undoes,
  /// so its `input` sizes are those of the result.
  virtual ConvolutionPlan plan(const Window& window, Index images, int threads) const = 0;
};

std::unique_ptr<Filters> pack_filters(RightMatrix<float> weights, const FilterShape& shape);
/// A linear layer's dense matrix. `scales` is null, or has one for each output.
std::unique_ptr<Filters> pack_linear_filters(RightMatrix<float> weights, const float* scales,
                                             const FilterShape& shape, LeftType left);
/// A linear layer whose weights are packed already.
std::unique_ptr<Filters> linear_filters(PackedWeights weights, const FilterShape& shape);
std::unique_ptr<Filters> pack_filters(QuantizedWeights weights, const FilterShape& shape, LeftType left);

}  // namespace bitwright
