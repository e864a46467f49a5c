#include "kernels/conv/pooled.h"

#include <algorithm>
#include <cstring>

#include "kernels/conv/pools.h"
#include "kernels/lines.h"

namespace bitwright {
namespace {

// The window that gives `count` of another's output lines, from `first` on.
Window some_lines(Window window, Index first, Index count) {
  window.axes[1].pad_begin -= first * window.axes[1].stride;
  window.axes[1].output = count;
  return window;
}

// Some lines of the pool's result, and the lines [begin, end) of the convolution's that they read.
struct Band {
  Index first_pooled;
  Index begin;
  Index shared;  // with the band before, and so needed only where a thread has not just made them
  Index end;
  Window pool;
  ConvolutionPlan shared_lines = {};  // these two cannot run if they have no lines
  ConvolutionPlan own_lines = {};
};

class BandedPool {
 public:
  BandedPool(const Filters& filters, const PooledConvolution& job, int threads)
      : job_(job),
        threads_(threads),
        line_bytes_(static_cast<Index>(byte_size(job.dtype, job.pool.axes[2].input * job.channels))) {
    const Index lines = job.pool.axes[1].output;
    const Index count = count_bands();
    Index most_lines = 0;
    std::size_t work_bytes = pool_scratch_bytes(job.pool, 1);
    for (Index i = 0; i < count; ++i) {
      const Band& band = add_band(filters, lines * i / count, lines * (i + 1) / count);
      most_lines = std::max(most_lines, band.end - band.begin);
      work_bytes = std::max({work_bytes, band.shared_lines.scratch_bytes, band.own_lines.scratch_bytes});
    }
    work_ = kLine + round_up(most_lines * line_bytes_, kLine);
    thread_bytes_ = work_ + round_up(static_cast<Index>(work_bytes), kLine);
  }

  std::size_t scratch_bytes() const { return threads_ * thread_bytes_; }

  // A thread's scratch memory holds the number of its last task, its band, and room for the kernels.
  void run(const LeftOperand& input, const Epilogue& epilogue, ThreadPool& pool, std::byte* scratch) const {
    const auto last_task = [&](int thread) {
      return reinterpret_cast<Index*>(scratch + thread * thread_bytes_);
    };
    for (int thread = 0; thread < threads_; ++thread) *last_task(thread) = -1;
    pool.run(job_.images * std::ssize(bands_), [&](Index task, int thread) {
      const bool continues = std::exchange(*last_task(thread), task) == task - 1;
      run_band(task, continues, input, epilogue, scratch + thread * thread_bytes_);
    });
  }

 private:
  // A band takes a quarter of the second-level cache at most, and a few for each thread even out their loads.
  Index count_bands() const {
    constexpr Index kLeastLines = 4;
    constexpr Index kMostBands = 256;
    const Index fitting =
        ceil_div(job_.pool.axes[1].input * line_bytes_, static_cast<Index>(cache_sizes().l2) / 4);
    const Index shares = ceil_div(threads_, job_.images);
    const Index lines = job_.pool.axes[1].output;
    const Index wanted =
        std::min({std::max(fitting, threads_ > 1 ? 4 * shares : 1), lines / kLeastLines, kMostBands});
    return std::min(round_up(std::max<Index>(wanted, 1), shares), lines);
  }

  const Band& add_band(const Filters& filters, Index first, Index end) {
    const WindowAxis& height = job_.pool.axes[1];
    Band band{.first_pooled = first,
              .begin = std::clamp<Index>(height.position(first, 0), 0, height.input),
              .end = std::clamp<Index>(height.position(end - 1, height.taps - 1) + 1, 0, height.input),
              .pool = some_lines(job_.pool, first, end - first)};
    band.shared = bands_.empty() ? 0 : std::max<Index>(bands_.back().end - band.begin, 0);
    band.pool.axes[1].input = band.end - band.begin;
    band.pool.axes[1].pad_begin += band.begin;
    const auto plan = [&](Index from, Index to) {
      return from < to ? filters.plan(some_lines(job_.convolution, from, to - from), 1, 1)
                       : ConvolutionPlan{};
    };
    band.shared_lines = plan(band.begin, band.begin + band.shared);
    band.own_lines = plan(band.begin + band.shared, band.end);
    return bands_.emplace_back(std::move(band));
  }

  void run_band(Index task, bool continues, LeftOperand input, Epilogue epilogue, std::byte* scratch) const {
    const Index image = task / std::ssize(bands_);
    const Index number = task % std::ssize(bands_);
    const Band& band = bands_[number];
    const Scaling scaling = input.scaling_of(image * job_.convolution.output_pixels());
    input.data += byte_size(input.dtype, image * job_.convolution.input_pixels() * input.stride);
    input.scalings = &scaling;
    input.rows_per_scaling = 0;
    const Index pooled_pixel =
        image * job_.pool.output_pixels() + band.first_pooled * job_.pool.axes[2].output;
    std::byte* const result = epilogue.output.data + byte_size(job_.dtype, pooled_pixel * job_.channels);
    std::byte* const lines = scratch + kLine;
    const auto convolve = [&](const ConvolutionPlan& plan, Index line) {
      epilogue.output.data = lines + line * line_bytes_;
      if (plan.run) plan.run(input, epilogue, alone_, scratch + work_);
    };
    if (continues && band.shared > 0) {
      std::memmove(lines, lines + (band.begin - bands_[number - 1].begin) * line_bytes_,
                   band.shared * line_bytes_);
    } else {
      convolve(band.shared_lines, 0);
    }
    convolve(band.own_lines, band.shared);
    max_pool({band.pool, 1, job_.channels, job_.dtype}, lines, result, alone_, scratch + work_);
  }

  PooledConvolution job_;
  int threads_;
  Index line_bytes_;  // of the convolution's result
  std::vector<Band> bands_;
  Index work_;
  Index thread_bytes_;
  mutable ThreadPool alone_{1};  // runs tasks on whichever thread calls it
};

}  // namespace

ConvolutionPlan plan_with_max_pool(const Filters& filters, const PooledConvolution& job, int threads) {
  if (job.images * job.pool.output_pixels() == 0) return {[](auto&&...) {}};
  const auto banded = std::make_shared<const BandedPool>(filters, job, threads);
  const auto run = [banded](const LeftOperand& input, const Epilogue& epilogue, ThreadPool& pool,
                            std::byte* scratch) { banded->run(input, epilogue, pool, scratch); };
  return {run, banded->scratch_bytes(), filters.plan(job.convolution, job.images, 1).work};
}

}  // namespace bitwright
