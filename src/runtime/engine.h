#pragma once

#include <mutex>

#include "runtime/execute/execution.h"

namespace bitwright {

class LimitedRuns;
struct MemoryAccount;
struct RunFootprint;

/// A graph made ready to run: lowered, its weights packed, and an Execution for each thread that calls it.
/// Under a memory limit, weights are packed as they are needed, and evicted (see residency/residency.h).
class Engine {
 public:
  /// `graph` has been imported and simplified, as by `load_model`. `pool` must outlive the engine. Without an
  /// `account`, its limit is the one in force (base/memory_limit.h).
  Engine(Graph graph, ThreadPool& pool, std::shared_ptr<MemoryAccount> account = nullptr);
  /// For a graph that is lowered already. An input of undefined type takes any tensor.
  struct Lowered {};
  Engine(Lowered /*tag*/, Graph graph, ThreadPool& pool, std::shared_ptr<MemoryAccount> account = nullptr);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  const std::vector<ValueInfo>& inputs() const { return inputs_; }
  const std::vector<ValueInfo>& outputs() const { return outputs_; }

  /// Under a limit, loads the weights that fit, which runs would otherwise do. Throws if the limit is too
  /// small for `inputs` or, without them, for the smallest; or if it is below `opening_bytes`, which the
  /// caller has already had to take.
  void load(const TensorMap* inputs, std::uint64_t opening_bytes) const;
  /// Under a limit, what a run on `inputs` needs. Zeros without one.
  RunFootprint footprint(const TensorMap& inputs) const;
  /// How many layers and large constants are in memory.
  std::int64_t loaded_weights() const;

  /// Checks `inputs` against the model's, runs, and writes each output into `outputs`, reusing tensors that
  /// fit.
  void run(const TensorMap& inputs, TensorMap& outputs, const Watcher* watcher = nullptr) const;

  std::vector<StepTime> profile(const TensorMap& inputs, int runs) const;

 private:
  struct Worker {
    Execution execution;
    std::vector<const Tensor*> inputs;
    std::vector<Tensor*> results;
  };

  std::vector<TensorType> input_types(const TensorMap* inputs) const;
  Program make_program(Graph graph, std::shared_ptr<MemoryAccount> account);
  /// Lends `body` an idle worker whose inputs are bound.
  void with_worker(const TensorMap& inputs, FunctionRef<void(Worker&)> body) const;
  std::shared_ptr<Worker> take_worker() const;
  void keep_worker(std::shared_ptr<Worker> worker) const;

  std::vector<ValueInfo> inputs_;
  std::vector<ValueInfo> outputs_;
  ThreadPool& pool_;
  std::unique_ptr<LimitedRuns> limited_;  // null without a limit
  std::int64_t preloaded_weights_ = 0;
  Program program_;
  mutable std::mutex mutex_;
  mutable std::vector<std::shared_ptr<Worker>> idle_workers_;  // under a limit they are parked, to be evicted
};

}  // namespace bitwright
