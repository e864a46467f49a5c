#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "bitwright/memory.h"
#include "bitwright/tensor.h"

namespace bitwright {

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

/// The time that one step of a run takes. A step is a layer with all that was fused into it.
struct StepTime {
  std::string name;
  std::string op;
  Shape shape;  ///< of its first output
  double seconds = 0;
  /// Of its matrix products, by their operands: "f32", "bf16", "int16" or "int8". A multiply-add counts as
  /// two.
  std::map<std::string, double> operations;
  std::uint64_t weight_bytes = 0;
  std::uint64_t activation_bytes = 0;  ///< its inputs and outputs, once each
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

  /// Runs the model `runs` times and gives each step's least time, in order of execution.
  std::vector<StepTime> profile(const TensorMap& inputs, int runs = 10) const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// The instruction set that the kernels use: "portable", "avx2", "avx512" or "avx512-vnni".
/// It is the CPU's best, unless the environment variable BITWRIGHT_ISA lowers it.
std::string instruction_set();

/// The library's version, such as "0.1.0".
std::string version();

}  // namespace bitwright
