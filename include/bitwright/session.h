#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bitwright/tensor.h"

namespace bitwright {

namespace detail {
struct Profiler;
}  // namespace detail

struct SessionOptions {
  /// 0 uses every core that the process may run on. Results do not depend on it.
  int threads = 0;
  /// A built-in plan's name or a plan file, applied to a float model as it loads. It must need no data.
  std::string plan;
  /// A bound on the whole process's resident memory, in bytes; 0 for none. Weights that do not fit are made
  /// again in each run. Results do not depend on it. See docs/memory.md.
  std::uint64_t memory_limit = 0;
  /// If not, the session starts as after `unload`.
  bool load = true;
};

/// The process's memory, and what one session has done to stay within its limit.
struct MemoryStats {
  std::uint64_t resident_bytes = 0;  ///< of the whole process, mapped pages included
  std::uint64_t peak_bytes = 0;      ///< the most since the process began
  std::optional<std::uint64_t> limit_bytes;
  std::optional<std::uint64_t> free_bytes;  ///< under the limit
  std::int64_t evictions = 0;               ///< how often a layer's weights were dropped
  std::int64_t reloads = 0;                 ///< how often they were made again
};

/// A model, loaded and ready to run. Several threads may run one session at once.
class Session {
 public:
  explicit Session(const std::filesystem::path& model, const SessionOptions& options = {});
  Session(Session&& other) noexcept;
  Session& operator=(Session&& other) noexcept;
  ~Session();

  const std::vector<ValueInfo>& get_inputs() const;
  const std::vector<ValueInfo>& get_outputs() const;
  int threads() const;
  /// What `inspect` would warn of in the plan, and whether the approximate mode is in use.
  std::vector<std::string> warnings() const;

  /// Frees the weights and activations, once the runs in progress have ended. The plan stays.
  void unload();
  /// Makes the weights again from the model's file, with the same bits. A run does this if it has to. Throws
  /// if the file has changed.
  void load();
  bool is_loaded() const;
  MemoryStats memory_stats() const;

  /// Replaces the plan, as if the session had been opened with this one; "" is none. A session that is not
  /// loaded stays so. After a failure it is as it was.
  void set_plan(const std::string& plan);
  /// One line on the formats and fidelities that the plan has put to use. Empty without a plan.
  std::string plan_summary() const;

  /// Returns the named outputs, or all of them in the model's order if `output_names` is empty.
  std::vector<Tensor> run(const std::vector<std::string>& output_names, const TensorMap& inputs) const;

  /// Writes every output into `outputs`, overwriting tensors that already have the right type and shape.
  /// Once shapes repeat, this allocates nothing.
  void run_into(const TensorMap& inputs, TensorMap& outputs) const;

 private:
  friend struct detail::Profiler;

  class State;
  std::unique_ptr<State> state_;
};

/// The instruction set that the kernels use, such as "avx2"; docs/cpus.md lists them.
/// It is the CPU's best, unless the environment variable BITWRIGHT_ISA lowers it.
std::string instruction_set();

/// The library's version, such as "0.1.0".
std::string version();

}  // namespace bitwright
