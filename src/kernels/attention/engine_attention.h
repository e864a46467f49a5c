// Attention with both of its products on the matrix engine, and its keys in chunks as the ring takes them.
//
// Each chunk gives an attention of its own: scores from the engine, a float32 softmax, probabilities packed
// to bf16, and their product with V from the engine. Chunks are merged by their log-sum-exps. The card's own
// exponential and its order of steps are not followed, so the whole is approximate.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/gemm/engine.h"

namespace bitwright {

/// It stands in for Attention. Q, K and V are already in their formats.
class EngineAttention {
 public:
  EngineAttention(MatrixEngine engine, AttentionSize size, int threads);

  std::size_t scratch_bytes() const { return thread_bytes_ * threads_; }
  void run(FunctionRef<AttentionHead(Index)> head, const AttentionSettings& options, ThreadPool& pool,
           std::byte* scratch) const;

 private:
  class Task;

  MatrixEngine products_;  // which leaves its results in the accumulator's format
  Format output_;
  const GemmKernel* kernel_;
  AttentionSize size_;
  int threads_;
  Index chunk_;  // keys
  Index scores_stride_;
  Index results_stride_;
  std::size_t thread_bytes_;
};

}  // namespace bitwright
