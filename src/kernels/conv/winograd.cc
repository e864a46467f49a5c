#include "kernels/conv/winograd.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/memory.h"
#include "kernels/conv/byte_tiles.h"
#include "kernels/conv/centred.h"
#include "kernels/conv/winograd_transforms.h"
#include "kernels/gemm/followers.h"
#include "kernels/lines.h"

namespace bitwright {
namespace {

constexpr Index kMostPoints = 36;
constexpr Index kBlockColumns = 64;  // go to the epilogue together: a cache line of codes
constexpr Index kRunPixels = 16;     // along a line, likewise

constexpr Index points_of(Index side) { return (side + 2) * (side + 2); }

// Some output channels of one group, which one call of the kernel sums. Narrow ones share a panel.
struct Piece {
  Index first_column;
  Index columns;
  Index first_step;  // of the group's inputs
  Index panel;
  Index offset;  // columns from the panel's start
};

struct ColumnBlock {
  Index first() const { return pieces.front().first_column; }
  Index columns() const { return pieces.back().first_column + pieces.back().columns - first(); }
  std::vector<Piece> pieces;
};

// The tiles of one size of input, and their blocks. A task is a block of tiles by a block of columns.
struct TileBlocks {
  Window window;
  Window grid;  // has a pixel for each tile, so that a cursor can walk them
  Index tiles;
  Index blocks;
  // Bytes between points, in the inputs and the sums. Both are laid out [point][tile][channel].
  Index values_stride;
  Index sums_stride;
};

// A thread's scratch memory.
struct TileSpace {
  Index* block;  // whose inputs `values` holds
  std::byte* values;
  std::byte* sums;
  std::byte* pixels;
  std::byte* padding;
};

class WinogradFilters final : public Filters {
 public:
  /// `weight(output, k)` gives a float or an int16, to suit the kernel.
  template <class Weight>
  WinogradFilters(const GemmKernel& kernel, const WinogradTransforms& transforms, const FilterShape& shape,
                  const Weight& weight)
      : kernel_(kernel),
        transforms_(transforms),
        side_(transforms.side),
        points_(points_of(side_)),
        inputs_(shape.inputs),
        steps_(ceil_div(inputs_ / shape.groups, values_per_step(kernel.lane))),
        panel_bytes_(steps_ * kernel.panel_width * kLaneBytes),
        tile_values_(odd_lines(steps_ * shape.groups * kLaneBytes)) {
    cut_into_pieces(shape);
    panels_ = allocate(weight_bytes());
    pack_panels(inputs_ / shape.groups, weight);
  }

  CentredTerms terms;  // for codes

  ConvolutionPlan plan(const Window& window, Index images, int threads) const override {
    const TileBlocks tiling = block_tiles(window, images, threads);
    const Index sums = kLine + points_ * tiling.values_stride;
    const Index pixels = sums + points_ * tiling.sums_stride;
    const Index padding = pixels + side_ * kRunPixels * tile_sums_;
    const Index thread_bytes = padding + round_up(pixel_bytes(), kLine);
    const auto run = [=, this](const LeftOperand& input, const Epilogue& epilogue, ThreadPool& pool,
                               std::byte* scratch) {
      const auto space = [&](int thread) {
        std::byte* const start = scratch + thread * thread_bytes;
        return TileSpace{reinterpret_cast<Index*>(start), start + kLine, start + sums, start + pixels,
                         start + padding};
      };
      for (int thread = 0; thread < threads; ++thread) *space(thread).block = -1;
      pool.run(tiling.blocks * std::ssize(blocks_),
               [&](Index task, int thread) { run_task(task, tiling, input, epilogue, space(thread)); });
    };
    const Index depth = steps_ * values_per_step(kernel_.lane);
    const Index outputs = blocks_.back().first() + blocks_.back().columns();
    const double products =
        static_cast<double>(tiling.tiles) * static_cast<double>(points_ * depth * outputs);
    return {run, static_cast<std::size_t>(threads * thread_bytes),
            KernelWork{kernel_.lane, products, weight_bytes()}};
  }

