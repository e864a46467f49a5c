// Convolutions whose groups are too narrow for a matrix product: depthwise ones, and those with a few
// channels in a group. Output channels lie in the lanes.
//
// For each vector of channels, the pixels under a tile of outputs are copied into the first-level cache as
// floats, with their padding. They are ordered so that every tap reads neighbouring vectors, whatever the
// strides and dilations, and one loop then serves every window. Codes go the same way: floats hold their sums
// exactly, and one FMA does the work of the two instructions that 16-bit lanes would need for two products.
#pragma once

#include "kernels/conv/filters.h"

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

bool suits_depthwise(const FilterShape& shape);
std::unique_ptr<Filters> pack_depthwise_filters(RightMatrix<float> weights, const FilterShape& shape);
/// For a left operand of codes.
std::unique_ptr<Filters> pack_depthwise_filters(const QuantizedWeights& weights, const FilterShape& shape);

}  // namespace bitwright
