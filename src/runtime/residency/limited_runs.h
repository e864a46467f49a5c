// What an engine does around its runs to keep within a memory limit.
#pragma once

#include "runtime/execute/program.h"
#include "runtime/residency/residency.h"

namespace bitwright {

class LimitedRuns {
 public:
  /// Rewrites `graph`, which is lowered, to take its weights from this object.
  LimitedRuns(Graph& graph, std::shared_ptr<MemoryAccount> account, ThreadPool& pool);

  /// Throws unless a run on inputs of these types fits, and `opening_bytes` does. Then loads what can stay.
  void load(const Program& program, const std::vector<TensorType>& inputs, bool are_given,
            std::uint64_t opening_bytes);

  RunFootprint footprint(const Program& program, const std::vector<TensorType>& inputs);

  /// Calls `body` in its turn, under the limit. Throws first if the inputs are too large for that.
  void run(const Program& program, std::span<const Tensor* const> inputs, FunctionRef<void()> body);

  Residency& residency() { return residency_; }

 private:
  bool surely_fits(std::span<const Tensor* const> inputs);
  void check(const Program& program, const std::vector<TensorType>& inputs, bool are_given,
             std::uint64_t opening_bytes);

  Residency residency_;
  ThreadPool& pool_;
  std::mutex mutex_;
  std::optional<std::vector<TensorType>> checked_inputs_;
  std::uint64_t checked_activations_ = 0;  // bytes, for those inputs
};

}  // namespace bitwright
