// Which weights a thread read after which. A model runs its layers in the same order every time, so the last
// panel of one layer can fetch the first of the next, whatever steps, bands or loops lie between them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace bitwright {

/// The addresses are hints: none is ever read through, so they may outlive their weights.
class Followers {
 public:
  /// The calling thread's.
  static Followers& of_this_thread() {
    static thread_local Followers followers;
    return followers;
  }

  /// The thread is about to read `weights`, from `first_read` on.
  void visit(const void* weights, const std::byte* first_read) {
    if (weights == present_) return;
    entry(present_) = first_read;
    present_ = weights;
  }

  /// What it read after the present weights the last time, or null.
  const std::byte* next() { return entry(present_); }

 private:
  static constexpr int kBits = 10;  // weights that collide only prefetch in vain

  const std::byte*& entry(const void* weights) {
    return next_[reinterpret_cast<std::uintptr_t>(weights) * 0x9e3779b97f4a7c15U >> (64 - kBits)];
  }

  const void* present_ = nullptr;
  std::array<const std::byte*, 1 << kBits> next_{};
};

}  // namespace bitwright
