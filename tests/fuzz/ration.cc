#include "ration.h"

#include <algorithm>
#include <cstdlib>
#include <new>

namespace bitwright::fuzz {
namespace {

constexpr std::size_t kLargestBlock = 2 << 20;
constexpr std::size_t kBytesInAll = 48 << 20;
constexpr std::size_t kSmallBlock = 16 << 10;  // never refused, as code that cannot throw may need one

thread_local bool is_rationed = false;
thread_local std::size_t bytes_taken = 0;

void* take(std::size_t bytes, std::size_t alignment) {
  if (is_rationed && bytes > kSmallBlock && (bytes > kLargestBlock || (bytes_taken += bytes) > kBytesInAll))
    return nullptr;
  void* block = nullptr;
  return posix_memalign(&block, std::max(alignment, alignof(std::max_align_t)), bytes) == 0 ? block : nullptr;
}

void* take_or_throw(std::size_t bytes) {
  void* const block = take(bytes, 1);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

}  // namespace

Ration::Ration() {
  is_rationed = true;
  bytes_taken = 0;
}

Ration::~Ration() { is_rationed = false; }

}  // namespace bitwright::fuzz

// The sanitizer's own operators end the process where these throw. It still checks the blocks, through
// malloc.
void* operator new(std::size_t bytes) { return bitwright::fuzz::take_or_throw(bytes); }
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return bitwright::fuzz::take(bytes, 1);
}
void* operator new(std::size_t bytes, std::align_val_t alignment, const std::nothrow_t& /*tag*/) noexcept {
  return bitwright::fuzz::take(bytes, static_cast<std::size_t>(alignment));
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, std::size_t /*bytes*/) noexcept { std::free(block); }
void operator delete(void* block, std::align_val_t /*alignment*/) noexcept { std::free(block); }
