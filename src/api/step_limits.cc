#include <algorithm>
#include <bit>

#include "base/error.h"
#include "bitwright/detail/profile.h"
#include "kernels/bandwidth.h"
#include "kernels/peaks.h"

namespace bitwright::detail {
namespace {

constexpr double kSecondsForPeaks = 0.06;

// Read rates by the size of what is read, each measured once.
class ReadRates {
 public:
  ReadRates(std::size_t most_bytes, ThreadPool& pool)
      : most_(std::clamp(most_bytes, kLeastBytes, bytes_beyond_caches(pool.threads()))),
        memory_(most_, pool) {}

  // A size is rounded down to a power of two, which errs towards the faster cache, as a limit should.
  double of(std::uint64_t bytes) {
    const std::size_t size =
        bytes >= most_ ? most_ : std::bit_floor(std::max<std::size_t>(bytes, kLeastBytes));
    const auto [rate, is_new] = rates_.try_emplace(size);
    if (is_new) rate->second = memory_.measure_rate(size);
    return rate->second;
  }

 private:
  static constexpr std::size_t kLeastBytes = 32 << 10;

  std::size_t most_;
  MemoryReader memory_;
  std::map<std::size_t, double> rates_;
};

}  // namespace

// A weight is read once in each run, so all the others pass through the caches before it is read again. A
// step's activations were just written, or are about to be read.
MachineLimits measure_limits(const std::vector<StepTime>& steps, int threads) {
  ThreadPool pool(threads);
  const ComputePeaks peaks = measure_compute_peaks(pool, kSecondsForPeaks);
  MachineLimits limits{{{"f32", peaks.f32},
                        {"bf16", std::max(peaks.bf16, peaks.f32)},
                        {"int16", peaks.int16},
                        {"int8", peaks.int8}}};
  std::uint64_t weights = 0;
  std::uint64_t most_activations = 0;
  for (const StepTime& step : steps) {
    weights += step.weight_bytes;
    most_activations = std::max(most_activations, step.activation_bytes);
  }
  ReadRates rates(std::max(weights, most_activations), pool);
  limits.weight_bandwidth = rates.of(weights);
  for (const StepTime& step : steps) {
    StepLimit& limit = limits.steps.emplace_back();
    for (const auto& [operands, count] : step.operations) {
      const auto peak = limits.peaks.find(operands);
      if (peak == limits.peaks.end())
        fail(R"(step "{}" has operations on "{}", for which there is no peak)", step.name, operands);
      limit.compute_seconds += count / peak->second;
    }
    limit.memory_seconds = static_cast<double>(step.weight_bytes) / limits.weight_bandwidth +
                           static_cast<double>(step.activation_bytes) / rates.of(step.activation_bytes);
  }
  return limits;
}

}  // namespace bitwright::detail
