#include "bitwright/tensor.h"

#include <algorithm>

#include "base/error.h"
#include "base/input_limits.h"
#include "base/memory.h"
#include "base/shape.h"

namespace bitwright {

Tensor::Tensor(DType dtype, Shape shape) : Tensor(dtype, std::move(shape), nullptr) {
  std::shared_ptr<std::byte> memory = allocate(byte_size());
  data_ = memory.get();
  owner_ = std::move(memory);
}

Tensor::Tensor(DType dtype, Shape shape, const void* data, std::shared_ptr<const void> owner)
    : dtype_(dtype),
      shape_(std::move(shape)),
      size_(element_count(shape_)),
      data_(static_cast<std::byte*>(const_cast<void*>(data))),
      owner_(std::move(owner)) {
  require_rank_within_limit(shape_.size());
  if (dtype_bits(dtype) == 0) fail("tensors of type {} are not supported", dtype_name(dtype));
}

Tensor Tensor::copy_of(DType dtype, Shape shape, std::span<const std::byte> bytes) {
  const std::size_t needed = bitwright::byte_size(dtype, element_count(shape));
  if (bytes.size() != needed) {
    fail("{} takes {} bytes, but {} were given", to_string(TensorType{dtype, shape}), needed, bytes.size());
  }
  Tensor result(dtype, std::move(shape));
  std::copy_n(bytes.data(), bytes.size(), result.data_);  // GCC 12 makes a byte loop of ranges::copy
  return result;
}

std::size_t Tensor::byte_size() const { return bitwright::byte_size(dtype_, size_); }

Tensor Tensor::clone() const { return copy_of(dtype_, shape_, {bytes(), byte_size()}); }

Tensor Tensor::reshaped(Shape shape) const {
  if (element_count(shape) != size_) fail("cannot reshape {} to {}", to_string(shape_), to_string(shape));
  return {dtype_, std::move(shape), bytes(), cache_ ? cache_ : owner_};
}

void Tensor::require(DType dtype) const {
  if (dtype != dtype_) fail("expected a tensor of {}, found {}", dtype_name(dtype), dtype_name(dtype_));
}

std::string to_string(const ValueInfo& info) {
  if (!info.shape) return text("{}[...]", dtype_name(info.dtype));
  std::vector<std::string> sizes;
  for (const Dimension& axis : *info.shape) {
    const std::string free_name = axis.name.empty() ? "?" : axis.name;
    sizes.push_back(axis.size ? std::to_string(*axis.size) : free_name);
  }
  return text("{}[{}]", dtype_name(info.dtype), join(sizes));
}

}  // namespace bitwright
