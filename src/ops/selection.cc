// Operators that sort or filter. All but TopK must read their inputs to know the size of their results.
#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "ops/cast.h"
#include "ops/operands.h"
#include "ops/registry.h"
#include "ops/strided.h"

namespace bitwright {
namespace {

/// An order on all values: NaN comes last.
template <class T>
bool precedes(T a, T b) {
  return a < b || (is_nan(b) && !is_nan(a));
}

/// The slices at `positions` along the middle axis.
void take_slices(const Tensor& x, const AxisSplit& split, const Shape& positions, Tensor& y) {
  if (y.byte_size() == 0) return;  // its other axes may be of any length
  for (Index outer = 0, written = 0; outer < split.outer; ++outer) {
    for (const Index position : positions) {
      copy_elements(dtype_bits(x.dtype()), {x.bytes(), (outer * split.size + position) * split.inner},
                    {y.bytes(), written++ * split.inner}, split.inner);
    }
  }
}

Tensor list_of(const Shape& values) { return Tensor::from({rank_of(values)}, values); }

/// Equal values keep their order.
class TopK final : public Op {
 public:
  explicit TopK(Attributes& attributes)
      : axis_(attributes.get<Index>("axis", -1)), largest_(attributes.flag("largest", true)) {
    attributes.ignore("sorted");  // sorted results serve for both
  }

  Prepared prepare(Inputs& in) const override {
    const Index axis = normalize_axis(axis_, in.rank(0));
    const AxisSplit split(in.shape(0), axis);
    const Index k = integer_input(in, 1);
    if (k < 0 || k > split.size) fail("k is {}, but the axis has {} elements", k, split.size);
    Shape shape = in.shape(0);
    shape[axis] = k;
    const auto select = dispatch(NumberTypes{}, in.dtype(0), []<class T>(T) { return select_lane<T>; });
    return {{{in.dtype(0), shape}, {DType::i64, shape}},
            [=, this, result = AxisSplit(shape, axis)](const Call& call) {
              for_each_item(call.pool, split.lanes(), grain_for(4 * split.size), [&](Index lane, int thread) {
                select(call, split, result, lane, largest_,
                       reinterpret_cast<Entry*>(call.scratch) + thread * k);
              });
            },
            sizeof(Entry) * k * in.threads()};
  }

 private:
  /// Every type's values become keys, best first, so that one heap serves all.
  using Entry = std::pair<std::uint64_t, Index>;

  template <class T>
  static std::uint64_t rank_key(T value) {
    constexpr std::uint64_t kSign = std::uint64_t{1} << 63;
    if constexpr (std::is_floating_point_v<T>) {
      if (is_nan(value)) return ~std::uint64_t{0};
      const auto bits = std::bit_cast<std::uint64_t>(value + 0.0);  // the two zeros are equal
      return bits ^ ((0 - (bits >> 63)) | kSign);
    } else {
      return static_cast<std::uint64_t>(value) ^ (std::is_signed_v<T> ? kSign : 0);
    }
  }

  static void replace_worst(std::span<Entry> heap, Entry entry) {
    std::ranges::pop_heap(heap);
    heap.back() = entry;
    std::ranges::push_heap(heap);
  }

  template <class T>
  static void select_lane(const Call& call, const AxisSplit& split, const AxisSplit& result, Index lane,
                          bool largest, Entry* scratch) {
    const T* const x = call.in<T>(0) + split.lane_start(lane);
    const std::uint64_t flip = largest ? ~std::uint64_t{0} : 0;
    const std::span best(scratch, result.size);
    for (Index i = 0; i < result.size; ++i) best[i] = {rank_key(x[i * split.inner]) ^ flip, i};
    std::ranges::make_heap(best);
    for (Index i = result.size; i < split.size; ++i) {
      const std::uint64_t key = rank_key(x[i * split.inner]) ^ flip;
      if (key < best[0].first) replace_worst(best, {key, i});
    }
    std::ranges::sort(best);
    for (Index i = 0, at = result.lane_start(lane); i < result.size; ++i, at += result.inner) {
      call.out<T>(0)[at] = x[best[i].second * split.inner];
      call.out<Index>(1)[at] = best[i].second;
    }
  }

