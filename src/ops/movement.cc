// Operators that rearrange elements in a pattern that the shapes decide. They take any element type.
#include <algorithm>

#include "base/input_limits.h"
#include "ops/operands.h"
#include "ops/registry.h"
#include "ops/strided.h"

namespace bitwright {
namespace {

/// The output is the first input under `copy`.
Prepared copied(const Inputs& in, Shape shape, StridedCopy copy) {
  TensorType type{in.dtype(0), std::move(shape)};
  if (copy.moves_nothing() && element_count(type.shape) == in.count(0))
    return Prepared::view(std::move(type));
  return {{std::move(type)},
          [copy = std::move(copy)](const Call& call) { copy.run(call.pool, call.in(0), call.out()); }};
}

class Transpose final : public Op {
 public:
  explicit Transpose(Attributes& attributes) : order_(attributes.find<Shape>("perm")) {
    if (order_) require_rank_within_limit(order_->size());
  }

  Prepared prepare(Inputs& in) const override {
    Shape order = all_axes(in.rank(0));
    if (order_) {
      if (!std::ranges::is_permutation(*order_, order)) {
        fail("perm {} is not an order of the axes of shape {}", to_string(*order_), to_string(in.shape(0)));
      }
      order = *order_;
    } else {
      std::ranges::reverse(order);
    }
    return copied(in, permuted(in.shape(0), order),
                  StridedCopy::transposing(in.dtype(0), in.shape(0), order));
  }

 private:
  std::optional<Shape> order_;
};

Prepared expand(Inputs& in) {
  const Shape shape = broadcast_shapes(in.shape(0), in.ints(1));
  element_count(shape);  // refuses a bad shape before strides are worked out from it
  return copied(in, shape, {in.dtype(0), shape, {broadcast_strides(in.shape(0), shape)}});
}

// Each axis becomes two: the repeats, which read the same elements, and then the axis itself.
Prepared tile(Inputs& in) {
  require_shape(in, 1, {in.rank(0)});
  const Shape repeats = in.ints(1);
  const Shape dense = dense_strides(in.shape(0));
  Shape shape;
  Shape walk;
  Shape strides;
  for (Index axis = 0; axis < in.rank(0); ++axis) {
    shape.push_back(checked_product(repeats[axis], in.shape(0)[axis]));
    walk.insert(walk.end(), {repeats[axis], in.shape(0)[axis]});
    strides.insert(strides.end(), {0, dense[axis]});
  }
  element_count(walk);
  return copied(in, shape, {in.dtype(0), walk, {strides}});
}

struct AxisSlice {
  Index start;
  Index length;
};

AxisSlice slice_axis(Index size, Index start, Index end, Index step) {
  if (step == 0) fail("a step is 0");
  if (size == 0) return {0, 0};
  if (start < 0) start += size;
  if (end < 0) end += size;
  const Index last = step > 0 ? size : size - 1;
  start = std::clamp<Index>(start, 0, last);
  end = std::clamp<Index>(end, step > 0 ? 0 : -1, last);
  if (step > 0) return {start, end > start ? (end - start - 1) / step + 1 : 0};
  return {start, end < start ? (end - start + 1) / step + 1 : 0};
}

Prepared slice(Inputs& in) {
  const Shape starts = in.ints(1);
  const Shape ends = in.ints(2);
  const Shape axes = normalize_axes(in.has(3) ? in.ints(3) : all_axes(rank_of(starts)), in.rank(0));
  const Shape steps = in.has(4) ? in.ints(4) : Shape(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size()) {
    fail("starts, ends, axes and steps must have one length, found {}, {}, {} and {}", starts.size(),
         ends.size(), axes.size(), steps.size());
  }
  Shape shape = in.shape(0);
  StridedCopy::Layout from{dense_strides(shape)};
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const AxisSlice part = slice_axis(shape[axes[i]], starts[i], ends[i], steps[i]);
    shape[axes[i]] = part.length;
    from.start += part.start * from.strides[axes[i]];
    if (part.length > 1) from.strides[axes[i]] *= steps[i];
  }
  return copied(in, shape, {in.dtype(0), shape, from});
}

class Concat final : public Op {
 public:
  explicit Concat(Attributes& attributes) : axis_(attributes.require<Index>("axis")) {}

  Prepared prepare(Inputs& in) const override {
    if (in.size() == 1) return Prepared::view(in.type(0));
    require_dtypes(in, in.dtype(0));
    const Index axis = normalize_axis(axis_, in.rank(0));
    const Shape shape = joined_shape(in, axis);
    const AxisSplit whole(shape, axis);
    std::vector<StridedCopy> copies;
    copies.reserve(in.size());
    Index start = 0;
    for (std::size_t i = 0; i < in.size(); ++i) {
      const Index width = in.shape(i)[axis] * whole.inner;
      copies.push_back(
          {in.dtype(0), {whole.outer, width}, {{width, 1}}, {{whole.size * whole.inner, 1}, start}});
      start += width;
    }
    return {{{in.dtype(0), shape}}, [copies = std::move(copies)](const Call& call) {
              for (std::size_t i = 0; i < copies.size(); ++i)
                copies[i].run(call.pool, call.in(i), call.out());
            }};
  }

