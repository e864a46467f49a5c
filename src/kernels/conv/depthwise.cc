#include "kernels/conv/depthwise.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/conv/centred.h"
#include "kernels/conv/depthwise_tiles.h"
#include "kernels/lines.h"

namespace bitwright {
namespace {

constexpr Index kBlockChannels = 64;  // go to the epilogue together: a cache line of codes
constexpr Index kTileWidth = 14;

// The input channels behind one vector of output channels.
struct VectorSources {
  VectorSources(const FilterShape& shape, Index first_output, Index lanes) {
    const Index planes = shape.inputs / shape.groups;
    const auto group_start = [&](Index output) { return output / (shape.outputs / shape.groups) * planes; };
    // The last vector moves back, so that no load passes the end of a pixel.
    first = std::min(group_start(first_output), std::max<Index>(shape.inputs - lanes, 0));
    for (Index plane = 0; plane < planes; ++plane) {
      for (Index output = first_output; output < first_output + lanes; ++output) {
        order.push_back(
            static_cast<std::int32_t>(group_start(std::min(output, shape.outputs - 1)) + plane - first));
      }
    }
    fits = std::ranges::max(order) < lanes;
    if (planes == 1 && order.front() == 0 && order.back() == lanes - 1) order.clear();
  }

  Index first;
  std::vector<std::int32_t> order;  // see TileFill::sources
  bool fits;                        // whether one vector holds them all
};

// How one axis of the output is cut into tiles, and the input positions under a tile. Tap k of the tile's
// output i reads position positions[starts[k] + i], counted from the first tap of its first output.
struct TiledAxis {
  TiledAxis(const WindowAxis& axis, Index tiles) : starts(axis.taps) {
    for (Index i = 0; i <= tiles; ++i) bounds.push_back(axis.output * i / tiles);
    size = ceil_div(axis.output, tiles);
    // Taps that lie a whole number of strides apart share positions, if they are near enough.
    std::vector<Index> taps(axis.taps);
    std::iota(taps.begin(), taps.end(), 0);
    std::ranges::stable_sort(taps, {}, [&](Index tap) { return tap * axis.dilation % axis.stride; });
    Index previous = -1;
    for (const Index tap : taps) {
      const Index distance = (tap - previous) * axis.dilation;
      const bool shares = previous >= 0 && distance % axis.stride == 0 && distance / axis.stride < size;
      starts[tap] = shares ? starts[previous] + distance / axis.stride : count();
      for (Index i = count() - starts[tap]; i < size; ++i)
        positions.push_back(tap * axis.dilation + i * axis.stride);
      previous = tap;
    }
  }

  Index tiles() const { return std::ssize(bounds) - 1; }
  Index count() const { return std::ssize(positions); }

  std::vector<Index> bounds;
  Index size;  // of the largest tile
  std::vector<Index> positions;
  std::vector<Index> starts;
};

// The tiles of one size of input. The sums of a tile's block of channels take half the first-level cache.
struct Tiling {
  static Tiling choose(const Window& window, Index outputs, Index planes, Index lanes, int threads) {
    const auto& [depth, height, width] = window.axes;
    const Index pixel_bytes = std::max(std::min(outputs, kBlockChannels), planes * lanes) * kLaneBytes;
    const Index pixels = std::max(static_cast<Index>(cache_sizes().l1) / 2 / pixel_bytes, 2 * kTileWidth);
    const Index most_width = std::max(pixels / height.output / kTileWidth, Index{1}) * kTileWidth;
    const TiledAxis columns(width, ceil_div(width.output, most_width));
    Index bands = ceil_div(height.output, std::max<Index>(pixels / columns.size, 1));
    if (bands > 1) bands = std::min(round_up(bands, threads), height.output);
    Tiling tiling{window, TiledAxis(height, bands), columns};
    tiling.grid.axes = {{{.output = depth.output}, {.output = bands}, {.output = columns.tiles()}}};
    tiling.slots = depth.taps * tiling.lines.count() * columns.count();
    std::vector<Index>& offsets = tiling.offsets;
    for (Index z = 0; z < planes * depth.taps; ++z) {
      for (const Index y : tiling.lines.starts) {
        for (const Index x : columns.starts)
          offsets.push_back(((z * tiling.lines.count() + y) * columns.count() + x) * lanes);
      }
    }
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      tiling.joined.push_back(static_cast<std::uint8_t>(i + 2 < offsets.size() &&
                                                        offsets[i + 1] == offsets[i] + lanes &&
                                                        offsets[i + 2] == offsets[i] + 2 * lanes));
    }
    return tiling;
  }