  Index axis_;
  bool largest_;
};

/// The row-major positions of the elements that are not zero.
Shape nonzero_positions(const Tensor& x) {
  require_castable(x.dtype());
  Shape positions;
  std::array<bool, kCastBlock> flags{};
  for (Index start = 0; start < x.size(); start += kCastBlock) {
    const Index n = std::min(kCastBlock, x.size() - start);
    convert(x.dtype(), x.bytes(), start, DType::boolean, flags.data(), 0, n);
    for (Index i = 0; i < n; ++i) {
      if (flags[i]) positions.push_back(start + i);
    }
  }
  return positions;
}

Prepared nonzero(Inputs& in) {
  Shape positions = nonzero_positions(in.value(0));
  const Index count = rank_of(positions);
  Tensor coordinates(DType::i64, {in.rank(0), count});
  const std::span<Index> y = coordinates.values<Index>();
  for (Index axis = in.rank(0) - 1; axis >= 0; --axis) {
    const Index size = in.shape(0)[axis];
    for (Index i = 0; i < count; ++i)
      y[axis * count + i] = std::exchange(positions[i], positions[i] / size) % size;
  }
  return Prepared::results({coordinates});
}

/// With no axis, the tensor is taken as flat.
class AlongOptionalAxis : public Op {
 protected:
  explicit AlongOptionalAxis(Attributes& attributes) : axis_(attributes.find<Index>("axis")) {}

  AxisSplit split_of(const Inputs& in) const {
    return axis_ ? AxisSplit(in.shape(0), normalize_axis(*axis_, in.rank(0))) : AxisSplit({in.count(0)}, 0);
  }

  Shape shape_with(const Inputs& in, Index size) const {
    if (!axis_) return {size};
    Shape shape = in.shape(0);
    shape[normalize_axis(*axis_, in.rank(0))] = size;
    return shape;
  }

 private:
  std::optional<Index> axis_;
};

class Compress final : public AlongOptionalAxis {
 public:
  explicit Compress(Attributes& attributes) : AlongOptionalAxis(attributes) {}

  Prepared prepare(Inputs& in) const override {
    in.require_dtype(1, DType::boolean);
    require_rank(in, 1, 1);
    const AxisSplit split = split_of(in);
    const Shape positions = nonzero_positions(in.value(1));
    if (!positions.empty()) checked_index(positions.back(), split.size);
    return {{{in.dtype(0), shape_with(in, rank_of(positions))}},
            [=](const Call& call) { take_slices(*call.inputs[0], split, positions, *call.outputs[0]); }};
  }
};

class Unique final : public AlongOptionalAxis {
 public:
  explicit Unique(Attributes& attributes)
      : AlongOptionalAxis(attributes), sorted_(attributes.flag("sorted", true)) {}

  Prepared prepare(Inputs& in) const override {
    const Tensor& x = in.value(0);
    const AxisSplit split = split_of(in);
    const auto compare = dispatch(NativeTypes{}, x.dtype(), []<class T>(T) { return slice_precedes<T>; });
    const auto less = [&](Index a, Index b) { return compare(x, split, a, b); };
    Shape order = all_axes(split.size);
    std::ranges::stable_sort(order, less);

    Shape firsts;  // where each distinct slice first occurs
    Shape first_of(split.size);
    for (const Index position : order) {
      if (firsts.empty() || less(firsts.back(), position)) firsts.push_back(position);
      first_of[position] = firsts.back();
    }
    if (!sorted_) std::ranges::sort(firsts);

    Shape inverse(split.size);
    Shape counts(firsts.size(), 0);
    for (Index i = 0; i < rank_of(firsts); ++i) inverse[firsts[i]] = i;
    for (Index i = 0; i < split.size; ++i) ++counts[inverse[i] = inverse[first_of[i]]];
    Tensor y(x.dtype(), shape_with(in, rank_of(firsts)));
    take_slices(x, split, firsts, y);
    return Prepared::results({y, list_of(firsts), list_of(inverse), list_of(counts)});
  }

 private:
  template <class T>
  static bool slice_precedes(const Tensor& tensor, const AxisSplit& split, Index a, Index b) {
    for (Index lane = 0; lane < split.lanes(); ++lane) {
      const T* const x = reinterpret_cast<const T*>(tensor.bytes()) + split.lane_start(lane);
      if (precedes(x[a * split.inner], x[b * split.inner])) return true;
      if (precedes(x[b * split.inner], x[a * split.inner])) return false;
    }
    return false;
  }

