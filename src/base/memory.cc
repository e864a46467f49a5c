#include "base/memory.h"

#include <atomic>
#include <cstdint>
#include <new>

#include "base/error.h"
#include "base/huge_blocks.h"
#include "base/memory_limit.h"

namespace bitwright {
namespace {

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

std::shared_ptr<std::byte> allocate_block(std::size_t bytes) {
  std::shared_ptr<std::byte> memory =
      bytes >= kHugePage ? allocate_huge_block(bytes) : allocate_on_heap(bytes);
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
