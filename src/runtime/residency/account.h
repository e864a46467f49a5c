#pragma once

#include <atomic>
#include <cstdint>
#include <limits>

namespace bitwright {

/// The most that one run of an engine takes at once, in bytes, if no weights stay in memory.
struct RunFootprint {
  std::uint64_t loading = 0;  ///< its largest step
  std::uint64_t activations = 0;
};

/// What outlasts an engine, when a session drops one and makes another.
struct MemoryAccount {
  explicit MemoryAccount(std::uint64_t bytes) : limit(bytes) {}

  const std::uint64_t limit;  ///< 0 for none
  /// The least that the process was seen to hold beside weights. What the caller's program takes later leaves
  /// less room for weights, but is no reason to refuse a run.
  std::atomic<std::uint64_t> process_bytes = std::numeric_limits<std::uint64_t>::max();
  std::atomic<std::int64_t> evictions = 0;
  std::atomic<std::int64_t> reloads = 0;
};

}  // namespace bitwright
