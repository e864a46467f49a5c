#include "io/convert.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/dtype.h"
#include "formats/minifloat.h"

namespace bitwright {
namespace {

using Value = long double;  // exact for every type, 64-bit integers included

/// One element type's codes, which are its bits as an unsigned number.
class Codec {
 public:
  explicit Codec(DType dtype) : dtype_(dtype), bits_(dtype_bits(dtype)), minifloat_(minifloat_of(dtype)) {
    if (dtype == DType::c64 || dtype == DType::c128) fail("{} cannot be converted", dtype_name(dtype));
    if (dtype_name(dtype).starts_with("int")) lowest_ = -std::ldexp(Value{1}, bits_ - 1);
    span_ = dtype == DType::boolean ? 2 : std::ldexp(Value{1}, bits_);
  }

  Value load(const std::byte* bytes, Index i) const {
    std::uint64_t code = 0;
    std::memcpy(&code, bytes + i * bits_ / 8, ceil_div(bits_, 8));
    if (bits_ < 8) code = (code >> (i * bits_ % 8)) & mask();
    if (dtype_ == DType::f32) return std::bit_cast<float>(static_cast<std::uint32_t>(code));
    if (dtype_ == DType::f64) return std::bit_cast<double>(code);
    if (dtype_ == DType::f8e8m0) return decode_e8m0(code);
    if (minifloat_ != nullptr) return decode_minifloat(*minifloat_, code);
    return code < lowest_ + span_ ? code : code - span_;
  }

  /// Elements narrower than a byte must be stored in order.
  void store(Value value, std::byte* bytes, Index i) const {
    std::uint64_t code = encode(value);
    std::byte* const target = bytes + i * bits_ / 8;
    const int shift = i * bits_ % 8;
    if (shift != 0) code = code << shift | std::to_integer<std::uint64_t>(*target);
    std::memcpy(target, &code, ceil_div(bits_, 8));
  }

 private:
  std::uint64_t mask() const { return ~std::uint64_t{0} >> (64 - bits_); }

  std::uint64_t encode(Value value) const {
    if (dtype_ == DType::f32) return std::bit_cast<std::uint32_t>(static_cast<float>(value));
    if (dtype_ == DType::f64) return std::bit_cast<std::uint64_t>(static_cast<double>(value));
    if (dtype_ == DType::f8e8m0) return encode_e8m0(value, PowerRounding::nearest, true);
    if (minifloat_ != nullptr) return encode_minifloat(*minifloat_, value, false);
    if (value >= lowest_ && value < lowest_ + span_ && value == std::trunc(value)) {
      return static_cast<std::uint64_t>(value < 0 ? value + span_ : value);
    }
    if (std::isnan(value)) fail("{} cannot hold NaN", dtype_name(dtype_));
    fail("{} cannot hold the value {}", dtype_name(dtype_), static_cast<double>(value));
  }

  DType dtype_;
  int bits_;
  const Minifloat* minifloat_;
  Value lowest_ = 0;  // an integer type holds [lowest_, lowest_ + span_)
  Value span_;
};

}  // namespace

Tensor with_plain_booleans(Tensor tensor) {
  if (tensor.dtype() != DType::boolean) return tensor;
  for (std::byte& value : std::span(tensor.bytes(), tensor.byte_size()))
    value = std::min(value, std::byte{1});
  return tensor;
}

Tensor convert_values(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  const Codec from(tensor.dtype());
  const Codec to(dtype);
  Tensor result(dtype, tensor.shape());
  for (Index i = 0; i < tensor.size(); ++i) to.store(from.load(tensor.bytes(), i), result.bytes(), i);
  return result;
}

}  // namespace bitwright
