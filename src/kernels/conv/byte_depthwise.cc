#include "kernels/conv/byte_depthwise.h"

#include <algorithm>
#include <cstring>

#include "base/memory.h"
#include "kernels/conv/byte_weights.h"

namespace bitwright {
namespace {

constexpr auto kLine = static_cast<Index>(kCacheLine);

// A band is four lines of taps. Each step takes one band at one place along the width.
Index count_bands(const FilterShape& shape) { return ceil_div(shape.taps / shape.line_taps, kLaneBytes); }

QuantizedWeights in_bands(const QuantizedWeights& weights, const FilterShape& shape) {
  const Index depth = count_bands(shape) * shape.line_taps * kLaneBytes;
  std::vector<std::int8_t> codes(weights.columns * depth);
  for (Index tap = 0; tap < shape.taps; ++tap) {
    const Index line = tap / shape.line_taps;
    const Index k =
        (line / kLaneBytes * shape.line_taps + tap % shape.line_taps) * kLaneBytes + line % kLaneBytes;
    for (Index i = 0; i < weights.columns; ++i) codes[i * depth + k] = weights.codes[i * shape.taps + tap];
  }
  return {std::move(codes), weights.scalings, weights.columns, depth, depth};
}

// How the lines of the output are cut into runs, and the offsets in a thread's scratch memory, which starts
// with its ByteOutput's.
struct Runs {
  Runs(const WindowAxis& width, const ByteWeights& weights, Index bands) {
    constexpr Index kUnit = 12;  // pixels: whole tiles
    const Index pixel_bytes = weights.columns() * kLaneBytes;
    const Index reach = (width.taps - 1) * width.dilation;
    // A run's bands take half the first-level cache, unless it would then share most of them with the next.
    const Index fitting =
        (static_cast<Index>(cache_sizes().l1) / 2 / (bands * pixel_bytes) - reach) / width.stride;
    const Index most = std::max(fitting / kUnit * kUnit, round_up(reach + 1, kUnit));
    pixels = width.output <= most + kUnit / 2 ? width.output : most;
    const Index span = (pixels - 1) * width.stride + reach + 1;
    band_bytes = round_up(span * pixel_bytes, kLine);
    for (Index band = 0; band < bands; ++band) {
      for (Index tap = 0; tap < width.taps; ++tap)
        steps.push_back(band * band_bytes + tap * width.dilation * pixel_bytes);
    }
    quads = ByteOutput::scratch_bytes(weights, pixels);
    padding = quads + bands * band_bytes + kLine;  // the last vector of channels may pass the end
    lines = padding + round_up(span * weights.columns(), kLine);
    bytes = lines + round_up(bands * kLaneBytes * static_cast<Index>(sizeof(void*)), kLine);
  }

  Index pixels;
  Index band_bytes;
  std::vector<Index> steps;  // QuadRows::offsets
  Index quads;
  Index padding;
  Index lines;
  Index bytes;
};

class ByteDepthwiseFilters final : public Filters {
 public:
  ByteDepthwiseFilters(const QuantizedWeights& weights, const FilterShape& shape, const ByteKernels& kernels)
      : channels_(shape.outputs),
        bands_(count_bands(shape)),
        weights_(kernels, in_bands(weights, shape), 1) {}

  // Tasks take whole lines, as the convolutions on either side mostly do.
  ConvolutionPlan plan(const Window& window, Index images, int threads) const override {
    constexpr Index kLeastTaskValues = 1 << 15;  // a few microseconds
    const Index pixels = images * window.output_pixels();
    if (pixels == 0) return {[](auto&&...) {}};
    const Runs runs(window.axes[2], weights_, bands_);
    const Index lines = pixels / window.axes[2].output;
    const Index wanted = std::clamp<Index>(pixels * channels_ / kLeastTaskValues, 1, Index{8} * threads);
    const Index tasks = threads == 1 ? 1 : std::min(round_up(wanted, threads), lines);
    const auto run = [=, this](const LeftOperand& input, const Epilogue& epilogue, ThreadPool& pool,
                               std::byte* scratch) {
      pool.run(tasks, [&](Index task, int thread) {
        std::byte* const own = scratch + thread * runs.bytes;
        ByteOutput output(weights_, input, epilogue, runs.pixels, own);
        convolve({window, runs, input, own}, lines * task / tasks, lines * (task + 1) / tasks, output);
      });
    };
    return {run, static_cast<std::size_t>(threads * runs.bytes)};
  }

 private:
  struct Task {
    const Window& window;
    const Runs& runs;
    const LeftOperand& input;
    std::byte* scratch;

    std::byte* padding() const { return scratch + runs.padding; }
    /// The start of the input line under each line of taps; null for padding.
    const std::byte** lines() const { return reinterpret_cast<const std::byte**>(scratch + runs.lines); }
  };

  void convolve(const Task& task, Index first_line, Index end_line, ByteOutput& output) const {
    const WindowAxis& width = task.window.axes[2];
    const Runs& runs = task.runs;
    Window by_lines = task.window;
    by_lines.axes[2].output = 1;
    WindowCursor cursor(by_lines, first_line);
    std::fill_n(task.lines(), bands_ * kLaneBytes, nullptr);
    for (Index line = first_line, image = -1; line < end_line; ++line, cursor.advance()) {
      if (std::exchange(image, cursor.image()) != cursor.image())
        std::memset(task.padding(), task.input.scaling_of(line * width.output).zero_point,
                    runs.lines - runs.padding);
      const std::byte** next = task.lines();
      cursor.for_each_line([&](Index start) {
        *next++ = start == WindowCursor::kPadding ? nullptr : task.input.data + start * channels_;
      });
      for (Index x = 0; x < width.output; x += runs.pixels) {
        const Index pixels = std::min(runs.pixels, width.output - x);
        interleave(task, width.position(x, 0), width.position(x + pixels - 1, width.taps - 1) + 1);
        output.begin_rows(line * width.output + x, pixels);
        for (const ByteWeights::Panel& panel : weights_.panels()) {
          output.multiply({task.scratch + runs.quads + panel.first_column * kLaneBytes, runs.steps.data(),
                           width.stride * channels_ * kLaneBytes, std::ssize(runs.steps)},
                          panel);
        }
      }
    }
  }

  // Fills the bands for the input positions [begin, end) along the width.
  void interleave(const Task& task, Index begin, Index end) const {
    const Index first = std::clamp<Index>(0, begin, end);
    const Index last = std::clamp(task.window.axes[2].input, first, end);
    const Index pixel_bytes = channels_ * kLaneBytes;
    const auto zero = std::to_integer<int>(*task.padding());
    for (Index band = 0; band < bands_; ++band) {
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
  Index bands_;
  ByteWeights weights_;
};

}  // namespace

// With one line of taps, three bytes of each lane would be idle.
bool suits_byte_depthwise(const FilterShape& shape) {
  return shape.groups > 1 && shape.groups == shape.inputs && shape.groups == shape.outputs &&
         shape.taps > shape.line_taps;
}

std::unique_ptr<Filters> pack_byte_depthwise_filters(const QuantizedWeights& weights,
                                                     const FilterShape& shape, const ByteKernels& kernels) {
  return std::make_unique<ByteDepthwiseFilters>(weights, shape, kernels);
}

}  // namespace bitwright
