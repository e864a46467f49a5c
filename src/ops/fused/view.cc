#include "ops/fused/view.h"

#include <algorithm>
#include <ranges>

#include "ops/fused/append.h"

namespace bitwright {

View::View(Inputs& in, std::size_t input, bool may_be_cache)
    : input_(input), may_be_cache_(may_be_cache), dtype_(in.dtype(input)) {
  const Shape& shape = in.shape(input);
  make_strided(shape, may_be_cache ? detail::strides_in_place(cache_input(in, input)) : dense_strides(shape));
}

// An empty tensor has no factors, as it has no elements to find.
void View::make_strided(const Shape& shape, const Shape& strides) {
  constexpr std::size_t kSpareFactors = 2;
  factors_.clear();
  factors_.reserve(shape.size() + kSpareFactors);
  const bool is_empty = element_count(shape) == 0;
  for (Index axis = 0; axis < rank_of(shape) && !is_empty; ++axis) {
    if (shape[axis] > 1) factors_.push_back({axis, shape[axis], strides[axis]});
  }
  shape_ = shape;
  start_ = 0;
}

void View::copy_to_scratch(ScratchLayout& layout) {
  Shape sizes;
  Shape strides;
  for (const Factor& factor : merged_factors()) {
    sizes.push_back(factor.size);
    strides.push_back(factor.stride);
  }
  const Index count = element_count(shape_);
  if (count > 0) {
    copies_.push_back({StridedCopy(dtype_, sizes, {strides, start_}),
                       layout.add<std::byte>(static_cast<Index>(byte_size(dtype_, count)))});
  }
  make_dense(shape_);
}

std::span<const View::Factor> View::factors_of(Index axis) const {
  return std::ranges::equal_range(factors_, axis, {}, &Factor::axis);
}

void View::add_factor(const Factor& factor) {
  factors_.insert(std::ranges::upper_bound(factors_, factor.axis, {}, &Factor::axis), factor);
}

// Their axes mean nothing.
View::Factors View::merged_factors() const {
  Factors merged;
  merged.reserve(factors_.size());
  for (const Factor& factor : factors_) {
    if (!merged.empty() && merged.back().stride == factor.size * factor.stride) {
      merged.back() = {0, merged.back().size * factor.size, factor.stride};
    } else {
      merged.push_back(factor);
    }
  }
  return merged;
}

// Deals the factors out to the new axes, and cuts one in two where an axis ends inside it.
bool View::try_reshape(const Shape& result) {
  Factors factors = merged_factors();
  auto next = factors.begin();
  Factors dealt;
  dealt.reserve(factors.size() + result.size());
  for (Index axis = 0; axis < rank_of(result); ++axis) {
    for (Index needed = result[axis]; needed > 1;) {
      const Index taken = std::min(needed, next->size);
      if (needed % taken != 0 || next->size % taken != 0) return false;
      next->size /= taken;
      dealt.push_back({axis, taken, next->stride * next->size});
      needed /= taken;
      if (next->size == 1) ++next;
    }
  }
  factors_ = std::move(dealt);
  shape_ = result;
  return true;
}

void View::expand(const Shape& result) {
  if (element_count(result) == 0) return make_dense(result);
  for (Factor& factor : factors_) factor.axis += rank_of(result) - rank_of(shape_);
  for (Index axis = 0; axis < rank_of(result); ++axis) {
    if (result[axis] > 1 && factors_of(axis).empty()) add_factor({axis, result[axis], 0});
  }
  shape_ = result;
}

void View::slice(const ViewStep& step, const Shape& result, ScratchLayout& layout) {
  const Index axis = normalize_axis(step.axis, rank_of(shape_));
  if (factors_of(axis).size() > 1) copy_to_scratch(layout);
  const Index stride = factors_of(axis).empty() ? 0 : factors_of(axis)[0].stride;
  const bool drops_axis = result.size() < shape_.size();
  if (drops_axis && (step.start < -shape_[axis] || step.start >= shape_[axis]))
    fail_on_index(step.start, shape_[axis]);
  start_ += stride * std::max<Index>(step.start < 0 ? step.start + shape_[axis] : step.start, 0);
  std::erase_if(factors_, [&](const Factor& factor) { return factor.axis == axis; });
  for (Factor& factor : factors_) factor.axis -= drops_axis && factor.axis > axis ? 1 : 0;
  if (!drops_axis && result[axis] > 1) add_factor({axis, result[axis], stride});
  shape_ = result;
}

void View::transpose(const Shape& order) {
  Factors turned;
  turned.reserve(factors_.capacity());
  for (Index axis = 0; axis < rank_of(order); ++axis) {
    for (const Factor& factor : factors_of(order[axis])) turned.push_back({axis, factor.size, factor.stride});
  }
  factors_ = std::move(turned);
}

Shape View::shape_after(const ViewStep& step) const {
  if (step.kind == ViewStep::Kind::transpose) {
    if (!std::ranges::is_permutation(step.order, all_axes(rank_of(shape_))))
      fail("cannot transpose shape {} by {}", to_string(shape_), to_string(step.order));
    return permuted(shape_, step.order);
  }
  Shape result = shape_;
  Index& size = result[normalize_axis(step.axis, rank_of(result))];
  size = checked_product(size, step.times);
  return result;
}

void View::apply(const ViewStep& step, const Shape& result, ScratchLayout& layout) {
  if (element_count(result) == 0) return make_dense(result);
  switch (step.kind) {
    case ViewStep::Kind::reshape:
      if (try_reshape(result)) return;
      copy_to_scratch(layout);
      return make_dense(result);
    case ViewStep::Kind::transpose:
      transpose(step.order);
      shape_ = result;
      return;
    case ViewStep::Kind::expand:
      return expand(result);
    case ViewStep::Kind::slice:
      return slice(step, result, layout);
    case ViewStep::Kind::repeat:
      if (step.times > 1) add_factor({step.axis, step.times, 0});
      shape_ = result;
      return;
  }
}

void View::make_matrices(bool dense_rows, ScratchLayout& layout) {
  const Index last = rank_of(shape_) - 1;
  const bool has_strides = factors_of(last).size() <= 1 && factors_of(last - 1).size() <= 1;
  if (!has_strides || (dense_rows && stride(-1) != 1)) copy_to_scratch(layout);
}

// Any stride would do for an axis of one element. These are the ones that the kernels like best.
Index View::stride(Index axis) const {
  const std::span<const Factor> factors = factors_of(rank_of(shape_) + axis);
  return !factors.empty() ? factors[0].stride : axis == -1 ? 1 : 0;
}

Index View::offset_of_matrix(Index i) const {
  Index offset = start_;
  for (const Factor& factor : std::views::reverse(factors_)) {
    if (factor.axis >= rank_of(shape_) - 2) continue;
    offset += i % factor.size * factor.stride;
    i /= factor.size;
  }
  return offset;
}

const std::byte* View::read(const Call& call) const {
  const std::byte* source = may_be_cache_ ? detail::elements_in_place(*call.inputs[input_]) : call.in(input_);
  for (const Copy& each : copies_) {
    each.copy.run(call.pool, source, each.target.in(call));
    source = each.target.in(call);
  }
  return source;
}

View ViewedOperand::view(Inputs& in, ScratchLayout& layout) const {
  View result(in, input, may_be_cache);
  std::size_t shape = first_shape;
  for (const ViewStep& step : steps)
    result.apply(step, step.needs_shape() ? in.ints(shape++) : result.shape_after(step), layout);
  return result;
}

}  // namespace bitwright
