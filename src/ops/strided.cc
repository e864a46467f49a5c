#include "ops/strided.h"

#include <algorithm>
#include <cstring>

#include "kernels/conv/planes.h"
#include "kernels/vector/vector.h"
#include "ops/operands.h"

namespace bitwright {
namespace {

constexpr std::size_t kSource = 0;
constexpr std::size_t kTarget = 1;

void advance(StridedLoop::Offsets& offsets, const StridedLoop::Offsets& strides, Index times) {
  for (std::size_t k = 0; k < offsets.size(); ++k) offsets[k] += strides[k] * times;
}

// Elements go through memcpy, since they may be of any type.
template <Index kBytes>
void copy_words(Elements<const std::byte> from, Elements<std::byte> to, Index n) {
  const std::byte* const source = from.data + from.start * kBytes;
  std::byte* const target = to.data + to.start * kBytes;
  if (from.step == 1 && to.step == 1 && n > 4) {
    std::memcpy(target, source, n * kBytes);
  } else if (from.step == 0 && to.step == 1) {
    std::array<std::byte, kBytes> value{};
    std::memcpy(value.data(), source, kBytes);
    for (Index i = 0; i < n; ++i) std::memcpy(target + i * kBytes, value.data(), kBytes);
  } else {
    for (Index i = 0; i < n; ++i) {
      std::memcpy(target + i * to.step * kBytes, source + i * from.step * kBytes, kBytes);
    }
  }
}

void copy_packed(int bits, Elements<const std::byte> from, Elements<std::byte> to, Index n) {
  if (from.step == 1 && to.step == 1 && ((from.start | to.start | n) * bits) % 8 == 0) {
    std::memcpy(to.data + to.start * bits / 8, from.data + from.start * bits / 8, n * bits / 8);
    return;
  }
  for (Index i = 0; i < n; ++i) {
    const Index bit = (to.start + i * to.step) * bits;
    const auto mask = static_cast<std::byte>((1U << bits) - 1) << (bit % 8);
    const auto code = static_cast<std::byte>(packed_code(from.data, bits, from.start + i * from.step));
    to.data[bit / 8] = (to.data[bit / 8] & ~mask) | code << (bit % 8);
  }
}

// A copy may walk its axes in any order. Where runs would be a few scattered elements, such as the channels
// of a pixel, the axis before them goes last. Transposes of 32-bit elements have their own tiles.
StridedLoop copy_loop(int bits, const Shape& shape, const Shape& from, const Shape& to) {
  constexpr Index kShortRun = 8;
  StridedLoop loop(shape, {from, to});
  std::vector<StridedLoop::Axis> axes = loop.axes();
  const std::size_t count = axes.size();
  if (bits == 32 || bits < 8 || count < 2 || axes.back().size > kShortRun ||
      axes[count - 2].size <= kShortRun)
    return loop;
  std::swap(axes[count - 2], axes.back());
  Shape sizes;
  std::vector<Shape> strides(2);
  for (const StridedLoop::Axis& axis : axes) {
    sizes.push_back(axis.size);
    for (const std::size_t side : {kSource, kTarget}) strides[side].push_back(axis.strides[side]);
  }
  return {sizes, strides};
}

// Whether the last two axes, as `copy_loop` orders them, go from a few planes to whole pixels.
bool interleaves_planes(const StridedLoop& loop) {
  const std::vector<StridedLoop::Axis>& axes = loop.axes();
  if (axes.size() < 2) return false;
  const StridedLoop::Axis& planes = axes[axes.size() - 2];
  return planes.size <= kMostInterleavedPlanes && planes.strides[kTarget] == 1 &&
         axes.back().strides[kSource] == 1 && axes.back().strides[kTarget] == planes.size;
}

void copy_planes(ThreadPool& pool, const StridedLoop& loop, const std::uint8_t* from, std::uint8_t* to) {
  const StridedLoop::Axis& planes = loop.axes()[loop.axes().size() - 2];
  const Index pixels = loop.axes().back().size;
  pool.run_ranges(loop.count() / planes.size, kGrain, [&](Index begin, Index end) {
    for (Index count = 0; begin < end; begin += count) {
      count = std::min(end - begin, pixels - begin % pixels);
      const StridedLoop::Offsets at = loop.offsets_at(begin / pixels * pixels * planes.size + begin % pixels);
      interleave_planes(from + at[kSource], planes.strides[kSource], planes.size, count, to + at[kTarget]);
    }
  });
}

}  // namespace

StridedLoop::StridedLoop(const Shape& shape, const std::vector<Shape>& strides)
    : count_(element_count(shape)) {
  axes_.reserve(shape.size());
  for (std::size_t i = 0; i < shape.size() && count_ > 0; ++i) {
    if (shape[i] == 1) continue;
    Axis axis{shape[i], {}};
    for (std::size_t k = 0; k < strides.size(); ++k) axis.strides.at(k) = strides[k][i];
    Offsets span{};
    advance(span, axis.strides, axis.size);
    if (!axes_.empty() && axes_.back().strides == span) {
      axes_.back() = {axes_.back().size * axis.size, axis.strides};
    } else {
      axes_.push_back(axis);
    }
  }
  if (axes_.empty()) axes_.push_back({1, {1, 1, 1}});
}

StridedLoop StridedLoop::broadcasting(const Shape& shape, const std::vector<Shape>& operands) {
  std::vector<Shape> strides;
  strides.reserve(operands.size());
  for (const Shape& operand : operands) strides.push_back(broadcast_strides(operand, shape));
  return {shape, strides};
}

StridedLoop::Offsets StridedLoop::offsets_at(Index position) const {
  Offsets offsets{};
  for (auto axis = axes_.rbegin(); position != 0; ++axis) {
    advance(offsets, axis->strides, position % axis->size);
    position /= axis->size;
  }
  return offsets;
}

// Divisions are needed only at the start of each plane of the last two axes.
void StridedLoop::run(Index begin, Index end, Body body) const {
  const Axis& columns = axes_.back();
  const Axis rows = axes_.size() > 1 ? axes_[axes_.size() - 2] : Axis{1, {}};
  const Index plane = rows.size * columns.size;
  Run run{.position = begin, .steps = columns.strides};
  while (run.position < end) {
    const Index plane_end = std::min(end, (run.position / plane + 1) * plane);
    Index column = run.position % columns.size;
    run.offsets = offsets_at(run.position);
    for (; run.position < plane_end; run.position += run.length) {
      run.length = std::min(columns.size - column, plane_end - run.position);
      body(run);
      if (column != 0) advance(run.offsets, columns.strides, -std::exchange(column, 0));
      advance(run.offsets, rows.strides, 1);
    }
  }
}

void StridedLoop::run(ThreadPool& pool, Body body) const {
  if (count_ <= kGrain) {
    run(0, count_, body);
  } else {
    pool.run_ranges(count_, kGrain, [&](Index begin, Index end) { run(begin, end, body); });
  }
}

void copy_elements(int bits, Elements<const std::byte> from, Elements<std::byte> to, Index n) {
  if (n <= 0) return;
  if (bits == 32) {
    copy_words<4>(from, to, n);
  } else if (bits == 64) {
    copy_words<8>(from, to, n);
  } else if (bits == 8) {
    copy_words<1>(from, to, n);
  } else if (bits == 16) {
    copy_words<2>(from, to, n);
  } else if (bits == 128) {
    copy_words<16>(from, to, n);
  } else {
    copy_packed(bits, from, to, n);
  }
}

void fill_tensor(ThreadPool& pool, Tensor& tensor, const std::byte* value) {
  static constexpr std::array<std::byte, 16> kZero{};
  const int bits = dtype_bits(tensor.dtype());
  pool.run_ranges(tensor.size(), bits < 8 ? tensor.size() : kGrain, [&](Index begin, Index end) {
    copy_elements(bits, {value != nullptr ? value : kZero.data(), 0, 0}, {tensor.bytes(), begin},
                  end - begin);
  });
}

void copy_tensor(ThreadPool& pool, const Tensor& from, Tensor& to) {
  pool.run_ranges(static_cast<Index>(from.byte_size()), 4 * kGrain, [&](Index begin, Index end) {
    std::memcpy(to.bytes() + begin, from.bytes() + begin, end - begin);
  });
}

StridedCopy::StridedCopy(DType dtype, const Shape& shape, const Layout& from, const Layout& to)
    : bits_(dtype_bits(dtype)),
      from_start_(from.start),
      to_start_(to.start),
      loop_(copy_loop(bits_, shape, from.strides, to.strides)) {
  const std::vector<StridedLoop::Axis>& axes = loop_.axes();
  if (bits_ != 32 || axes.back().strides[kSource] <= 1 || axes.back().strides[kTarget] != 1) return;
  const auto dense = std::ranges::find(axes, 1, [](const auto& axis) { return axis.strides[kSource]; });
  if (dense != axes.end()) source_axis_ = dense - axes.begin();
}

StridedCopy::StridedCopy(DType dtype, const Shape& shape, const Layout& from)
    : StridedCopy(dtype, shape, from, {dense_strides(shape)}) {}

StridedCopy StridedCopy::transposing(DType dtype, const Shape& shape, const Shape& order) {
  return {dtype, permuted(shape, order), {permuted(dense_strides(shape), order)}};
}

bool StridedCopy::moves_nothing() const {
  const StridedLoop::Offsets& steps = loop_.axes().back().strides;
  return from_start_ == 0 && to_start_ == 0 && loop_.axes().size() == 1 && steps[kSource] == 1 &&
         steps[kTarget] == 1;
}

void StridedCopy::run(ThreadPool& pool, const void* from, void* to) const {
  if (source_axis_ >= 0) {
    run_tiles(pool, static_cast<const float*>(from) + from_start_, static_cast<float*>(to) + to_start_);
    return;
  }
  if (bits_ == 8 && interleaves_planes(loop_)) {
    copy_planes(pool, loop_, static_cast<const std::uint8_t*>(from) + from_start_,
                static_cast<std::uint8_t*>(to) + to_start_);
    return;
  }
  const auto copy_run = [&](const StridedLoop::Run& run) {
    copy_elements(
        bits_, {static_cast<const std::byte*>(from), from_start_ + run.offsets[kSource], run.steps[kSource]},
        {static_cast<std::byte*>(to), to_start_ + run.offsets[kTarget], run.steps[kTarget]}, run.length);
  };
  if (bits_ < 8) {
    loop_.run(0, loop_.count(), copy_run);
  } else {
    loop_.run(pool, copy_run);
  }
}

// The source is dense along `columns` and the target along `rows`. A tile of both fits the first-level cache.
void StridedCopy::run_tiles(ThreadPool& pool, const float* from, float* to) const {
  constexpr Index kSide = 64;
  const std::vector<StridedLoop::Axis>& axes = loop_.axes();
  const StridedLoop::Axis& rows = axes.back();
  const StridedLoop::Axis& columns = axes[source_axis_];
  const Index tile_rows = std::min(rows.size, kSide * std::max<Index>(kSide / columns.size, 1));
  const Index tile_columns = std::min(columns.size, kSide * std::max<Index>(kSide / rows.size, 1));
  const Index row_tiles = ceil_div(rows.size, tile_rows);
  const Index matrix_tiles = row_tiles * ceil_div(columns.size, tile_columns);
  const auto transpose = vector_kernels().transpose;

  const auto copy_tile = [&](Index tile) {
    const Index row = tile % row_tiles * tile_rows;
    const Index column = tile % matrix_tiles / row_tiles * tile_columns;
    StridedLoop::Offsets at{};
    advance(at, rows.strides, row);
    advance(at, columns.strides, column);
    Index matrix = tile / matrix_tiles;
    for (Index axis = std::ssize(axes) - 2; matrix != 0; --axis) {
      if (axis == source_axis_) continue;
      advance(at, axes[axis].strides, matrix % axes[axis].size);
      matrix /= axes[axis].size;
    }
    transpose(from + at[kSource], rows.strides[kSource], to + at[kTarget], columns.strides[kTarget],
              std::min(tile_rows, rows.size - row), std::min(tile_columns, columns.size - column));
  };
  const Index tiles = loop_.count() / (rows.size * columns.size) * matrix_tiles;
  pool.run_ranges(tiles, grain_for(tile_rows * tile_columns), [&](Index begin, Index end) {
    for (Index tile = begin; tile < end; ++tile) copy_tile(tile);
  });
}

}  // namespace bitwright
