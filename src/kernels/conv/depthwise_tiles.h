// The vector loops of depthwise.h.
#pragma once

#include "base/shape.h"

namespace bitwright {

/// Copies one vector of channels from each of some pixels, once for each input channel of a group.
struct TileFill {
  const std::byte* const* pixels;
  Index count;
  Index first_channel;
  Index channels;  ///< a whole vector, unless the image has fewer
  /// [plane][lane]: which of those channels each lane takes. Null for one plane, in their own order.
  const std::int32_t* sources;
  Index planes;
  float* tile;  ///< [plane][pixel][lane]
};

/// sums[line][x] = the sum over taps of tile[offsets[tap] + line * line_stride + x] * weights[tap], in
/// vectors. Offsets and strides count elements.
struct TileSums {
  const float* tile;
  const Index* offsets;
  const std::uint8_t* joined;  ///< for each tap: whether the next two read the next two vectors
  const float* weights;
  Index taps;
  Index line_stride;
  Index lines;
  Index width;
  std::byte* sums;  ///< float32, or int32 for codes
  Index pixel_stride;
};

struct DepthwiseKernels {
  Index lanes;
  void (*fill)(const TileFill&);
  void (*sum)(const TileSums&);
};

const DepthwiseKernels& depthwise_kernels(bool on_codes);

}  // namespace bitwright