 private:
  static Shape joined_shape(const Inputs& in, Index axis) {
    Shape shape = in.shape(0);
    Index total = 0;
    for (std::size_t i = 0; i < in.size(); ++i) {
      if (in.rank(i) == in.rank(0)) shape[axis] = in.shape(i)[axis];
      if (in.shape(i) != shape) {
        fail("shapes {} and {} cannot be joined along axis {}", to_string(in.shape(0)),
             to_string(in.shape(i)), axis);
      }
      total = checked_sum(total, shape[axis]);
    }
    shape[axis] = total;
    element_count(shape);
    return shape;
  }

  Index axis_;
};

class Split final : public Op {
 public:
  explicit Split(Attributes& attributes)
      : axis_(attributes.get<Index>("axis", 0)), parts_(std::ssize(attributes.node().outputs)) {
    const auto declared = attributes.get<Index>("num_outputs", parts_);
    if (declared != parts_ || parts_ == 0)
      fail("num_outputs is {}, but there are {} outputs", declared, parts_);
  }

  Prepared prepare(Inputs& in) const override {
    const Index axis = normalize_axis(axis_, in.rank(0));
    const AxisSplit whole(in.shape(0), axis);
    Prepared prepared;
    std::vector<StridedCopy> copies;
    Index start = 0;
    for (const Index size : sizes(in, whole.size)) {
      prepared.outputs.push_back(in.type(0));
      prepared.outputs.back().shape[axis] = size;
      copies.push_back(
          {in.dtype(0), {whole.outer, size * whole.inner}, {{whole.size * whole.inner, 1}, start}});
      start += size * whole.inner;
    }
    prepared.run = [copies = std::move(copies)](const Call& call) {
      for (std::size_t i = 0; i < copies.size(); ++i) copies[i].run(call.pool, call.in(0), call.out(i));
    };
    return prepared;
  }

 private:
  Shape sizes(Inputs& in, Index total) const {
    Shape sizes;
    if (in.has(1) && in.count(1) > 0) {
      sizes = in.ints(1);
    } else {
      const Index each = ceil_div(total, parts_);
      for (Index i = 0; i < parts_; ++i) sizes.push_back(std::clamp<Index>(total - i * each, 0, each));
    }
    Index sum = 0;
    for (const Index size : sizes) sum = checked_sum(sum, size);
    if (rank_of(sizes) != parts_ || sum != total || std::ranges::min(sizes) < 0) {
      fail("sizes {} do not split an axis of size {} into {} parts", to_string(sizes), total, parts_);
    }
    return sizes;
  }

  Index axis_;
  Index parts_;
};

/// DepthToSpace and its inverse. In the deep tensor, "DCR" puts the place within a block before the channel.
class MoveBlocks final : public Op {
 public:
  MoveBlocks(Attributes& attributes, bool to_space)
      : to_space_(to_space),
        block_(positive(attributes.require<Index>("blocksize"), "blocksize")),
        channel_first_(attributes.choice("mode", {"DCR", "CRD"}) == "CRD") {}

  Prepared prepare(Inputs& in) const override {
    require_rank(in, 0, 4);
    const Shape& x = in.shape(0);
    const Index area = checked_product(block_, block_);
    if (to_space_ ? x[1] % area != 0 : x[2] % block_ != 0 || x[3] % block_ != 0) {
      fail("shape {} does not divide into blocks of {}", to_string(x), block_);
    }
    if (to_space_) {
      const Index channels = x[1] / area;
      const Shape parts = channel_first_ ? Shape{x[0], channels, block_, block_, x[2], x[3]}
                                         : Shape{x[0], block_, block_, channels, x[2], x[3]};
      element_count(parts);
      const Shape order = channel_first_ ? Shape{0, 1, 4, 2, 5, 3} : Shape{0, 3, 4, 1, 5, 2};
      return copied(in, {x[0], channels, x[2] * block_, x[3] * block_},
                    StridedCopy::transposing(in.dtype(0), parts, order));
    }
    const Shape parts = {x[0], x[1], x[2] / block_, block_, x[3] / block_, block_};
    element_count(parts);
    const Shape order = channel_first_ ? Shape{0, 1, 3, 5, 2, 4} : Shape{0, 3, 5, 1, 2, 4};
    return copied(in, {x[0], x[1] * area, parts[2], parts[4]},
                  StridedCopy::transposing(in.dtype(0), parts, order));
  }

 private:
  bool to_space_;
  Index block_;
  bool channel_first_;
};

}  // namespace

std::vector<OpDef> movement_ops() {
  return {
      {"Transpose", make<Transpose>},           {"Expand", make<Plain, expand>, 2, 2},
      {"Tile", make<Plain, tile>, 2, 2},        {"Slice", make<Plain, slice>, 3, 5},
      {"Concat", make<Concat>, 1, kAnyNumber},  {"Split", make<Split>, 1, 2},
      {"DepthToSpace", make<MoveBlocks, true>}, {"SpaceToDepth", make<MoveBlocks, false>},
  };
}

}  // namespace bitwright
