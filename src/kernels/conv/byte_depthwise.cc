#include "kernels/conv/byte_depthwise.h"

#include <algorithm>
#include <cstring>

#include "kernels/conv/byte_weights.h"
#include "kernels/lines.h"

namespace bitwright {
namespace {

// A band is four lines of taps. Each step takes one band at one place along the width. If there is only one
// line, its band holds it four times over, each time moved on by a tap, and a step takes four neighbouring
// taps.
struct Bands {
  explicit Bands(const FilterShape& shape)
      : is_shifted(shape.taps == shape.line_taps),
        count(ceil_div(shape.taps / shape.line_taps, kLaneBytes)),
        steps(is_shifted ? ceil_div(shape.taps, kLaneBytes) : shape.line_taps) {}

  // Input positions from one step to the next.
  Index spacing(const WindowAxis& width) const { return width.dilation * (is_shifted ? kLaneBytes : 1); }
  // The positions that a band holds for a run of pixels.
  Index span(const WindowAxis& width, Index pixels) const {
    return (pixels - 1) * width.stride + (steps - 1) * spacing(width) + 1;
  }

  QuantizedWeights arrange(const QuantizedWeights& weights) const {
    const Index depth = count * steps * kLaneBytes;
    std::vector<std::int8_t> codes(weights.columns * depth);
    for (Index tap = 0; tap < weights.depth; ++tap) {
      const Index line = tap / steps;
      const Index k =
          is_shifted ? tap : (line / kLaneBytes * steps + tap % steps) * kLaneBytes + line % kLaneBytes;
      for (Index i = 0; i < weights.columns; ++i)
        codes[i * depth + k] = weights.codes[i * weights.depth + tap];
    }
    return {std::move(codes), weights.scalings, weights.columns, depth, depth};
  }

  bool is_shifted;
  Index count;
  Index steps;  // of each
};

// How the lines of the output are cut into runs, and the offsets in a thread's scratch memory, which starts
// with its ByteOutput's.
struct Runs {
  Runs(const WindowAxis& width, const ByteWeights& weights, const Bands& bands) {
    constexpr Index kUnit = 12;  // pixels: whole tiles
    const Index pixel_bytes = weights.columns() * kLaneBytes;
    const Index reach = bands.span(width, 1);
    // A run's bands take half the first-level cache, unless it would then share most of them with the next.
    const Index fitting =
        (static_cast<Index>(cache_sizes().l1) / 2 / (bands.count * pixel_bytes) - reach) / width.stride + 1;
    const Index most = std::max(fitting / kUnit * kUnit, round_up(reach, kUnit));
    pixels = width.output <= most + kUnit / 2 ? width.output : most;
    const Index span = bands.span(width, pixels);
    band_bytes = round_up(span * pixel_bytes, kLine);
    for (Index band = 0; band < bands.count; ++band) {
      for (Index step = 0; step < bands.steps; ++step)
        steps.push_back(band * band_bytes + step * bands.spacing(width) * pixel_bytes);
    }
    quads = ByteOutput::scratch_bytes(weights, pixels);
    padding = quads + bands.count * band_bytes + kLine;  // the last vector of channels may pass the end
    lines = padding + round_up((span + bands.spacing(width)) * weights.columns(), kLine);
    bytes = lines + round_up(bands.count * kLaneBytes * static_cast<Index>(sizeof(void*)), kLine);
  }

  Index pixels;
  Index band_bytes;
  std::vector<Index> steps;  // QuadRows::offsets
  Index quads;
  Index padding;  // a line of it, or the padded line of a shifted band
  Index lines;
  Index bytes;
};

class ByteDepthwiseFilters final : public Filters {
 public:
  ByteDepthwiseFilters(const QuantizedWeights& weights, const FilterShape& shape, const ByteKernels& kernels)
      : channels_(shape.outputs), bands_(shape), weights_(kernels, bands_.arrange(weights), 1) {}

  // Tasks take ranges of runs, and so mostly whole lines, as the convolutions on either side do.
  ConvolutionPlan plan(const Window& window, Index images, int threads) const override {
    constexpr Index kLeastTaskValues = 1 << 15;  // a few microseconds
    const Index pixels = images * window.output_pixels();
    if (pixels == 0) return {[](auto&&...) {}};
    const Runs runs(window.axes[2], weights_, bands_);
    Window grid = window;  // has a pixel for each run, so that a cursor can walk them
    grid.axes[2].output = ceil_div(window.axes[2].output, runs.pixels);
    const Index count = images * grid.output_pixels();
    const Index wanted = std::clamp<Index>(pixels * channels_ / kLeastTaskValues, 1, Index{8} * threads);
    const Index tasks = threads == 1 ? 1 : std::min(round_up(wanted, threads), count);
    const auto run = [=, this](const LeftOperand& input, const Epilogue& epilogue, ThreadPool& pool,
                               std::byte* scratch) {
      pool.run(tasks, [&](Index task, int thread) {
        std::byte* const own = scratch + thread * runs.bytes;
        ByteOutput output(weights_, input, epilogue, runs.pixels, own);
        convolve({window, grid, runs, input, own}, count * task / tasks, count * (task + 1) / tasks, output);
      });
    };
    return {run, static_cast<std::size_t>(threads * runs.bytes)};
  }