 private:
  bool is_integer() const { return kernel_.lane != Lane::f32; }
  Index pixel_bytes() const { return is_integer() ? inputs_ : inputs_ * kLaneBytes; }
  Index panel_count() const { return blocks_.back().pieces.back().panel + 1; }
  Index weight_bytes() const { return panel_count() * points_ * panel_bytes_; }
  std::byte* panel(Index i, Index point) const {
    return panels_.get() + (i * points_ + point) * panel_bytes_;
  }

  void cut_into_pieces(const FilterShape& shape) {
    const Index width = shape.outputs / shape.groups;
    Index place = 0;  // in the columns of all the panels
    Index widest = 0;
    for (Index column = 0; column < shape.outputs;) {
      const Index offset = place % kernel_.panel_width;
      const Index columns = std::min(width - column % width, kernel_.panel_width - offset);
      if (blocks_.empty() || blocks_.back().columns() >= kBlockColumns) blocks_.emplace_back();
      blocks_.back().pieces.push_back(
          {column, columns, column / width * steps_, place / kernel_.panel_width, offset});
      widest = std::max(widest, column - blocks_.back().first() + round_up(columns, kernel_.lanes));
      place += round_up(columns, kernel_.lanes);
      column += columns;
    }
    tile_sums_ = round_up(widest * kLaneBytes, kLine);
  }

  template <class Weight>
  void pack_panels(Index inputs, const Weight& weight) {
    using Value = decltype(weight(0, 0));
    const Index width = kernel_.panel_width;
    const Index row = steps_ * values_per_step(kernel_.lane);
    std::vector<Value> taps(9 * row);
    std::vector<Value> lines((side_ + 2) * 3 * row);
    std::vector<Value> mixed(points_ * width * row);  // [point][column][input]
    const auto flush = [&](Index i) {
      // Packing only moves lanes, so two int16 pass as one float.
      for (Index point = 0; point < points_; ++point) {
        pack_float_panel(kernel_, {reinterpret_cast<const float*>(&mixed[point * width * row]), steps_, 1},
                         width, steps_, reinterpret_cast<float*>(panel(i, point)));
      }
    };
    Index filling = 0;
    for (const ColumnBlock& block : blocks_) {
      for (const Piece& piece : block.pieces) {
        if (piece.panel != filling) flush(std::exchange(filling, piece.panel));
        for (Index column = 0; column < piece.columns; ++column) {
          for (Index tap = 0; tap < 9; ++tap) {
            for (Index i = 0; i < inputs; ++i)
              taps[tap * row + i] = weight(piece.first_column + column, tap * inputs + i);
          }
          mix_taps(taps.data(), 3 * row, lines.data(), 3 * row);
          for (Index y = 0; y < side_ + 2; ++y) {
            mix_taps(&lines[y * 3 * row], row,
                     &mixed[(y * (side_ + 2) * width + piece.offset + column) * row], width * row);
          }
        }
      }
    }
    flush(filling);
  }

  // From three runs of `count` values, one after another, to those of the points along one axis.
  template <class Value>
  void mix_taps(const Value* taps, Index count, Value* points, Index stride) const {
    for (Index point = 0; point < side_ + 2; ++point, points += stride) {
      std::fill_n(points, count, Value{0});
      for (Index tap = 0; tap < 3; ++tap) {
        const auto factor = static_cast<Value>(side_ == 2 ? kMixForTwo[point][tap] : kMixForFour[point][tap]);
        if (factor == 0) continue;
        for (Index i = 0; i < count; ++i) points[i] += factor * taps[tap * count + i];
      }
    }
  }

  // Every block of tiles reads all the weights. If those stay in the second-level cache, a block is small
  // enough to stay beside them. If not, it must be tall enough for its arithmetic to hide their trip from
  // memory, and threads share the columns before they share the tiles.
  TileBlocks block_tiles(const Window& window, Index images, int threads) const {
    constexpr Index kTallBlock = 32;
    TileBlocks result{window};
    for (const int axis : {1, 2}) result.grid.axes[axis].output = ceil_div(window.axes[axis].output, side_);
    result.tiles = images * result.grid.output_pixels();
    const auto l2 = static_cast<Index>(cache_sizes().l2);
    const bool weights_stay = weight_bytes() <= l2 / 2;
    const Index fitting = l2 / 3 / (points_ * (tile_values_ + tile_sums_)) / kernel_.tile_rows;
    const Index most = weights_stay ? std::clamp<Index>(fitting, 2, 5) * kernel_.tile_rows : kTallBlock;
    result.blocks = ceil_div(result.tiles, most);
    if (result.blocks > 1 || std::ssize(blocks_) % threads != 0)
      result.blocks = std::min(round_up(result.blocks, threads), ceil_div(result.tiles, kernel_.tile_rows));
    const Index largest = ceil_div(result.tiles, std::max<Index>(result.blocks, 1));
    result.values_stride = odd_lines(largest * tile_values_);
    result.sums_stride = odd_lines(largest * tile_sums_);
    return result;
  }

