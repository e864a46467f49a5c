#pragma once

#include <map>
#include <string>
#include <vector>

#include "bitwright/session.h"

namespace bitwright {

/// The least time that a step could take on this machine. The larger of the two is its limit.
struct StepLimit {
  double compute_seconds = 0;  ///< its operations, at the peak of the instructions for their operands
  double memory_seconds = 0;   ///< its bytes, at the rate of the cache or the memory that they fit in
};

struct Limits {
  /// Operations a second on all the threads together: "f32", "bf16", "int16" and "int8". Without a unit for
  /// bf16, it is the same as "f32".
  std::map<std::string, double> peaks;
  /// Bytes a second, for reading as much as all the steps' weights again and again.
  double weight_bandwidth = 0;
  std::vector<StepLimit> steps;
};

/// Measures this machine's peaks, in well under a second, and gives the limit of each step of a profile.
Limits measure_limits(const std::vector<StepTime>& steps, int threads);

}  // namespace bitwright
