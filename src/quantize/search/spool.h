// Batches kept in a temporary file, so that memory does not grow with their number.
#pragma once

#include "base/shape.h"
#include "bitwright/data.h"

namespace bitwright {

/// The file is in TMPDIR and has no name, so nothing is left of it however the process ends.
class Spool {
 public:
  Spool();
  Spool(Spool&& other) noexcept;
  Spool& operator=(Spool&& other) noexcept;
  ~Spool();

  void add(const Batch& batch);
  Batch read(Index i) const;

  Index size() const { return std::ssize(offsets_); }
  std::uint64_t bytes() const { return end_; }

 private:
  void append(std::span<const std::byte> bytes);
  void read_at(std::uint64_t& offset, std::span<std::byte> bytes) const;

  int descriptor_ = -1;
  std::vector<std::uint64_t> offsets_;
  std::uint64_t end_ = 0;
};

}  // namespace bitwright