  void run_task(Index task, const TileBlocks& tiling, const LeftOperand& input, const Epilogue& epilogue,
                const TileSpace& space) const {
    const Index block = task / std::ssize(blocks_);
    const ColumnBlock& columns = blocks_[task % std::ssize(blocks_)];
    const Index first = tiling.tiles * block / tiling.blocks;
    const Index tiles = tiling.tiles * (block + 1) / tiling.blocks - first;
    Followers::of_this_thread().visit(this, panel(columns.pieces.front().panel, 0));
    const WindowCursor start(tiling.grid, first);
    if (std::exchange(*space.block, block) != block) read_tiles(tiling, start, tiles, input, space);
    for (const Piece& piece : columns.pieces) {
      multiply(tiling, piece, tiles, space.values,
               space.sums + (piece.first_column - columns.first()) * kLaneBytes);
    }
    write_tiles(tiling, start, tiles, columns, input, epilogue, space);
  }

  Scaling scaling_of(const Window& window, const LeftOperand& input, Index image) const {
    return is_integer() ? input.scaling_of(image * window.output_pixels()) : Scaling{};
  }

  void read_tiles(const TileBlocks& tiling, WindowCursor tile, Index tiles, const LeftOperand& input,
                  const TileSpace& space) const {
    const WindowAxis height = tiling.window.axes[1];
    const WindowAxis width = tiling.window.axes[2];
    const Index size = side_ + 2;
    const Index bytes = pixel_bytes();
    std::array<const std::byte*, kMostPoints> pixels{};
    for (Index i = 0, image = -1; i < tiles; ++i, tile.advance()) {
      if (std::exchange(image, tile.image()) != tile.image())
        std::memset(space.padding, scaling_of(tiling.window, input, image).zero_point, bytes);
      const Index top = height.position(tile.at(1) * side_, 0);
      const Index left = width.position(tile.at(2) * side_, 0);
      const std::byte** next = pixels.data();
      for (Index y = top; y < top + size; ++y) {
        const Index inside = y >= 0 && y < height.input ? width.input : 0;
        const Index line = (image * height.input + y) * width.input;
        for (Index x = left; x < left + size; ++x)
          *next++ = x >= 0 && x < inside ? input.data + (line + x) * bytes : space.padding;
      }
      transforms_.read(pixels.data(), space.values + i * tile_values_, tiling.values_stride, inputs_);
    }
  }

  // The kernel writes whole vectors. What passes the piece's end is overwritten by the next piece.
  void multiply(const TileBlocks& tiling, const Piece& piece, Index tiles, const std::byte* values,
                std::byte* sums) const {
    const std::byte* const end = panels_.get() + weight_bytes();
    for (Index point = 0; point < points_; ++point) {
      const std::byte* const weights = panel(piece.panel, point);
      const std::byte* const next = weights + panel_bytes_ == end ? panels_.get() : weights + panel_bytes_;
      kernel_.multiply({.left = values + point * tiling.values_stride + piece.first_step * kLaneBytes,
                        .left_stride = tile_values_,
                        .rows = tiles,
                        .panel = weights + piece.offset * kLaneBytes,
                        .columns = piece.columns,
                        .steps = steps_,
                        .sums = sums + point * tiling.sums_stride,
                        .sums_stride = tile_sums_,
                        .accumulate = false,
                        .upcoming = {next, static_cast<std::size_t>(piece.offset == 0 ? panel_bytes_ : 0)}});
    }
  }

