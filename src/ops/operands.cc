#include "ops/operands.h"

#include <algorithm>
#include <numeric>

#include "base/input_limits.h"
#include "base/memory.h"

namespace bitwright {

void require_rank(const Inputs& in, std::size_t i, Index rank) {
  if (in.has(i) && in.rank(i) != rank) {
    fail("input {} must have rank {}, found shape {}", i, rank, to_string(in.shape(i)));
  }
}

void require_least_rank(const Inputs& in, std::size_t i, Index rank) {
  if (in.has(i) && in.rank(i) < rank) {
    fail("input {} must have rank {} or more, found shape {}", i, rank, to_string(in.shape(i)));
  }
}

void require_shape(const Inputs& in, std::size_t i, const Shape& shape) {
  if (in.has(i) && in.shape(i) != shape) {
    fail("input {} must have shape {}, found {}", i, to_string(shape), to_string(in.shape(i)));
  }
}

void require_one_value(const Inputs& in, std::size_t i) {
  if (in.has(i) && in.count(i) != 1) {
    fail("input {} must hold one value, found shape {}", i, to_string(in.shape(i)));
  }
}

void require_dtypes(const Inputs& in, DType dtype, std::size_t first) {
  for (std::size_t i = first; i < in.size(); ++i) in.require_dtype(i, dtype);
}

Index integer_input(Inputs& in, std::size_t i) {
  require_one_value(in, i);
  return in.ints(i)[0];
}

Shape normalize_axes(Shape axes, Index rank) {
  require_rank_within_limit(rank);
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    *axis = normalize_axis(*axis, rank);
    if (std::find(axes.begin(), axis, *axis) != axis) fail("axis {} is given twice", *axis);
  }
  return axes;
}

Shape all_axes(Index rank) {
  Shape axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Shape sub_shape(const Shape& shape, Index begin, Index end) {
  return {shape.begin() + begin, shape.begin() + end};
}

Shape joined(std::initializer_list<Shape> parts) {
  Shape result;
  for (const Shape& part : parts) result.insert(result.end(), part.begin(), part.end());
  return result;
}

Index checked_sum(Index a, Index b) {
  Index sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) fail("size {} + {} is too large", a, b);
  return sum;
}

Index checked_product(Index a, Index b) {
  Index product = 0;
  if (__builtin_mul_overflow(a, b, &product)) fail("size {} * {} is too large", a, b);
  return product;
}

Index positive(Index value, std::string_view name) {
  if (value <= 0) fail("{} must be positive, found {}", name, value);
  return value;
}

Index size_from(double value) {
  if (is_nan(value) || value < 0 || value > kMostElements)
    fail("size {} is out of range: the limit is {} elements", value, kMostElements);
  return static_cast<Index>(value);
}

AxisSplit::AxisSplit(const Shape& shape, Index axis)
    : outer(element_count(shape, 0, axis)),
      size(shape[axis]),
      inner(element_count(shape, axis + 1, rank_of(shape))) {}

void fail_on_index(Index index, Index size) {
  fail("index {} is out of range for an axis of size {}", index, size);
}

void IndexReader::require(const Inputs& in, std::size_t i) {
  if (in.has(i) && in.dtype(i) != DType::i32 && in.dtype(i) != DType::i64) {
    fail("input {} must be int32 or int64, found {}", i, dtype_name(in.dtype(i)));
  }
}

void for_each_item(ThreadPool& pool, Index count, Index grain, FunctionRef<void(Index, int)> body) {
  const Index each = std::max(grain, ceil_div(count, Index{4} * pool.threads()));
  pool.run(ceil_div(count, each), [&](Index range, int thread) {
    for (Index item = range * each; item < std::min((range + 1) * each, count); ++item) body(item, thread);
  });
}

std::size_t ScratchLayout::reserve(Index bytes) {
  const Index offset = bytes_;
  constexpr auto kAlignment = static_cast<Index>(kCacheLine);
  bytes_ = checked_sum(checked_sum(offset, bytes), kAlignment - 1) / kAlignment * kAlignment;
  return offset;
}

}  // namespace bitwright
