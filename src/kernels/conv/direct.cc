#include "kernels/conv/direct.h"

#include <algorithm>
#include <cstring>

#include "kernels/conv/byte_weights.h"
#include "kernels/gemm/followers.h"
#include "kernels/gemm/gather.h"
#include "kernels/lines.h"

namespace bitwright {
namespace {

constexpr Index kRowUnit = 24;  // whole tiles, of six rows or of eight

// A task is a block of rows by a range of panels. Tasks are numbered block by block, so a thread's share is
// whole rows if there are several blocks, and a range of panels if not.
struct Division {
  Division(Index all_rows, const ByteWeights& weights, Index depth, int threads) : rows(all_rows) {
    constexpr Index kLeastSharedRows = 2 * kRowUnit;
    constexpr Index kLeastTaskProducts = 1 << 20;  // a few microseconds
    const Index panels = std::ssize(weights.panels());
    // Every block reads all the weights. If those come from beyond the second-level cache, blocks are tall.
    const bool weights_stay = weights.columns() * depth <= static_cast<Index>(cache_sizes().l2) / 2;
    blocks = ceil_div(rows, (weights_stay ? 5 : 10) * kRowUnit);
    // Whole rows for each thread keep a pixel on one core from layer to layer.
    const bool panels_share_well =
        panels >= 4 * threads || weights.columns() % (threads * weights.kernels().panel_width) == 0;
    if (rows >= threads * kLeastSharedRows || !panels_share_well)
      blocks = std::min(round_up(blocks, threads), ceil_div(rows, kRowUnit / 4));
    unit = rows >= 4 * kRowUnit * blocks ? kRowUnit : 1;
    most_rows = ceil_div(rows, blocks) + unit;
    ranges = std::clamp<Index>(rows / blocks * weights.columns() * depth / kLeastTaskProducts, 1, panels);
    if (blocks < threads) ranges = std::min(round_up(ranges, threads), panels);
  }

  Index first_row(Index block) const { return block == blocks ? rows : rows * block / blocks / unit * unit; }

  Index rows;
  Index blocks;
  Index unit;  // blocks start at multiples of this
  Index most_rows;
  Index ranges;
};

// What a thread keeps from one task to the next. It lies at the start of its scratch memory.
struct DirectWorker {
  std::optional<ByteOutput> output;
  Index block = -1;  // these two are what the table is for
  Index group = -1;
};

QuantizedWeights in_whole_steps(QuantizedWeights weights) {
  const Index depth = round_up(weights.depth, kLaneBytes);
  if (depth == weights.depth) return weights;
  std::vector<std::int8_t> codes(weights.columns * depth);
  for (Index i = 0; i < weights.columns; ++i)
    std::copy_n(&weights.codes[i * weights.depth], weights.depth, &codes[i * depth]);
  return {std::move(codes), std::move(weights.scalings), weights.columns, depth, depth};
}

class DirectFilters final : public Filters {
 public:
  DirectFilters(QuantizedWeights weights, const FilterShape& shape, const ByteKernels& kernels)
      : shape_(shape),
        channels_(shape.inputs / shape.groups),
        gathers_(channels_ % kLaneBytes != 0 || (channels_ < kLeastPieceBytes && shape.taps > 1)),
        pieces_(gathers_ ? 1 : shape.taps),
        steps_(ceil_div(shape.depth(), kLaneBytes) / pieces_),
        weights_(kernels, in_whole_steps(std::move(weights)), shape.groups) {}

  ConvolutionPlan plan(const Window& window, Index images, int threads) const override {
    if (images * window.output_pixels() == 0) return {[](auto&&...) {}};
    const Division division(images * window.output_pixels(), weights_, shape_.depth(), threads);
    const Layout layout(*this, window, division);
    const auto run = [=, this](const LeftOperand& input, const Epilogue& epilogue, ThreadPool& pool,
                               std::byte* scratch) {
      for (int thread = 0; thread < threads; ++thread) new (scratch + thread * layout.bytes) DirectWorker;
      const Index tasks = division.blocks * division.ranges;
      pool.run(tasks, [&](Index task, int thread) {
        const bool is_last = task + 1 == ceil_div(tasks * (thread + 1), threads);
        run_task(task, {window, division, layout, input, scratch + thread * layout.bytes, is_last}, epilogue);
      });
    };
    return {run, static_cast<std::size_t>(threads * layout.bytes)};
  }

 private:
  static constexpr Index kLeastPieceBytes = 16;

  // Offsets in a thread's scratch memory.
  struct Layout {
    Layout(const DirectFilters& filters, const Window& window, const Division& division)
        : output(round_up(sizeof(DirectWorker), kLine)),
          table(output + ByteOutput::scratch_bytes(filters.weights_, division.most_rows)),
          copies(round_up(table + filters.pieces_ * division.most_rows * static_cast<Index>(sizeof(void*)),
                          kLine)) {
      const Index count =
          filters.gathers_ ? division.most_rows : division.most_rows / window.output_pixels() + 2;
      bytes = round_up(copies + count * filters.steps_ * kLaneBytes, kLine);
    }
    Index output;
    Index table;
    Index copies;  // the gathered rows, or a pixel of padding for each image of a block
    Index bytes;
  };

