#include "kernels/conv/pools.h"

#include <algorithm>

#include "base/memory.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv/pools.cc"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

template <class T>
struct Greatest {
  static constexpr T kStart = std::is_same_v<T, float> ? -std::numeric_limits<T>::infinity() : T{0};

  template <class V>
  static HWY_INLINE V add(V greatest, V x) {
    if constexpr (std::is_same_v<T, float>) {
      return hn::IfThenElse(hn::Or(hn::Gt(x, greatest), hn::IsNaN(x)), x, greatest);
    } else {
      return hn::Max(greatest, x);
    }
  }
};

struct Mean {
  static constexpr float kStart = 0;

  template <class V>
  static HWY_INLINE V add(V sum, V x) {
    return hn::Add(sum, x);
  }
};

// The last vector moves back to overlap the one before it. Fewer channels than a vector take narrower ones.
template <class T, class Form, std::size_t kMostBytes = 64>
[[gnu::flatten, gnu::noinline]] void pool_run(const PoolRun& given) {
  const PoolRun job = given;  // so that stores cannot alias it
  constexpr hn::CappedTag<T, kMostBytes / sizeof(T)> kTag;
  constexpr auto kWidth = static_cast<Index>(hn::MaxLanes(kTag));
  if constexpr (kWidth * sizeof(T) > 16) {
    if (job.channels < kWidth) return pool_run<T, Form, kWidth * sizeof(T) / 2>(job);
  }
  for (Index pixel = 0; pixel < job.pixels; ++pixel) {
    for (Index next = 0; next < job.channels; next += kWidth) {
      const Index channel = std::min(next, job.channels - kWidth);
      const std::byte* const input = job.input + pixel * job.step + channel * sizeof(T);
      auto result = hn::Set(kTag, Form::kStart);
      for (Index tap = 0; tap < job.taps; ++tap)
        result = Form::add(result, hn::LoadU(kTag, reinterpret_cast<const T*>(input + job.offsets[tap])));
      if constexpr (std::is_same_v<Form, Mean>) result = hn::Mul(result, hn::Set(kTag, job.share));
      hn::StoreU(result, kTag, reinterpret_cast<T*>(job.output) + pixel * job.channels + channel);
    }
  }
}

template <class T>
[[gnu::flatten]] void sum_pixels(const std::byte* pixels, Scaling scaling, Index count, Index channels,
                                 float* sums) {
  const Encoder decoder(scaling);
  const auto sum_from = [&](Index channel, auto lanes) HWY_ATTR {
    const T* x = reinterpret_cast<const T*>(pixels) + channel;
    Floats sum = splat(0);
    for (Index i = 0; i < count; ++i, x += channels) {
      if constexpr (std::is_same_v<T, float>) {
        sum = hn::Add(sum, load(x, lanes));
      } else {
        sum = hn::Add(sum, decoder.decode(load(x, lanes)));
      }
    }
    store(sum, sums + channel, lanes);
  };
  if (channels < kLanes) return sum_from(0, channels);
  for (Index next = 0; next < channels; next += kLanes) sum_from(std::min(next, channels - kLanes), Whole());
}

