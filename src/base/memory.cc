#include "base/memory.h"

#include <sys/sysinfo.h>
#include <atomic>
#include <cstdint>
#include <new>

#include "base/error.h"
#include "base/huge_blocks.h"
#include "base/memory_limit.h"

namespace bitwright {
namespace {

#ifdef BITWRIGHT_SANITIZE
constexpr bool kIsSanitized = true;
#else
constexpr bool kIsSanitized = false;
#endif

// glibc's own aligned blocks do not fit in the holes that others of their size have left, so loading layers
// of one size took twice their memory.
std::shared_ptr<std::byte> allocate_on_heap(std::size_t bytes) {
  std::size_t room = bytes + kCacheLine;
  void* const base = ::operator new(room, std::nothrow);
  if (base == nullptr) return nullptr;
  void* start = base;
  std::align(kCacheLine, bytes, start, room);
  return {static_cast<std::byte*>(start), [base](std::byte*) { ::operator delete(base); }};
}

// A sanitizer sees an overrun only of a block that comes from the heap and has no slack.
std::shared_ptr<std::byte> allocate_exactly(std::size_t bytes) {
  constexpr std::align_val_t kAlignment{kCacheLine};
  return {static_cast<std::byte*>(::operator new(bytes, kAlignment, std::nothrow)),
          [](std::byte* block) { ::operator delete(block, kAlignment); }};
}

// Linux may promise more than this, and then kills the process that uses it.
std::uint64_t machine_bytes() {
  struct sysinfo machine{};
  sysinfo(&machine);
  return (std::uint64_t{machine.totalram} + machine.totalswap) * machine.mem_unit;
}

std::shared_ptr<std::byte> allocate_block(std::size_t bytes) {
  if (bytes >= kHugePage && bytes > machine_bytes())
    fail("out of memory: {} bytes are over the limit of this machine's memory, {}", bytes, machine_bytes());
  const auto usual = bytes >= kHugePage ? allocate_huge_block : allocate_on_heap;
  std::shared_ptr<std::byte> memory = kIsSanitized ? allocate_exactly(bytes) : usual(bytes);
  if (!memory) fail("out of memory: cannot allocate {} bytes", bytes);
  return memory;
}

}  // namespace

std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  if (memory_limit() == 0) return allocate_block(bytes);
  const GuardedAllocation guard(bytes);
  std::shared_ptr<std::byte> block = allocate_block(bytes);
  std::byte* const start = block.get();
  guard.take(start);
  return {start, [block = std::move(block), bytes](std::byte*) mutable {
            GuardedAllocation::release(bytes);
            block.reset();
          }};
}

std::shared_ptr<std::byte> Recycler::take(std::size_t bytes) {
  constexpr std::size_t kLeastBytes = 1 << 16;  // the heap recycles smaller blocks by itself
  if (bytes < kLeastBytes) return allocate(bytes);
  for (const Block& block : blocks_) {
    if (block.memory.use_count() == 1 && block.capacity >= bytes && block.capacity <= 2 * bytes) {
      std::atomic_thread_fence(std::memory_order_acquire);  // the last holder may have been another thread
      return block.memory;
    }
  }
  const std::size_t capacity = bytes + bytes / 8;  // room for a cache that grows from call to call
  Block& block = blocks_[oldest_++ % blocks_.size()];
  block = {allocate(capacity), capacity};
  return block.memory;
}

}  // namespace bitwright
