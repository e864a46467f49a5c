// The vector loops of attention.
#pragma once

#include "base/cpu.h"
#include "base/shape.h"

namespace bitwright {

/// One query's softmax over the keys so far.
struct alignas(64) RunningSoftmax {
  float sums[16];         ///< of exp(score - greatest), for each lane
  float lane_maxima[16];  ///< of the scores
  float greatest;
  float previous;  ///< `greatest`, as it was before the present block of keys
};

struct SoftmaxKernels {
  /// The first pass over a block: scores = scores * scale + addends, which may be null, and minus infinity
  /// from `n` to the next whole vector. Updates the greatest, also from scores that the GEMM's kernel has
  /// finished itself.
  void (*find_greatest)(float* scores, float scale, const float* addends, Index n, RunningSoftmax& row);
  /// The second: scores = exp(scores - greatest), and zero from `n` up to `end`. The sums, and the `width`
  /// results so far, are first rescaled to the new greatest. Rows have room for whole vectors.
  void (*exponentiate)(float* scores, Index n, Index end, RunningSoftmax& row, float* results, Index width);
  /// target = results / their sum, which it returns.
  float (*normalize)(const RunningSoftmax& row, const float* results, float* target, Index width);

  /// scores = kept ? scores * scale + addends : fill. `addends` may be null.
  void (*select)(const std::uint8_t* flags, bool keeps_where_true, float fill, float scale,
                 const float* addends, float* scores, Index n);
  /// From bfloat16.
  void (*widen)(const std::uint16_t* halves, float* values, Index n);
  /// The position after the last of `n` values that is NaN or above `bound`.
  Index (*end_above)(const float* values, float bound, Index n);

  // For a lone query, which would not repay packing K and V. Their `count` rows of `size` lie `stride` apart.

  /// scores[i] = query . keys[i], up to the next whole vector
  void (*score_keys)(const float* query, const float* keys, Index stride, Index count, Index size,
                     float* scores);
  /// results += the sum of weights[i] * values[i]
  void (*add_values)(const float* weights, const float* values, Index stride, Index count, Index size,
                     float* results);
};

const SoftmaxKernels& softmax_kernels(Isa isa);

}  // namespace bitwright
