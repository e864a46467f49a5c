// The most arithmetic that this CPU can do: the limits that speeds are quoted against.
#pragma once

#include <functional>
#include <span>

#include "base/thread_pool.h"

namespace bitwright {

/// Operations a second on all the threads together, where a multiply-add counts as two.
struct ComputePeaks {
  double f32;
  double bf16;  ///< 0 without a bf16 unit
  double int16;
  double int8;  ///< on x86 without VNNI, of five instructions for two steps, which can saturate
};

/// Times loops of `active_isa()`'s instructions on registers alone, for about `seconds` in all. For the
/// portable kernels, whose instructions the compiler chooses, the loops are plain C++.
ComputePeaks measure_compute_peaks(ThreadPool& pool, double seconds);

struct TimedLoop {
  double operations;  ///< in one call, which should take some tens of microseconds at most
  std::function<void(int thread)> call;
  double best_rate = 0;  ///< as in ComputePeaks
};

/// The loops take turns on every thread, in bursts of about a millisecond, and each keeps its best.
void race(std::span<TimedLoop> loops, ThreadPool& pool, double seconds);

}  // namespace bitwright
