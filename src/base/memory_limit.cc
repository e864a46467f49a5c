#include "base/memory_limit.h"

#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/fork.h"

namespace bitwright {
namespace {

constexpr std::size_t kCheckedBytes = 1 << 17;  // smaller blocks come out of the headroom
constexpr std::size_t kSmallPage = 4096;

struct ProcessLimits {
  ProcessLimits() { lock_during_forks(mutex); }

  std::mutex mutex;
  std::multiset<std::uint64_t> of_jobs;
  std::atomic<std::uint64_t> least = 0;
  std::atomic<std::uint64_t> promised = 0;  // to blocks that are not resident yet
  std::atomic<Evictor*> evictor = nullptr;
};

ProcessLimits& process_limits() {
  static ProcessLimits& limits = *new ProcessLimits;
  return limits;
}

struct ThreadLimits {
  std::uint64_t limit = 0;
  MemoryMeter* meter = nullptr;
  std::size_t unchecked = 0;  // bytes in small blocks since the last check
};

ThreadLimits& thread_limits() {
  thread_local ThreadLimits limits;
  return limits;
}

// The number after `label` in a file of /proc.
std::uint64_t process_figure(const char* path, const char* label) {
  std::array<char, 8192> contents{};
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  const bool is_read = file >= 0 && read(file, contents.data(), contents.size() - 1) > 0;
  if (file >= 0) close(file);
  const char* const found = is_read ? std::strstr(contents.data(), label) : nullptr;
  if (found == nullptr) fail("cannot read the process's memory from {}", path);
  return std::strtoull(found + std::strlen(label), nullptr, 10);
}

// Left alone, glibc learns to keep freed blocks of up to 32 MiB, and twice that at the top of each thread's
// heap, where nothing can make it give them back.
void have_malloc_return_large_blocks() {
#ifdef __GLIBC__
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it takes malloc's lock
  [[maybe_unused]] static const int done =
      mallopt(M_MMAP_THRESHOLD, 1 << 18) + mallopt(M_TRIM_THRESHOLD, 1 << 19);
#endif
}

std::uint64_t least_limit(std::uint64_t a, std::uint64_t b) { return a == 0 || (b != 0 && b < a) ? b : a; }

}  // namespace

std::uint64_t resident_bytes() { return process_figure("/proc/self/statm", " ") * sysconf(_SC_PAGESIZE); }

// getrusage would report the parent's peak if that were higher.
std::uint64_t peak_resident_bytes() { return process_figure("/proc/self/status", "VmHWM:") * 1024; }

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

MemoryLimit::MemoryLimit(std::uint64_t bytes) : bytes_(bytes) {
  if (bytes == 0) return;
  have_malloc_return_large_blocks();
  ProcessLimits& limits = process_limits();
  const std::scoped_lock lock(limits.mutex);
  limits.of_jobs.insert(bytes);
  limits.least = *limits.of_jobs.begin();
}

MemoryLimit::~MemoryLimit() {
  if (bytes_ == 0) return;
  ProcessLimits& limits = process_limits();
  const std::scoped_lock lock(limits.mutex);
  limits.of_jobs.erase(limits.of_jobs.find(bytes_));
  limits.least = limits.of_jobs.empty() ? 0 : *limits.of_jobs.begin();
}

ThreadMemoryLimit::ThreadMemoryLimit(std::uint64_t bytes) : outer_(thread_limits().limit) {
  if (bytes != 0) have_malloc_return_large_blocks();
  thread_limits().limit = least_limit(outer_, bytes);
}

ThreadMemoryLimit::~ThreadMemoryLimit() { thread_limits().limit = outer_; }

std::uint64_t memory_limit() { return least_limit(thread_limits().limit, process_limits().least); }

bool make_room(std::uint64_t bytes) {
  const std::uint64_t limit = memory_limit();
  if (limit == 0) return true;
  Evictor* const evictor = process_limits().evictor;
  const std::uint64_t before = resident_bytes();
  std::uint64_t resident = before;
  const auto shortfall = [&] {
    const std::uint64_t wanted = resident + process_limits().promised + bytes + kMemoryHeadroom;
    return wanted - std::min(wanted, limit);
  };
  MemoryMeter* const meters = std::exchange(thread_limits().meter, nullptr);  // what is freed is not theirs
  while (shortfall() > 0 && evictor != nullptr && evictor->evict(shortfall())) {
    resident = resident_bytes();
    if (shortfall() == 0) break;
    trim_heap();
    resident = resident_bytes();
  }
  thread_limits().meter = meters;
  for (MemoryMeter* meter = meters; meter != nullptr; meter = meter->outer_)
    meter->start_ -= static_cast<std::int64_t>(before) - static_cast<std::int64_t>(resident);
  return shortfall() == 0;
}

std::uint64_t fixed_memory(bool exactly) {
  if (exactly) {
    make_room(memory_limit());
    trim_heap();
  }
  Evictor* const evictor = process_limits().evictor;
  const std::uint64_t resident = resident_bytes();
  return resident - std::min(resident, evictor != nullptr ? evictor->evictable_bytes() : 0);
}

std::uint64_t spare_memory() {
  const std::uint64_t limit = memory_limit();
  if (limit == 0) return std::uint64_t{1} << 62;
  Evictor* const evictor = process_limits().evictor;
  const std::uint64_t working = evictor != nullptr ? evictor->working_bytes() : 0;
  return limit - std::min(limit, fixed_memory() + working + kMemoryHeadroom);
}

void set_evictor(Evictor& evictor) { process_limits().evictor = &evictor; }

MemoryMeter::MemoryMeter()
    : start_(static_cast<std::int64_t>(resident_bytes())),
      outer_(std::exchange(thread_limits().meter, this)) {}

MemoryMeter::~MemoryMeter() { thread_limits().meter = outer_; }

std::uint64_t MemoryMeter::held() const { return std::max<std::int64_t>(held_, 0); }

std::uint64_t MemoryMeter::peak() {
  peak_ = std::max({peak_, held_, static_cast<std::int64_t>(resident_bytes()) - start_});
  return peak_;
}

GuardedAllocation::GuardedAllocation(std::size_t bytes) : bytes_(bytes) {
  std::size_t& unchecked = thread_limits().unchecked;
  unchecked += bytes;
  if (unchecked >= kCheckedBytes) {
    unchecked = 0;
    make_room(bytes);
  }
  process_limits().promised += bytes;
}

GuardedAllocation::~GuardedAllocation() { process_limits().promised -= bytes_; }

void GuardedAllocation::take(std::byte* block) const {
  volatile std::byte* const pages = block;
  for (std::size_t i = 0; i < bytes_; i += kSmallPage) pages[i] = std::byte{0};
  for (MemoryMeter* meter = thread_limits().meter; meter != nullptr; meter = meter->outer_) {
    meter->held_ += static_cast<std::int64_t>(bytes_);
    meter->peak_ = std::max(meter->peak_, meter->held_);
    if (bytes_ >= kCheckedBytes) meter->peak();
  }
}

void GuardedAllocation::release(std::size_t bytes) {
  for (MemoryMeter* meter = thread_limits().meter; meter != nullptr; meter = meter->outer_) {
    try {
      if (bytes >= kCheckedBytes) meter->peak();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a deleter cannot throw, and it is one sample
    }
    meter->held_ -= static_cast<std::int64_t>(bytes);
  }
}

}  // namespace bitwright
