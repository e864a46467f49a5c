#include "api/float_arrays.h"

#include <algorithm>
#include <array>

#include "api/shared_pool.h"
#include "base/error.h"
#include "base/memory.h"
#include "formats/minifloat.h"

namespace bitwright {

void require_float_type(DType dtype, std::string_view what) {
  if (dtype != DType::f32 && dtype != DType::bf16 && dtype != DType::f16) {
    fail("{} must be float32, bfloat16 or float16; found {}", what, dtype_name(dtype));
  }
}

void widen_floats(DType dtype, const std::byte* elements, float* values, Index n) {
  const auto* const codes = reinterpret_cast<const std::uint16_t*>(elements);
  if (dtype == DType::bf16) return decode_bfloat16(codes, values, n);
  if (dtype == DType::f16) return decode_float16(codes, values, n);
  std::copy_n(reinterpret_cast<const float*>(elements), n, values);
}

void narrow_floats(DType dtype, const float* values, std::byte* elements, Index n) {
  auto* const codes = reinterpret_cast<std::uint16_t*>(elements);
  if (dtype == DType::bf16) return encode_bfloat16(values, codes, n);
  if (dtype == DType::f16) return encode_float16(values, codes, n);
  std::copy_n(values, n, reinterpret_cast<float*>(elements));
}

Tensor converted_floats(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  constexpr Index kRun = 2048;
  Tensor result = recycled_tensor(dtype, tensor.shape());
  shared_pool().run_ranges(tensor.size(), 16 * kRun, [&](Index begin, Index end) {
    std::array<float, kRun> values;
    for (Index first = begin; first < end; first += kRun) {
      const Index n = std::min(kRun, end - first);
      widen_floats(tensor.dtype(), tensor.bytes() + byte_size(tensor.dtype(), first), values.data(), n);
      narrow_floats(dtype, values.data(), result.bytes() + byte_size(dtype, first), n);
    }
  });
  return result;
}

Tensor recycled_tensor(DType dtype, const Shape& shape) {
  const std::size_t bytes = byte_size(dtype, element_count(shape));
  if (bytes > kMostRecycledBytes) return {dtype, shape};
  thread_local Recycler recycler;
  const std::shared_ptr<std::byte> memory = recycler.take(bytes);
  return {dtype, shape, memory.get(), memory};
}

}  // namespace bitwright
