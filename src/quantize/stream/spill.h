// Keeping tensors that need not stay in memory.
#pragma once

#include <filesystem>

#include "graph/constant.h"

namespace bitwright {

using KeptTensors = std::map<std::string, Constant>;

TensorMap load_all(const KeptTensors& tensors);

/// Holds tensors in memory up to an allowance, and the rest in a file that has no name, so that nothing is
/// left behind however the process ends. The file is made when it is first needed. Under a memory limit, all
/// go there. Copies share the allowance and the file.
class Spill {
 public:
  /// An empty `folder` stands for the system's temporary one.
  explicit Spill(std::filesystem::path folder = {}, std::size_t memory_bytes = std::size_t{256} << 20);

  /// A copy, which may outlive this. Its room in memory or on the disk is free again once it is dropped.
  Constant keep(const Tensor& tensor);
  KeptTensors keep(const TensorMap& tensors);

  /// Another in the same folder.
  Spill with_allowance(std::size_t memory_bytes) const;

 private:
  class Store;
  std::shared_ptr<Store> store_;
};

}  // namespace bitwright