 private:
  struct Task {
    const Window& window;
    const Window& grid;
    const Runs& runs;
    const LeftOperand& input;
    std::byte* scratch;

    std::byte* padding() const { return scratch + runs.padding; }
    /// The start of the input line under each line of taps; null for padding.
    const std::byte** lines() const { return reinterpret_cast<const std::byte**>(scratch + runs.lines); }
  };

  void convolve(const Task& task, Index first_run, Index end_run, ByteOutput& output) const {
    const WindowAxis& width = task.window.axes[2];
    const Runs& runs = task.runs;
    std::fill_n(task.lines(), bands_.count * kLaneBytes, nullptr);
    WindowCursor cursor(task.grid, first_run);
    Index row = first_run / task.grid.axes[2].output * width.output + cursor.at(2) * runs.pixels;
    int zero = 0;
    for (Index run = first_run, image = -1; run < end_run; ++run, cursor.advance()) {
      if (std::exchange(image, cursor.image()) != cursor.image()) {
        zero = task.input.scaling_of(row).zero_point;
        std::memset(task.padding(), zero, runs.lines - runs.padding);
      }
      const std::byte** next = task.lines();
      cursor.for_each_line([&](Index start) {
        *next++ = start == WindowCursor::kPadding ? nullptr : task.input.data + start * channels_;
      });
      const Index x = cursor.at(2) * runs.pixels;
      const Index pixels = std::min(runs.pixels, width.output - x);
      const Index begin = width.position(x, 0);
      const Index end = begin + bands_.span(width, pixels);
      bands_.is_shifted ? fill_shifted_band(task, begin, end, zero) : fill_bands(task, begin, end, zero);
      output.begin_rows(row, pixels);
      for (const ByteWeights::Panel& panel : weights_.panels()) {
        output.multiply({task.scratch + runs.quads + panel.first_column * kLaneBytes, runs.steps.data(),
                         width.stride * channels_ * kLaneBytes, std::ssize(runs.steps)},
                        panel);
      }
      row += pixels;
    }
  }

  // These two are given the input positions [begin, end) along the width, and the code of padding.

  void fill_shifted_band(const Task& task, Index begin, Index end, int zero) const {
    const WindowAxis& width = task.window.axes[2];
    const std::byte* const line = task.lines()[0];
    const Index limit = end + 3 * width.dilation;
    const Index first = std::clamp<Index>(0, begin, limit);
    const Index last = std::clamp(line != nullptr ? width.input : 0, first, limit);
    const bool is_inside = first == begin && last == limit;
    if (!is_inside) {
      std::memset(task.padding(), zero, (limit - begin) * channels_);
      if (first < last)
        std::copy(line + first * channels_, line + last * channels_,
                  task.padding() + (first - begin) * channels_);
    }
    const std::byte* const start = is_inside ? line + begin * channels_ : task.padding();
    const Index tap = width.dilation * channels_;
    const std::array sources = {start, start + tap, start + 2 * tap, start + 3 * tap};
    weights_.kernels().interleave(sources.data(), (end - begin) * channels_, task.scratch + task.runs.quads);
  }

  void fill_bands(const Task& task, Index begin, Index end, int zero) const {
    const Index first = std::clamp<Index>(0, begin, end);
    const Index last = std::clamp(task.window.axes[2].input, first, end);
    const Index pixel_bytes = channels_ * kLaneBytes;
    for (Index band = 0; band < bands_.count; ++band) {
      std::byte* const quads = task.scratch + task.runs.quads + band * task.runs.band_bytes;
      if (first > begin) std::memset(quads, zero, (first - begin) * pixel_bytes);
      if (last < end) std::memset(quads + (last - begin) * pixel_bytes, zero, (end - last) * pixel_bytes);
      if (first == last) continue;
      std::array<const std::byte*, kLaneBytes> sources{};
      for (Index i = 0; i < kLaneBytes; ++i) {
        const std::byte* const line = task.lines()[band * kLaneBytes + i];
        sources[i] = line != nullptr ? line + first * channels_ : task.padding();
      }
      weights_.kernels().interleave(sources.data(), (last - first) * channels_,
                                    quads + (first - begin) * pixel_bytes);
    }
  }

  Index channels_;
  Bands bands_;
  ByteWeights weights_;
};

}  // namespace

bool suits_byte_depthwise(const FilterShape& shape) {
  return shape.groups > 1 && shape.groups == shape.inputs && shape.groups == shape.outputs;
}

std::unique_ptr<Filters> pack_byte_depthwise_filters(const QuantizedWeights& weights,
                                                     const FilterShape& shape, const ByteKernels& kernels) {
  return std::make_unique<ByteDepthwiseFilters>(weights, shape, kernels);
}

}  // namespace bitwright
