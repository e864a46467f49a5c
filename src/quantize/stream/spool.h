// Batches kept in a temporary file, so that memory does not grow with their number.
#pragma once

#include "base/shape.h"
#include "bitwright/data.h"
#include "quantize/stream/temporary_file.h"

namespace bitwright {

class Spool {
 public:
  void add(const Batch& batch);
  Batch read(Index i) const;

  Index size() const { return std::ssize(offsets_); }

 private:
  TemporaryFile file_;
  std::vector<std::uint64_t> offsets_;
};

}  // namespace bitwright
