#include "quantize/stream/spill.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <system_error>

#include "base/error.h"
#include "base/memory_limit.h"

namespace bitwright {

class Spill::Store {
 public:
  // A tensor's bytes in memory or in the file.
  class Piece {
   public:
    Piece(std::shared_ptr<Store> store, const Tensor& tensor)
        : store_(std::move(store)), type_(type_of(tensor)) {
      const std::scoped_lock lock(store_->mutex_);
      bytes_ = tensor.byte_size();
      if (bytes_ == 0 || (memory_limit() == 0 && bytes_ <= store_->allowance_)) {
        copy_ = tensor.clone();
        store_->allowance_ -= bytes_;
      } else {
        offset_ = store_->append(tensor);
      }
    }
    Piece(const Piece&) = delete;
    Piece& operator=(const Piece&) = delete;
    ~Piece() {
      const std::scoped_lock lock(store_->mutex_);
      if (copy_) {
        store_->allowance_ += bytes_;
      } else {
        // A file system that cannot do this keeps the room until the file is closed.
        fallocate(store_->descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset_,
                  static_cast<off_t>(bytes_));
      }
    }

    Tensor load() const {
      if (copy_) return *copy_;
      Tensor tensor(type_.dtype, type_.shape);
      store_->transfer("read", bytes_, [&](std::size_t done) {
        return pread(store_->descriptor_, tensor.bytes() + done, bytes_ - done,
                     offset_ + static_cast<off_t>(done));
      });
      return tensor;
    }

   private:
    std::shared_ptr<Store> store_;
    TensorType type_;
    std::size_t bytes_ = 0;
    std::optional<Tensor> copy_;
    off_t offset_ = 0;
  };

  Store(std::filesystem::path folder, std::size_t allowance)
      : folder_(std::move(folder)), allowance_(allowance) {}
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  ~Store() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  const std::filesystem::path& folder() const { return folder_; }

 private:
  [[noreturn]] void fail_to(std::string_view verb, int error) const {
    fail("cannot {} a temporary file in {}: {}; set TMPDIR to a folder with room", verb, folder_.string(),
         std::generic_category().message(error));
  }

  void open_file() {
    std::error_code missing;
    if (folder_.empty()) folder_ = std::filesystem::temp_directory_path(missing);
    std::string name = (folder_ / ".bitwright-XXXXXX").string();
    descriptor_ = mkostemp(name.data(), O_CLOEXEC);
    if (descriptor_ < 0) fail_to("make", errno);
    unlink(name.c_str());
  }

  off_t append(const Tensor& tensor) {
    if (descriptor_ < 0) open_file();
    const off_t offset = end_;
    transfer("write", tensor.byte_size(), [&](std::size_t done) {
      return pwrite(descriptor_, tensor.bytes() + done, tensor.byte_size() - done,
                    offset + static_cast<off_t>(done));
    });
    end_ += static_cast<off_t>(tensor.byte_size());
    return offset;
  }

  void transfer(std::string_view verb, std::size_t bytes, FunctionRef<ssize_t(std::size_t done)> step) const {
    for (std::size_t done = 0; done < bytes;) {
      const ssize_t moved = step(done);
      if (moved < 0 && errno == EINTR) continue;
      if (moved <= 0) fail_to(verb, moved < 0 ? errno : EIO);
      done += moved;
    }
  }

  std::mutex mutex_;
  std::filesystem::path folder_;
  std::size_t allowance_;  // what is left of it
  int descriptor_ = -1;
  off_t end_ = 0;
};

Spill::Spill(std::filesystem::path folder, std::size_t memory_bytes)
    : store_(std::make_shared<Store>(std::move(folder), memory_bytes)) {}

Constant Spill::keep(const Tensor& tensor) {
  return {type_of(tensor),
          [piece = std::make_shared<const Store::Piece>(store_, tensor)] { return piece->load(); }};
}

KeptTensors Spill::keep(const TensorMap& tensors) {
  KeptTensors kept;
  for (const auto& [name, tensor] : tensors) kept.emplace(name, keep(tensor));
  return kept;
}

Spill Spill::with_allowance(std::size_t memory_bytes) const { return Spill(store_->folder(), memory_bytes); }

TensorMap load_all(const KeptTensors& tensors) {
  TensorMap loaded;
  for (const auto& [name, constant] : tensors) loaded.emplace(name, constant.load());
  return loaded;
}

}  // namespace bitwright
