// Pools over channels-last images, with the channels in the lanes.
#pragma once

#include "base/thread_pool.h"
#include "formats/scaling.h"
#include "kernels/window.h"

namespace bitwright {

/// A batch of float32 or uint8 images, and the window that passes over them.
struct PooledImages {
  Window window;
  Index count;
  Index channels;
  DType dtype;

  /// `max_pool` and `average_pool` need this, since pixels with few channels would leave most lanes idle.
  bool fills_vectors() const { return byte_size(dtype, channels) >= 16; }
};

/// The taps that lie on the input or its padding. Rounding the output's size up can leave some beyond both.
Index taps_with_padding(const Window& window, const WindowCursor& cursor);

/// For `max_pool` and `average_pool`.
std::size_t pool_scratch_bytes(const Window& window, int threads);
/// NaN wins.
void max_pool(const PooledImages& images, const std::byte* x, std::byte* y, ThreadPool& pool,
              std::byte* scratch);
/// It sums in float32, so it suits windows of up to this many taps.
inline constexpr Index kMostAveragedTaps = 256;
void average_pool(const PooledImages& images, bool counts_padding, const float* x, float* y, ThreadPool& pool,
                  std::byte* scratch);

/// The mean of each channel of each image. Codes are decoded under `scaling`. Fixed runs of pixels are summed
/// in float32, and the runs in double precision.
std::size_t image_means_scratch_bytes(const PooledImages& images);
void image_means(const PooledImages& images, Scaling scaling, const std::byte* x, float* y, ThreadPool& pool,
                 std::byte* scratch);

/// Neighbouring output pixels that read the same taps.
struct PoolRun {
  const std::byte* input;
  const Index* offsets;  ///< bytes from `input` to each tap of the first pixel
  Index taps;
  Index step;  ///< bytes between the inputs of neighbours
  Index pixels;
  Index channels;
  std::byte* output;
  float share;  ///< of each tap in a mean
};

struct PoolKernels {
  void (*greatest_floats)(const PoolRun&);
  void (*greatest_codes)(const PoolRun&);
  void (*mean)(const PoolRun&);
  /// sums[channel] = the sum of x[pixel][channel]
  void (*sum_floats)(const std::byte* x, Scaling, Index pixels, Index channels, float* sums);
  void (*sum_codes)(const std::byte* x, Scaling, Index pixels, Index channels, float* sums);
};

}  // namespace bitwright
