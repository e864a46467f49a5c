#include "base/shape.h"

#include <algorithm>

#include "base/error.h"
#include "base/input_limits.h"

namespace bitwright {

std::string to_string(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const Index size : shape) sizes.push_back(std::to_string(size));
  return text("[{}]", join(sizes));
}

std::string to_string(const TensorType& type) {
  return text("{}{}", dtype_name(type.dtype), to_string(type.shape));
}

Index element_count(std::span<const Index> sizes) {
  Index count = 1;
  bool empty = false;
  for (const Index size : sizes) {
    empty |= size == 0;
    if (size < 0) fail("shape {} has a negative size", to_string(Shape(sizes.begin(), sizes.end())));
    if (__builtin_mul_overflow(count, std::max<Index>(size, 1), &count) || count > kMostElements) {
      fail("shape {} is too large: the limit is {} elements", to_string(Shape(sizes.begin(), sizes.end())),
           kMostElements);
    }
  }
  return empty ? 0 : count;
}

Index element_count(const Shape& shape, Index begin, Index end) {
  return element_count(std::span(shape).subspan(begin, end - begin));
}

std::size_t byte_size(DType dtype, Index elements) { return ceil_div(elements * dtype_bits(dtype), 8); }

Index normalize_axis(Index axis, Index rank) {
  if (axis < -rank || axis >= rank) fail("axis {} is out of range for rank {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (Index axis = rank_of(shape) - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  const std::size_t skipped = result.size() - shorter.size();
  for (std::size_t axis = 0; axis < shorter.size(); ++axis) {
    Index& size = result[skipped + axis];
    if (size == 1) size = shorter[axis];
    if (shorter[axis] != 1 && shorter[axis] != size) {
      fail("shapes {} and {} do not broadcast", to_string(a), to_string(b));
    }
  }
  return result;
}

Shape broadcast_strides(const Shape& from, const Shape& to) {
  if (broadcast_shapes(from, to) != to) {
    fail("shape {} does not broadcast to {}", to_string(from), to_string(to));
  }
  const Shape dense = dense_strides(from);
  Shape strides(to.size(), 0);
  for (std::size_t axis = 0; axis < from.size(); ++axis) {
    if (from[axis] != 1) strides[to.size() - from.size() + axis] = dense[axis];
  }
  return strides;
}

Shape permuted(const Shape& values, const Shape& order) {
  Shape result;
  for (const Index axis : order) result.push_back(values[axis]);
  return result;
}

Index strided_offset(Index position, const Shape& shape, const Shape& strides) {
  Index offset = 0;
  for (Index axis = rank_of(shape) - 1; axis >= 0 && position != 0; --axis) {
    offset += position % shape[axis] * strides[axis];
    position /= shape[axis];
  }
  return offset;
}

}  // namespace bitwright