  struct Task {
    const Window& window;
    const Division& division;
    const Layout& layout;
    const LeftOperand& input;
    std::byte* scratch;
    bool is_last;  // of its thread's share

    const std::byte** table() const { return reinterpret_cast<const std::byte**>(scratch + layout.table); }
  };

  void run_task(Index number, const Task& task, const Epilogue& epilogue) const {
    const Division& division = task.division;
    DirectWorker& worker = *std::launder(reinterpret_cast<DirectWorker*>(task.scratch));
    if (!worker.output)
      worker.output.emplace(weights_, task.input, epilogue, division.most_rows,
                            task.scratch + task.layout.output);
    const Index block = number / division.ranges;
    const Index range = number % division.ranges;
    const Index first = division.first_row(block);
    const Index rows = division.first_row(block + 1) - first;
    if (std::exchange(worker.block, block) != block) {
      worker.output->begin_rows(first, rows);
      worker.group = -1;
    }
    const std::vector<ByteWeights::Panel>& panels = weights_.panels();
    const Index count = std::ssize(panels);
    const Index begin = count * range / division.ranges;
    const Index end = count * (range + 1) / division.ranges;
    Followers::of_this_thread().visit(this, panels[begin].bytes.data());
    for (Index i = begin; i < end; ++i) {
      const Index group = shape_.groups == 1 ? 0 : i / (count / shape_.groups);
      if (std::exchange(worker.group, group) != group) fill_table(task, group, first, rows);
      worker.output->multiply({task.table(), rows, pieces_, steps_}, panels[i],
                              upcoming(i, task.is_last && i + 1 == end));
    }
  }

  // The next layer's panels are of unknown size, and often deeper.
  std::span<const std::byte> upcoming(Index panel, bool ends_layer) const {
    const std::vector<ByteWeights::Panel>& panels = weights_.panels();
    const std::byte* const follower = ends_layer ? Followers::of_this_thread().next() : nullptr;
    if (follower != nullptr) return {follower, std::min(2 * panels[0].bytes.size(), cache_sizes().l2 / 4)};
    return panels[panel + 1 < std::ssize(panels) ? panel + 1 : 0].bytes;
  }

  static void point_at(const std::byte** places, Index count, const std::byte* first, Index stride) {
    for (Index i = 0; i < count; ++i) places[i] = first + i * stride;
  }

  void fill_table(const Task& task, Index group, Index first, Index rows) const {
    LeftOperand left = task.input;
    left.data += group * channels_;
    left.window = &task.window;
    std::byte* const copies = task.scratch + task.layout.copies;
    if (gathers_) {
      // What pads the last step needs no clearing: the weights that it meets are zero.
      gather_rows(left, shape_.depth(), first, rows, copies, steps_ * kLaneBytes);
      point_at(task.table(), rows, copies, steps_ * kLaneBytes);
    } else if (task.window.is_pointwise()) {
      point_at(task.table(), rows, left.data + first * left.stride, left.stride);
    } else {
      point_at_taps(left, first, rows, task.table(), copies);
    }
  }

  void point_at_taps(const LeftOperand& left, Index first, Index rows, const std::byte** table,
                     std::byte* paddings) const {
    const Window& window = *left.window;
    const Index pixels = window.output_pixels();
    const Index first_image = first / pixels;
    for (Index image = first_image; image * pixels < first + rows; ++image)
      std::memset(paddings + (image - first_image) * channels_, left.scaling_of(image * pixels).zero_point,
                  channels_);
    for_each_run(window, first, rows, [&](const WindowCursor& cursor, Index run) {
      const std::byte** places = table;
      cursor.for_each_tap([&](Index pixel) {
        if (pixel == WindowCursor::kPadding) {
          std::fill_n(places, run, paddings + (cursor.image() - first_image) * channels_);
        } else {
          point_at(places, run, left.data + pixel * left.stride, window.axes[2].stride * left.stride);
        }
        places += rows;
      });
      table += run;
    });
  }

  FilterShape shape_;
  Index channels_;  // of a group
  bool gathers_;
  Index pieces_;
  Index steps_;  // of a piece
  ByteWeights weights_;
};

}  // namespace

bool suits_direct(const FilterShape& shape, const ByteKernels& kernels) {
  // A recipe's columns come in whole vectors.
  return shape.groups == 1 || shape.outputs / shape.groups % kernels.lanes == 0;
}

std::unique_ptr<Filters> pack_direct_filters(QuantizedWeights weights, const FilterShape& shape,
                                             const ByteKernels& kernels) {
  return std::make_unique<DirectFilters>(std::move(weights), shape, kernels);
}

}  // namespace bitwright
