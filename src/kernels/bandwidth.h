// How fast this machine reads memory, which depends on whether the bytes fit in a cache.
#pragma once

#include "base/memory.h"
#include "base/thread_pool.h"

namespace bitwright {

/// Reading this much leaves nothing else in the caches of a pool's threads.
std::size_t bytes_beyond_caches(int threads);

/// Memory to be read for the sake of the reading.
class MemoryReader {
 public:
  MemoryReader(std::size_t bytes, ThreadPool& pool);

  /// Reads the first `bytes`, `times` over. Each thread takes a share.
  void read(std::size_t bytes, Index times = 1) const;

  /// The best rate at which the first `bytes` are read again and again, in bytes a second.
  double measure_rate(std::size_t bytes) const;

 private:
  std::size_t bytes_;
  ThreadPool& pool_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace bitwright