  bool sorted_;
};

struct Box {
  std::array<float, 2> low;
  std::array<float, 2> high;

  float area() const { return (high[0] - low[0]) * (high[1] - low[1]); }
};

float intersection_over_union(const Box& a, const Box& b) {
  const Box both{{std::max(a.low[0], b.low[0]), std::max(a.low[1], b.low[1])},
                 {std::min(a.high[0], b.high[0]), std::min(a.high[1], b.high[1])}};
  if (both.high[0] <= both.low[0] || both.high[1] <= both.low[1]) return 0;
  return both.area() / (a.area() + b.area() - both.area());
}

class NonMaxSuppression final : public Op {
 public:
  explicit NonMaxSuppression(Attributes& attributes) : centred_(attributes.flag("center_point_box")) {}

  Prepared prepare(Inputs& in) const override {
    require_rank(in, 1, 3);
    const Shape& shape = in.shape(1);
    const Index classes = shape[1];
    const Index count = shape[2];
    require_shape(in, 0, {shape[0], count, 4});
    const Limits limits{in.has(2) ? integer_input(in, 2) : 0, in.has(3) ? in.scalar(3) : 0,
                        in.has(4) ? std::optional(in.scalar(4)) : std::nullopt};
    if (limits.overlap < 0 || limits.overlap > 1)
      fail("iou_threshold must be from 0 to 1, found {}", limits.overlap);
    const std::span<const float> boxes = in.value(0).values<float>();
    const std::span<const float> scores = in.value(1).values<float>();

    std::vector<Shape> kept(count == 0 ? 0 : shape[0] * classes);
    in.context().pool.run(std::ssize(kept), [&](Index list, int /*thread*/) {
      kept[list] = select(&boxes[list / classes * count * 4], scores.subspan(list * count, count), limits);
    });
    Shape rows;
    for (Index list = 0; list < std::ssize(kept); ++list) {
      for (const Index box : kept[list]) rows.insert(rows.end(), {list / classes, list % classes, box});
    }
    return Prepared::results({Tensor::from({rank_of(rows) / 3, 3}, rows)});
  }

 private:
  struct Limits {
    Index boxes;
    double overlap;
    std::optional<double> score;
  };

  Box box_at(const float* v) const {
    if (centred_) return {{v[0] - v[2] / 2, v[1] - v[3] / 2}, {v[0] + v[2] / 2, v[1] + v[3] / 2}};
    return {{std::min(v[0], v[2]), std::min(v[1], v[3])}, {std::max(v[0], v[2]), std::max(v[1], v[3])}};
  }

  Shape select(const float* boxes, std::span<const float> scores, const Limits& limits) const {
    Shape candidates;
    for (Index i = 0; i < std::ssize(scores); ++i) {
      if (!limits.score || scores[i] > *limits.score) candidates.push_back(i);
    }
    // A heap, since few of the candidates are usually needed.
    const auto is_worse = [&](Index a, Index b) {
      return precedes(scores[a], scores[b]) || (!precedes(scores[b], scores[a]) && a > b);
    };
    std::ranges::make_heap(candidates, is_worse);
    Shape kept;
    std::vector<Box> kept_boxes;
    for (; !candidates.empty() && rank_of(kept) < limits.boxes; candidates.pop_back()) {
      std::ranges::pop_heap(candidates, is_worse);
      const Box box = box_at(boxes + 4 * candidates.back());
      const auto overlaps = [&](const Box& other) {
        return intersection_over_union(box, other) > limits.overlap;
      };
      if (std::ranges::any_of(kept_boxes, overlaps)) continue;
      kept.push_back(candidates.back());
      kept_boxes.push_back(box);
    }
    return kept;
  }

  bool centred_;
};

}  // namespace

std::vector<OpDef> selection_ops() {
  return {
      {"TopK", make<TopK>, 2, 2},
      {"NonZero", make<Plain, nonzero>},
      {"Compress", make<Compress>, 2, 2},
      {"Unique", make<Unique>},
      {"NonMaxSuppression", make<NonMaxSuppression>, 2, 5},
  };
}

}  // namespace bitwright
