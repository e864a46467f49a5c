#pragma once

#include <utility>

#include "bitwright/data.h"

namespace bitwright {

/// Copies of the first few batches of a stream. It takes no more once either bound is reached.
class KeptBatches {
 public:
  KeptBatches(std::size_t most_batches, std::size_t most_bytes)
      : most_batches_(most_batches), most_bytes_(most_bytes) {}

  void offer(const Batch& batch) {
    if (batches_.size() >= most_batches_ || bytes_ >= most_bytes_) return;
    for (auto& [name, array] : batches_.emplace_back(batch).arrays) {
      array = array.clone();  // a generator may fill the same memory again
      bytes_ += array.byte_size();
    }
  }

  const std::vector<Batch>& batches() const { return batches_; }

  /// Hands them over, and starts again.
  std::vector<Batch> take() {
    bytes_ = 0;
    return std::exchange(batches_, {});
  }

 private:
  std::size_t most_batches_;
  std::size_t most_bytes_;
  std::vector<Batch> batches_;
  std::size_t bytes_ = 0;
};

}  // namespace bitwright
