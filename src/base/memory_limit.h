// A bound on the process's resident memory. It is kept by measuring: before a large block is allocated, the
// system is asked how much is resident, and weights are evicted until the block fits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace bitwright {

/// Of this process, mapped pages included.
std::uint64_t resident_bytes();
std::uint64_t peak_resident_bytes();

/// Gives the heap's free pages back to the system.
void trim_heap();

/// Rounded up, in a form that `parse_memory_size` reads, such as "128M".
std::string memory_size_text(std::uint64_t bytes);

/// Throws the error that names the least limit that would do. `needed` includes the process's own memory and
/// `kMemoryHeadroom`.
[[noreturn]] void refuse_memory_limit(std::uint64_t limit, std::uint64_t needed, std::string_view reason);

/// A job's limit, in force on every thread while this object lives. Engines that are made meanwhile take it
/// for theirs. Of several, the least counts. 0 is no limit.
class MemoryLimit {
 public:
  explicit MemoryLimit(std::uint64_t bytes);
  MemoryLimit(const MemoryLimit&) = delete;
  MemoryLimit& operator=(const MemoryLimit&) = delete;
  ~MemoryLimit();

 private:
  std::uint64_t bytes_;
};

/// A limit on the calling thread alone, as for one call on a session.
class ThreadMemoryLimit {
 public:
  explicit ThreadMemoryLimit(std::uint64_t bytes);
  ThreadMemoryLimit(const ThreadMemoryLimit&) = delete;
  ThreadMemoryLimit& operator=(const ThreadMemoryLimit&) = delete;
  ~ThreadMemoryLimit();

 private:
  std::uint64_t outer_;
};

/// The limit in force on this thread, or 0.
std::uint64_t memory_limit();

/// Left free under a limit for what is allocated in small pieces, which nothing checks.
inline constexpr std::uint64_t kMemoryHeadroom = 2 << 20;

/// Evicts until `bytes` more fit under the limit, and returns whether they do. `allocate` calls it.
bool make_room(std::uint64_t bytes);

/// How much more a job may hold, and still leave any engine room to run. Without a limit it is 2^62.
std::uint64_t spare_memory();

/// The resident memory that cannot be evicted. If `exactly`, all the rest is evicted to find out.
std::uint64_t fixed_memory(bool exactly = false);

/// What holds memory that can be made again: see runtime/residency/residency.h.
class Evictor {
 public:
  virtual ~Evictor() = default;
  /// Frees about `bytes`, or as much as it can. Returns false if there was nothing to free.
  virtual bool evict(std::uint64_t bytes) = 0;
  virtual std::uint64_t evictable_bytes() = 0;
  /// The most that a run of any engine needs at once.
  virtual std::uint64_t working_bytes() = 0;
};

/// It must live for ever.
void set_evictor(Evictor& evictor);

/// Measures the memory that the calling thread takes while this object lives, under a limit.
class MemoryMeter {
 public:
  MemoryMeter();
  MemoryMeter(const MemoryMeter&) = delete;
  MemoryMeter& operator=(const MemoryMeter&) = delete;
  ~MemoryMeter();

  /// What came from `allocate`, and is still held.
  std::uint64_t held() const;
  /// The most at once. Memory from elsewhere counts too, if it was resident as a block came or went.
  std::uint64_t peak();

 private:
  friend class GuardedAllocation;
  friend bool make_room(std::uint64_t bytes);

  std::int64_t start_;  // resident at first, less what has been evicted since
  std::int64_t held_ = 0;
  std::int64_t peak_ = 0;
  MemoryMeter* outer_;
};

/// For `allocate`: makes room for a block, and holds that room until the block is resident.
class GuardedAllocation {
 public:
  explicit GuardedAllocation(std::size_t bytes);
  GuardedAllocation(const GuardedAllocation&) = delete;
  GuardedAllocation& operator=(const GuardedAllocation&) = delete;
  ~GuardedAllocation();

  /// Touches every page, since one that is not resident yet would be taken for free room.
  void take(std::byte* block) const;
  /// Call it before the block is freed.
  static void release(std::size_t bytes);

 private:
  std::size_t bytes_;
};

}  // namespace bitwright
