// Not for users: what `bench --profile` measures.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "bitwright/tensor.h"

namespace bitwright {
class Session;
}  // namespace bitwright

namespace bitwright::detail {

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

struct Profiler {
  /// Runs the model `runs` times and gives each step's least time, in order of execution.
  static std::vector<StepTime> run(const Session& session, const TensorMap& inputs, int runs);
};

/// The least time that a step could take on this machine. The larger of the two is its limit.
struct StepLimit {
  double compute_seconds = 0;  ///< its operations, at the peak of the instructions for their operands
  double memory_seconds = 0;   ///< its bytes, at the rate of the cache or the memory that they fit in
};

struct MachineLimits {
  /// Operations a second on all the threads together: "f32", "bf16", "int16" and "int8". Without a unit for
  /// bf16, it is the same as "f32".
  std::map<std::string, double> peaks;
  /// Bytes a second, for reading as much as all the steps' weights again and again.
  double weight_bandwidth = 0;
  std::vector<StepLimit> steps;
};

/// Measures this machine's peaks, in well under a second, and gives the limit of each step of a profile.
MachineLimits measure_limits(const std::vector<StepTime>& steps, int threads);

}  // namespace bitwright::detail