  // Where each pixel under the tile lies.
  void find_pixels(const WindowCursor& tile, const std::byte* images, Index pixel_bytes,
                   const std::byte* padding, const std::byte** pixels) const {
    const auto [depth, height, width] = window.axes;
    const Index top = height.position(lines.bounds[tile.at(1)], 0);
    const Index left = width.position(columns.bounds[tile.at(2)], 0);
    const auto is_inside = [](Index at, Index size) { return at >= 0 && at < size; };
    for (Index tap = 0; tap < depth.taps; ++tap) {
      const Index z = depth.position(tile.at(0), tap);
      for (const Index y : lines.positions) {
        if (!is_inside(z, depth.input) || !is_inside(top + y, height.input)) {
          pixels = std::fill_n(pixels, columns.count(), padding);
          continue;
        }
        const std::byte* const line =
            images + ((tile.image() * depth.input + z) * height.input + top + y) * width.input * pixel_bytes;
        for (const Index x : columns.positions)
          *pixels++ = is_inside(left + x, width.input) ? line + (left + x) * pixel_bytes : padding;
      }
    }
  }

  Window window;
  TiledAxis lines;
  TiledAxis columns;
  Window grid = {};                 // has a pixel for each tile, so that a cursor can walk them
  Index slots = 0;                  // pixels under a tile
  std::vector<Index> offsets = {};  // these two as in TileSums
  std::vector<std::uint8_t> joined = {};
};

class DepthwiseFilters final : public Filters {
 public:
  /// `weight(output, k)` gives a float.
  template <class Weight>
  DepthwiseFilters(const FilterShape& shape, bool on_codes, const Weight& weight)
      : kernels_(depthwise_kernels(on_codes)),
        on_codes_(on_codes),
        inputs_(shape.inputs),
        outputs_(shape.outputs),
        planes_(shape.inputs / shape.groups),
        depth_(shape.depth()),
        weights_(DType::f32, {ceil_div(outputs_, kernels_.lanes), depth_, kernels_.lanes}) {
    float* next = weights_.values<float>().data();
    for (Index first = 0; first < outputs_; first += kernels_.lanes) {
      sources_.emplace_back(shape, first, kernels_.lanes);
      for (Index place = 0; place < depth_; ++place) {
        const Index k = place % shape.taps * planes_ + place / shape.taps;
        for (Index i = first; i < first + kernels_.lanes; ++i) *next++ = i < outputs_ ? weight(i, k) : 0;
      }
    }
  }

  CentredTerms terms;  // for codes

  // Tasks take whole lines where there are enough, and else ranges of channels, as the products on either
  // side do.
  ConvolutionPlan plan(const Window& window, Index images, int threads) const override {
    if (images * window.output_pixels() == 0) return {[](auto&&...) {}};
    const Tiling tiling = Tiling::choose(window, outputs_, planes_, kernels_.lanes, threads);
    const Index tiles = images * tiling.grid.output_pixels();
    const Index blocks = ceil_div(outputs_, kBlockChannels);
    const Index wanted = threads == 1 ? 1 : threads * kTasksPerThread;
    const Index ranges = std::min(tiles, wanted);
    const Index parts = std::min(ceil_div(wanted, ranges), blocks);
    const Layout layout(*this, tiling);
    const auto run = [=, this](const LeftOperand& input, const Epilogue& epilogue, ThreadPool& pool,
                               std::byte* scratch) {
      pool.run(ranges * parts, [&](Index task, int thread) {
        const Index range = task / parts;
        const Index part = task % parts;
        convolve({tiling, layout, input, epilogue, scratch + thread * layout.bytes,
                  blocks * part / parts * kBlockChannels,
                  std::min(blocks * (part + 1) / parts * kBlockChannels, outputs_)},
                 tiles * range / ranges, tiles * (range + 1) / ranges);
      });
    };
    return {run, static_cast<std::size_t>(threads * layout.bytes)};
  }

 private:
  static constexpr Index kTasksPerThread = 8;

  // Offsets in a thread's scratch memory, which starts with the sums.
  struct Layout {
    Layout(const DepthwiseFilters& filters, const Tiling& tiling)
        : pixels(tiling.lines.size * tiling.columns.size),
          sums_stride(round_up(std::min(filters.outputs_, kBlockChannels), filters.kernels_.lanes)),
          tile(round_up(pixels * sums_stride * kLaneBytes, kLine)),
          padding(tile +
                  round_up(filters.planes_ * tiling.slots * filters.kernels_.lanes * kLaneBytes, kLine)),
          places(padding + round_up(filters.pixel_bytes(), kLine)),
          row_terms(places + tiling.slots * static_cast<Index>(sizeof(void*))),
          bytes(round_up(row_terms + pixels * static_cast<Index>(sizeof(RowTerms)), kLine)) {}
    Index pixels;
    Index sums_stride;  // elements
    Index tile;
    Index padding;
    Index places;
    Index row_terms;
    Index bytes;
  };

