// From an image's planes of bytes to its pixels, as before a network's first convolution.
#pragma once

#include "base/shape.h"

namespace bitwright {

inline constexpr Index kMostInterleavedPlanes = 4;

/// pixels[i * planes + k] = first_plane[k * plane_stride + i], for i below `count` and two planes or more.
void interleave_planes(const std::uint8_t* first_plane, Index plane_stride, Index planes, Index count,
                       std::uint8_t* pixels);

}  // namespace bitwright