constexpr PoolKernels kKernels = {pool_run<float, Greatest<float>>,
                                  pool_run<std::uint8_t, Greatest<std::uint8_t>>, pool_run<float, Mean>,
                                  sum_pixels<float>, sum_pixels<std::uint8_t>};

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitwright {
namespace {

constexpr Index kLeastTaskBytes = 1 << 15;  // that a task reads

const PoolKernels& pool_kernels() { return BITWRIGHT_COPY_FOR(active_isa(), kKernels); }

Index offsets_bytes(const Window& window) {
  return round_up(window.taps() * static_cast<Index>(sizeof(Index)), kCacheLine);
}

Index count_tasks(Index items, Index item_bytes, int threads) {
  const Index tasks = std::clamp<Index>(items * item_bytes / kLeastTaskBytes, 1, Index{4} * threads);
  return tasks > 1 ? round_up(tasks, threads) : 1;
}

void pool_by_runs(const PooledImages& images, void (*kernel)(const PoolRun&), bool counts_padding,
                  const std::byte* x, std::byte* y, ThreadPool& pool, std::byte* scratch) {
  const Window& window = images.window;
  const auto pixel_bytes = static_cast<Index>(byte_size(images.dtype, images.channels));
  const Index pixels = images.count * window.output_pixels();
  const Index tasks = count_tasks(pixels, pixel_bytes * window.taps(), pool.threads());
  pool.run(tasks, [&](Index task, int thread) {
    auto* const offsets = reinterpret_cast<Index*>(scratch + thread * offsets_bytes(window));
    const Index first = pixels * task / tasks;
    std::byte* output = y + first * pixel_bytes;
    for_each_run(
        window, first, pixels * (task + 1) / tasks - first, [&](const WindowCursor& cursor, Index run) {
          Index taps = 0;
          cursor.for_each_tap([&](Index pixel) {
            if (pixel != WindowCursor::kPadding) offsets[taps++] = pixel * pixel_bytes;
          });
          const float share =
              1 / static_cast<float>(counts_padding ? taps_with_padding(window, cursor) : taps);
          kernel(
              {x, offsets, taps, window.axes[2].stride * pixel_bytes, run, images.channels, output, share});
          output += run * pixel_bytes;
        });
  });
}

// Short enough for float32, and for the additions of one vector to overlap those of the next.
constexpr Index kSummedPixels = 32;

Index summed_runs(const PooledImages& images) {
  return ceil_div(images.window.input_pixels(), kSummedPixels);
}

}  // namespace

Index taps_with_padding(const Window& window, const WindowCursor& cursor) {
  Index taps = 1;
  for (int i = 0; i < 3; ++i) {
    const WindowAxis& axis = window.axes[i];
    taps *= std::min(axis.taps,
                     ceil_div(axis.input + axis.pad_end - axis.position(cursor.at(i), 0), axis.dilation));
  }
  return taps;
}

std::size_t pool_scratch_bytes(const Window& window, int threads) { return threads * offsets_bytes(window); }

void max_pool(const PooledImages& images, const std::byte* x, std::byte* y, ThreadPool& pool,
              std::byte* scratch) {
  const PoolKernels& kernels = pool_kernels();
  pool_by_runs(images, images.dtype == DType::f32 ? kernels.greatest_floats : kernels.greatest_codes, false,
               x, y, pool, scratch);
}

void average_pool(const PooledImages& images, bool counts_padding, const float* x, float* y, ThreadPool& pool,
                  std::byte* scratch) {
  pool_by_runs(images, pool_kernels().mean, counts_padding, reinterpret_cast<const std::byte*>(x),
               reinterpret_cast<std::byte*>(y), pool, scratch);
}

// The totals of one image, and then the sums of every run.
std::size_t image_means_scratch_bytes(const PooledImages& images) {
  return images.channels * (sizeof(double) + images.count * summed_runs(images) * sizeof(float));
}

void image_means(const PooledImages& images, Scaling scaling, const std::byte* x, float* y, ThreadPool& pool,
                 std::byte* scratch) {
  const Index pixels = images.window.input_pixels();
  const Index channels = images.channels;
  const Index runs = summed_runs(images);
  const auto pixel_bytes = static_cast<Index>(byte_size(images.dtype, channels));
  const auto sum = images.dtype == DType::f32 ? pool_kernels().sum_floats : pool_kernels().sum_codes;
  auto* const totals = reinterpret_cast<double*>(scratch);
  auto* sums = reinterpret_cast<float*>(totals + channels);
  const Index grain = ceil_div(kLeastTaskBytes, kSummedPixels * pixel_bytes);
  pool.run_ranges(images.count * runs, grain, [&](Index begin, Index end) {
    for (Index run = begin; run < end; ++run) {
      const Index first = run % runs * kSummedPixels;
      sum(x + (run / runs * pixels + first) * pixel_bytes, scaling, std::min(kSummedPixels, pixels - first),
          channels, sums + run * channels);
    }
  });
  const double share = 1 / static_cast<double>(pixels);
  for (Index image = 0; image < images.count; ++image, y += channels) {
    std::fill_n(totals, channels, 0.0);
    for (Index run = 0; run < runs; ++run, sums += channels) {
      for (Index i = 0; i < channels; ++i) totals[i] += sums[i];
    }
    for (Index i = 0; i < channels; ++i) y[i] = static_cast<float>(totals[i] * share);
  }
}

}  // namespace bitwright
#endif
