#include "quantize/stream/spill.h"

#include <mutex>

#include "base/memory_limit.h"
#include "quantize/stream/temporary_file.h"

namespace bitwright {

struct Spill::Store {
  explicit Store(std::size_t bytes) : allowance(bytes) {}

  std::mutex mutex;
  std::size_t allowance;  // what is left of it
  TemporaryFile file;
};

// A tensor's bytes, in memory or in the file.
class Spill::Piece {
 public:
  Piece(std::shared_ptr<Store> store, const Tensor& tensor)
      : store_(std::move(store)), type_(type_of(tensor)), bytes_(tensor.byte_size()) {
    const std::scoped_lock lock(store_->mutex);
    if (bytes_ == 0 || (memory_limit() == 0 && bytes_ <= store_->allowance)) {
      copy_ = tensor.clone();
      store_->allowance -= bytes_;
    } else {
      offset_ = store_->file.append({tensor.bytes(), bytes_});
    }
  }
  Piece(const Piece&) = delete;
  Piece& operator=(const Piece&) = delete;

  ~Piece() {
    const std::scoped_lock lock(store_->mutex);
    if (copy_) {
      store_->allowance += bytes_;
    } else {
      store_->file.discard(offset_, bytes_);
    }
  }

  Tensor load() const {
    if (copy_) return *copy_;
    Tensor tensor(type_.dtype, type_.shape);
    store_->file.read(offset_, {tensor.bytes(), bytes_});
    return tensor;
  }

 private:
  std::shared_ptr<Store> store_;
  TensorType type_;
  std::size_t bytes_;
  std::optional<Tensor> copy_;
  std::uint64_t offset_ = 0;
};

Spill::Spill(std::size_t memory_bytes) : store_(std::make_shared<Store>(memory_bytes)) {}

Constant Spill::keep(const Tensor& tensor) {
  return {type_of(tensor), [piece = std::make_shared<const Piece>(store_, tensor)] { return piece->load(); }};
}

KeptTensors Spill::keep(const TensorMap& tensors) {
  KeptTensors kept;
  for (const auto& [name, tensor] : tensors) kept.emplace(name, keep(tensor));
  return kept;
}

TensorMap load_all(const KeptTensors& tensors) {
  TensorMap loaded;
  for (const auto& [name, constant] : tensors) loaded.emplace(name, constant.load());
  return loaded;
}

}  // namespace bitwright
