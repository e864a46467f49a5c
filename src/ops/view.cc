#include "ops/view.h"

#include <algorithm>
#include <ranges>

namespace bitwright {

View::View(Inputs& in, std::size_t input, bool may_be_cache)
    : input_(input), may_be_cache_(may_be_cache), dtype_(in.dtype(input)) {
  const Shape& shape = in.shape(input);
  make_strided(shape, may_be_cache ? detail::strides_in_place(in.value(input)) : dense_strides(shape));
}

// An empty tensor has no factors, as it has no elements to find.
void View::make_strided(const Shape& shape, const Shape& strides) {
  axes_.assign(shape.size(), {});
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] > 1 && element_count(shape) > 0) axes_[i] = {{shape[i], strides[i]}};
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

View::Axis View::merged_factors() const {
  Axis merged;
  for (const Axis& axis : axes_) {
    for (const Factor& factor : axis) {
      if (!merged.empty() && merged.back().stride == factor.size * factor.stride) {
        merged.back() = {merged.back().size * factor.size, factor.stride};
      } else {
        merged.push_back(factor);
      }
    }
  }
  return merged;
}

// Deals the factors out to the new axes, and cuts one in two where an axis ends inside it.
bool View::try_reshape(const Shape& result) {
  Axis factors = merged_factors();
  auto next = factors.begin();
  std::vector<Axis> axes(result.size());
  for (std::size_t i = 0; i < result.size(); ++i) {
    for (Index needed = result[i]; needed > 1;) {
      const Index taken = std::min(needed, next->size);
      if (needed % taken != 0 || next->size % taken != 0) return false;
      next->size /= taken;
      axes[i].push_back({taken, next->stride * next->size});
      needed /= taken;
      if (next->size == 1) ++next;
    }
  }
  axes_ = std::move(axes);
  shape_ = result;
  return true;
}

void View::expand(const Shape& result) {
  if (element_count(result) == 0) return make_dense(result);
  axes_.insert(axes_.begin(), result.size() - axes_.size(), {});
  for (std::size_t i = 0; i < result.size(); ++i) {
    if (axes_[i].empty() && result[i] > 1) axes_[i] = {{result[i], 0}};
  }
  shape_ = result;
}

void View::slice(const ViewStep& step, const Shape& result, ScratchLayout& layout) {
  const Index axis = normalize_axis(step.axis, rank_of(shape_));
  if (axes_[axis].size() > 1) copy_to_scratch(layout);
  const Index stride = axes_[axis].empty() ? 0 : axes_[axis][0].stride;
  const bool drops_axis = result.size() < shape_.size();
  if (drops_axis && (step.start < -shape_[axis] || step.start >= shape_[axis]))
    fail_on_index(step.start, shape_[axis]);
  start_ += stride * std::max<Index>(step.start < 0 ? step.start + shape_[axis] : step.start, 0);
  if (drops_axis) {
    axes_.erase(axes_.begin() + axis);
  } else {
    axes_[axis] = result[axis] > 1 ? Axis{{result[axis], stride}} : Axis{};
  }
  shape_ = result;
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
    case ViewStep::Kind::transpose: {
      const std::vector<Axis> old = axes_;
      for (std::size_t i = 0; i < old.size(); ++i) axes_[i] = old[step.order[i]];
      shape_ = result;
      return;
    }
    case ViewStep::Kind::expand:
      return expand(result);
    case ViewStep::Kind::slice:
      return slice(step, result, layout);
    case ViewStep::Kind::repeat:
      if (step.times > 1) axes_[step.axis].push_back({step.times, 0});
      shape_ = result;
      return;
  }
}

void View::make_matrices(bool dense_rows, ScratchLayout& layout) {
  const bool has_strides = axes_.back().size() <= 1 && axes_[axes_.size() - 2].size() <= 1;
  if (!has_strides || (dense_rows && stride(-1) != 1)) copy_to_scratch(layout);
}

// Any stride would do for an axis of one element. These are the ones that the kernels like best.
Index View::stride(Index axis) const {
  const Axis& factors = axes_[rank_of(shape_) + axis];
  return !factors.empty() ? factors[0].stride : axis == -1 ? 1 : 0;
}

Index View::offset_of_matrix(Index i) const {
  Index offset = start_;
  for (Index axis = rank_of(shape_) - 3; axis >= 0; --axis) {
    for (const Factor& factor : std::views::reverse(axes_[axis])) {
      offset += i % factor.size * factor.stride;
      i /= factor.size;
    }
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