  struct Task {
    const Tiling& tiling;
    const Layout& layout;
    const LeftOperand& input;
    const Epilogue& epilogue;
    std::byte* scratch;
    Index first_output;
    Index end_output;

    const std::byte** places() const { return reinterpret_cast<const std::byte**>(scratch + layout.places); }
    RowTerms* row_terms() const { return reinterpret_cast<RowTerms*>(scratch + layout.row_terms); }
  };

  Index pixel_bytes() const { return on_codes_ ? inputs_ : inputs_ * kLaneBytes; }

  void convolve(const Task& task, Index first_tile, Index end_tile) const {
    const Tiling& tiling = task.tiling;
    std::byte* const padding = task.scratch + task.layout.padding;
    WindowCursor tile(tiling.grid, first_tile);
    for (Index i = first_tile, image = -1; i < end_tile; ++i, tile.advance()) {
      if (std::exchange(image, tile.image()) != tile.image()) {
        const Scaling scaling =
            on_codes_ ? task.input.scaling_of(image * tiling.window.output_pixels()) : Scaling{};
        std::memset(padding, scaling.zero_point, pixel_bytes());
        std::fill_n(task.row_terms(), task.layout.pixels, RowTerms{scaling});
      }
      tiling.find_pixels(tile, task.input.data, pixel_bytes(), padding, task.places());
      for (Index first = task.first_output; first < task.end_output; first += kBlockChannels)
        convolve_block(task, tile, first, std::min(kBlockChannels, task.end_output - first));
    }
  }

  void convolve_block(const Task& task, const WindowCursor& tile, Index first, Index channels) const {
    const Tiling& tiling = task.tiling;
    const Index lanes = kernels_.lanes;
    const Index top = tiling.lines.bounds[tile.at(1)];
    const Index left = tiling.columns.bounds[tile.at(2)];
    const Index lines = tiling.lines.bounds[tile.at(1) + 1] - top;
    const Index width = tiling.columns.bounds[tile.at(2) + 1] - left;
    const Index stride = task.layout.sums_stride;
    auto* const values = reinterpret_cast<float*>(task.scratch + task.layout.tile);
    const VectorSources* sources = &sources_[first / lanes];
    for (Index done = 0; done < channels; done += lanes, ++sources) {
      kernels_.fill({task.places(), tiling.slots, sources->first, std::min(lanes, inputs_),
                     sources->order.empty() ? nullptr : sources->order.data(), planes_, values});
      kernels_.sum({values, tiling.offsets.data(), tiling.joined.data(),
                    reinterpret_cast<const float*>(weights_.bytes()) + (first + done) * depth_, depth_,
                    tiling.columns.count() * lanes, lines, width, task.scratch + done * kLaneBytes, stride});
    }
    const auto& [depth, height, line] = tiling.window.axes;
    const Index corner =
        ((tile.image() * depth.output + tile.at(0)) * height.output + top) * line.output + left;
    const Index together = width == line.output ? lines : 1;  // whole lines follow one another in the output
    for (Index y = 0; y < lines; y += together) {
      finish_(task.epilogue,
              {task.scratch + y * width * stride * kLaneBytes, stride, corner + y * line.output,
               together * width, first, channels, on_codes_ ? task.row_terms() : nullptr, terms.columns()});
    }
  }

  const DepthwiseKernels& kernels_;
  bool on_codes_;
  Index inputs_;
  Index outputs_;
  Index planes_;  // the input channels of a group
  Index depth_;
  Tensor weights_;  // [vector][plane, tap][lane]
  std::vector<VectorSources> sources_;
  Finish finish_ = finish_kernel();
};

}  // namespace

bool suits_depthwise(const FilterShape& shape) {
  const Index lanes = depthwise_kernels(false).lanes;
  if (shape.transposed || shape.groups == 1 || shape.depth() == 0 || shape.depth() > kSafeDepth) return false;
  if (shape.inputs > shape.groups && shape.outputs > shape.groups * lanes) return false;
  for (Index first = 0; first < shape.outputs; first += lanes) {
    if (!VectorSources(shape, first, lanes).fits) return false;
  }
  return true;
}

std::unique_ptr<Filters> pack_depthwise_filters(RightMatrix<float> weights, const FilterShape& shape) {
  return std::make_unique<DepthwiseFilters>(shape, false, [&](Index output, Index k) {
    return weights.from_column(output).data[k * weights.depth_stride];
  });
}

std::unique_ptr<Filters> pack_depthwise_filters(const QuantizedWeights& weights, const FilterShape& shape) {
  auto filters = std::make_unique<DepthwiseFilters>(shape, true, [&](Index output, Index k) {
    return static_cast<float>(centred_weight(weights, output, k));
  });
  filters->terms = CentredTerms(weights);
  return filters;
}

}  // namespace bitwright
