#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "base/shape.h"

namespace bitwright::testing {

/// A copy that ends where its mapping does, so that reading past it faults. BITWRIGHT_UNFENCED lifts that for
/// qemu 7.2, whose masked loads fault on lanes that are masked out.
template <class T>
class Fenced {
 public:
  explicit Fenced(const std::vector<T>& values)
      : length_(round_up(std::ssize(values) * static_cast<Index>(sizeof(T)), kPage) + kPage),
        base_(static_cast<std::byte*>(
            mmap(nullptr, length_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
        data_(reinterpret_cast<T*>(base_ + length_ - kPage) - values.size()) {
    if (std::getenv("BITWRIGHT_UNFENCED") == nullptr) mprotect(base_ + length_ - kPage, kPage, PROT_NONE);
    std::ranges::copy(values, data_);
  }
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;
  ~Fenced() { munmap(base_, length_); }

  T* data() const { return data_; }
  std::byte* bytes() const { return reinterpret_cast<std::byte*>(data_); }

 private:
  static constexpr Index kPage = 65536;
  Index length_;
  std::byte* base_;
  T* data_;
};

}  // namespace bitwright::testing