  // A few neighbouring tiles at a time become pixels, and each of their lines goes through the epilogue.
  void write_tiles(const TileBlocks& tiling, WindowCursor tile, Index tiles, const ColumnBlock& columns,
                   const LeftOperand& input, const Epilogue& epilogue, const TileSpace& space) const {
    const Index height = tiling.window.axes[1].output;
    const Index width = tiling.window.axes[2].output;
    const Index stride = tile_sums_ / kLaneBytes;
    const Index most = side_ == 2 ? kRunPixels / 2 : kRunPixels / 4;
    std::array<RowTerms, kRunPixels> row_terms;
    for (Index done = 0; done < tiles;) {
      const Index run = std::min({most, tiles - done, tiling.grid.axes[2].output - tile.at(2)});
      const Index top = tile.at(1) * side_;
      const Index left = tile.at(2) * side_;
      const Index corner = (tile.image() * height + top) * width + left;
      row_terms.fill({scaling_of(tiling.window, input, tile.image())});
      for (Index i = 0; i < run; ++i, ++done, tile.advance()) {
        transforms_.write(space.sums + done * tile_sums_, tiling.sums_stride,
                          space.pixels + i * side_ * tile_sums_, stride, kRunPixels * stride,
                          columns.columns());
      }
      for (Index y = 0; y < std::min(side_, height - top); ++y) {
        finish_(epilogue, {space.pixels + y * kRunPixels * tile_sums_, stride, corner + y * width,
                           std::min(run * side_, width - left), columns.first(), columns.columns(),
                           is_integer() ? row_terms.data() : nullptr, terms.columns()});
      }
    }
  }

  const GemmKernel& kernel_;
  const WinogradTransforms& transforms_;
  Index side_;
  Index points_;
  Index inputs_;
  Index steps_;  // of a group
  Index panel_bytes_;
  Index tile_values_;    // bytes, for one point
  Index tile_sums_ = 0;  // the same, for a block of columns
  std::vector<ColumnBlock> blocks_;
  std::shared_ptr<std::byte> panels_;  // [panel][point][step][column]
  Finish finish_ = finish_kernel();
};

const GemmKernel& word_kernel() {
  const std::vector<const GemmKernel*> kernels = gemm_kernels();
  return **std::ranges::find(kernels, Lane::i16x2, &GemmKernel::lane);
}

const GemmKernel& fastest_integer_kernel() {
  const std::vector<const GemmKernel*> kernels = gemm_kernels();
  return **std::ranges::find_if(kernels, has_integer_sums, &GemmKernel::lane);
}

// Products in a cycle, on a core that starts two multiplications in each. Without a dot product, the
// additions take their share of the core.
double products_per_cycle(const GemmKernel& kernel) {
  const auto whole = static_cast<double>(2 * kernel.lanes * values_per_step(kernel.lane));
  if (kernel.lane == Lane::f32) return whole;
  if (kernel.trims_pairs()) return 0.5 * whole;
  const bool has_word_dot = includes(kernel.isa, Isa::avx_vnni) || includes(kernel.isa, Isa::avx512_vnni);
  return kernel.lane == Lane::u8i8x4 || has_word_dot ? whole : 0.65 * whole;
}

// The cycles that one image takes for each pair of channels.
class Costs {
 public:
  explicit Costs(const FilterShape& shape)
      : shape_(shape),
        height_(shape.height > 0 ? shape.height : kLikelySide),
        width_(shape.width > 0 ? shape.width : kLikelySide),
        inputs_(static_cast<double>(shape.inputs) / static_cast<double>(shape.groups)),
        outputs_(static_cast<double>(shape.outputs) / static_cast<double>(shape.groups)) {}

  double direct(const GemmKernel& kernel, bool gathers) const {
    const double gathering = gathers ? kGathering / static_cast<double>(kernel.lanes) / outputs_ : 0;
    const double computing =
        static_cast<double>(height_ * width_) * (1 / products_per_cycle(kernel) + gathering);
    return 9 * with_weights(computing, kernel.lane == Lane::f32 ? kLaneBytes : 1);
  }

