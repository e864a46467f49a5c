// Keeping tensors that need not stay in memory.
#pragma once

#include "graph/constant.h"

namespace bitwright {

using KeptTensors = std::map<std::string, Constant>;

TensorMap load_all(const KeptTensors& tensors);

/// Holds tensors in memory up to an allowance, and the rest in a temporary file. Under a memory limit, all go
/// there. Copies share the allowance and the file.
class Spill {
 public:
  explicit Spill(std::size_t memory_bytes = std::size_t{256} << 20);

  /// A copy, which may outlive this. Its room in memory or on the disk is free again once it is dropped.
  Constant keep(const Tensor& tensor);
  KeptTensors keep(const TensorMap& tensors);

 private:
  struct Store;
  class Piece;

  std::shared_ptr<Store> store_;
};

}  // namespace bitwright
