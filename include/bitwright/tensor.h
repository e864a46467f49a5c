#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace bitwright {

/// Element types, numbered as in ONNX. Types narrower than a byte are packed, low bits first.
enum class DType : std::uint8_t {
  undefined = 0,
  f32 = 1,
  u8 = 2,
  i8 = 3,
  u16 = 4,
  i16 = 5,
  i32 = 6,
  i64 = 7,
  string = 8,
  boolean = 9,
  f16 = 10,
  f64 = 11,
  u32 = 12,
  u64 = 13,
  c64 = 14,
  c128 = 15,
  bf16 = 16,
  f8e4m3fn = 17,
  f8e4m3fnuz = 18,
  f8e5m2 = 19,
  f8e5m2fnuz = 20,
  u4 = 21,
  i4 = 22,
  f4e2m1 = 23,
  f8e8m0 = 24,
  u2 = 25,
  i2 = 26,
};

/// The name that NumPy or ml_dtypes gives the type, such as "float32".
std::string_view dtype_name(DType dtype);
int dtype_bits(DType dtype);

template <class T>
constexpr DType dtype_of() {
  if (std::is_same_v<T, float>) return DType::f32;
  if (std::is_same_v<T, double>) return DType::f64;
  if (std::is_same_v<T, bool>) return DType::boolean;
  if (std::is_same_v<T, std::int8_t>) return DType::i8;
  if (std::is_same_v<T, std::int16_t>) return DType::i16;
  if (std::is_same_v<T, std::int32_t>) return DType::i32;
  if (std::is_same_v<T, std::int64_t>) return DType::i64;
  if (std::is_same_v<T, std::uint8_t>) return DType::u8;
  if (std::is_same_v<T, std::uint16_t>) return DType::u16;
  if (std::is_same_v<T, std::uint32_t>) return DType::u32;
  if (std::is_same_v<T, std::uint64_t>) return DType::u64;
  return DType::undefined;
}

using Shape = std::vector<std::int64_t>;

class Tensor;

/// Not for users. The Python package shows a decoder's cache where it lies through these.
namespace detail {
class CacheView;
/// Whether the elements lie in memory that a longer or a shorter cache may share. They must not be written.
bool is_cache_view(const Tensor& tensor);
/// Where the elements lie, and their strides. Unlike `Tensor::bytes`, this never copies.
const std::byte* elements_in_place(const Tensor& tensor);
Shape strides_in_place(const Tensor& tensor);
}  // namespace detail

/// A dense, row-major array. Copies share their elements; `clone` does not.
class Tensor {
 public:
  Tensor() = default;
  /// Allocates the elements and leaves them unset.
  Tensor(DType dtype, Shape shape);
  /// Views memory that `owner` keeps alive. With no owner, the caller keeps it alive.
  Tensor(DType dtype, Shape shape, const void* data, std::shared_ptr<const void> owner = nullptr);

  /// Copies `values`, which must fill `shape`.
  template <class T>
  static Tensor from(Shape shape, const std::vector<T>& values) {
    return copy_of(dtype_of<T>(), std::move(shape), std::as_bytes(std::span(values)));
  }
  static Tensor copy_of(DType dtype, Shape shape, std::span<const std::byte> bytes);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  std::int64_t size() const { return size_; }
  std::size_t byte_size() const;

  /// A decoder's cache, as a run returns it, is copied into dense order when it is first looked at. One that
  /// is only passed on to the next run is not: see docs/decoding.md.
  std::byte* bytes() { return cache_ ? dense_cache() : data_; }
  const std::byte* bytes() const { return cache_ ? dense_cache() : data_; }

  /// The elements. Throws unless T is the tensor's element type.
  template <class T>
  std::span<T> values() {
    require(dtype_of<T>());
    return {reinterpret_cast<T*>(bytes()), static_cast<std::size_t>(size_)};
  }
  template <class T>
  std::span<const T> values() const {
    require(dtype_of<T>());
    return {reinterpret_cast<const T*>(bytes()), static_cast<std::size_t>(size_)};
  }

  Tensor clone() const;
  /// The same elements, shared, under another shape of the same size.
  Tensor reshaped(Shape shape) const;

 private:
  friend class Execution;  // moves its own tensors between blocks of memory without allocating
  friend class detail::CacheView;

  void require(DType dtype) const;
  std::byte* dense_cache() const;

  DType dtype_ = DType::undefined;
  bool is_result_ = false;  // of a session's run
  Shape shape_;
  std::int64_t size_ = 0;
  std::byte* data_ = nullptr;
  std::shared_ptr<const void> owner_;
  std::shared_ptr<detail::CacheView> cache_;  // in place of the two above
};

/// Arrays by name: one batch of a model's inputs, or its outputs.
using TensorMap = std::map<std::string, Tensor>;

/// One axis of a model's input or output: a fixed size, or a free one that may have a name.
struct Dimension {
  std::optional<std::int64_t> size;
  std::string name;
};

/// A model's input or output, as its file declares it.
struct ValueInfo {
  std::string name;
  DType dtype = DType::undefined;
  std::optional<std::vector<Dimension>> shape;  ///< absent if even the rank is free
};

/// For example "[2, 3]".
std::string to_string(const Shape& shape);
/// For example "float32[batch, 3, 224, 224]".
std::string to_string(const ValueInfo& info);

}  // namespace bitwright