  double winograd(const GemmKernel& kernel, Index side) const {
    const Index points = points_of(side);
    const Index weight_bytes = kLaneBytes / values_per_step(kernel.lane);
    // An image of unknown size may be too small to pay for weights that are far beyond the cache.
    const Index all_bytes = points * weight_bytes * shape_.outputs * shape_.inputs / shape_.groups;
    if (shape_.height * shape_.width == 0 && all_bytes > 4 * static_cast<Index>(cache_sizes().l2))
      return 1e30;
    const auto tiles = static_cast<double>(ceil_div(height_, side) * ceil_div(width_, side));
    const double transforms = (kReading / outputs_ + kWriting / inputs_) / static_cast<double>(kernel.lanes);
    return static_cast<double>(points) *
           with_weights(tiles * (1 / products_per_cycle(kernel) + transforms), weight_bytes);
  }

 private:
  static constexpr Index kLikelySide = 28;
  // Cycles for each vector of values.
  static constexpr double kGathering = 4;
  static constexpr double kReading = 4;
  static constexpr double kWriting = 6;

  // Weights come from memory while the products run, and the longer of the two hides most of the other.
  static double with_weights(double computing, Index bytes) {
    constexpr double kBytesPerCycle = 4;
    const double streaming = static_cast<double>(bytes) / kBytesPerCycle;
    return std::max(computing, streaming) + std::min(computing, streaming) / 4;
  }

  const FilterShape& shape_;
  Index height_;
  Index width_;
  double inputs_;  // of a group
  double outputs_;
};

// Narrower groups are better served by depthwise.h.
bool has_winograd_form(const FilterShape& shape) {
  return shape.is_dense_3x3 && shape.inputs >= kFewestWinogradCodes * shape.groups &&
         (shape.groups == 1 || shape.outputs >= kFewestWinogradCodes * shape.groups) && shape.outputs > 0;
}

// Whether the transformed weights fit in int16, and the sums in the bits that the transforms leave them.
bool stays_exact(const QuantizedWeights& weights, Index side) {
  const Index largest_weight = INT16_MAX / (side == 2 ? 3 * 3 : 12 * 12);
  const Index largest_sum = side == 2 ? INT32_MAX / 4 : INT32_MAX / 64;
  for (Index output = 0; output < weights.columns; ++output) {
    int sum = 0;
    int magnitudes = 0;
    int largest = 0;
    for (Index k = 0; k < weights.depth; ++k) {
      const int weight = centred_weight(weights, output, k);
      sum += weight;
      magnitudes += std::abs(weight);
      largest = std::max(largest, std::abs(weight));
    }
    // A sum is greatest with codes of 255 under the weights of one sign, and 0 under the others.
    if (largest > largest_weight || Index{255} * ((magnitudes + std::abs(sum)) / 2) > largest_sum)
      return false;
  }
  return true;
}

}  // namespace

std::unique_ptr<Filters> pack_winograd_filters(RightMatrix<float> weights, const FilterShape& shape) {
  const Costs costs(shape);
  if (!has_winograd_form(shape) || costs.winograd(float_kernel(), 2) >= costs.direct(float_kernel(), true))
    return nullptr;
  return std::make_unique<WinogradFilters>(
      float_kernel(), float_winograd_transforms(float_kernel().isa), shape,
      [&](Index output, Index k) { return weights.from_column(output).data[k * weights.depth_stride]; });
}

std::unique_ptr<Filters> pack_winograd_filters(const QuantizedWeights& weights, const FilterShape& shape) {
  // A group's inputs start at a whole lane.
  if (!has_winograd_form(shape) || (shape.groups > 1 && shape.inputs / shape.groups % 2 != 0)) return nullptr;
  const Costs costs(shape);
  const auto cost = [&](Index side) { return costs.winograd(word_kernel(), side); };
  const double direct = costs.direct(fastest_integer_kernel(), byte_kernels() == nullptr);
  const auto serves = [&](Index side) {
    return cost(side) < direct && cost(side) <= cost(2) && weights.depth <= kSafeDepth &&
           stays_exact(weights, side);
  };
  const Index side = serves(4) ? 4 : serves(2) ? 2 : 0;
  if (side == 0) return nullptr;
  auto filters = std::make_unique<WinogradFilters>(
      word_kernel(), integer_winograd_transforms(word_kernel().isa, side), shape,
      [&](Index output, Index k) { return centred_weight(weights, output, k); });
  filters->terms = CentredTerms(weights);
  return filters;
}

}  // namespace bitwright
