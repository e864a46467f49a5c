// The vector loops of winograd.h.
#pragma once

#include "base/cpu.h"
#include "base/shape.h"

namespace bitwright {

/// The fewest channels of codes that `read` takes.
inline constexpr Index kFewestWinogradCodes = 8;

/// Between the channels of a tile's pixels and those of its points, which lie `stride` bytes apart.
struct WinogradTransforms {
  Index side;  ///< of a tile of outputs
  /// From (side + 2)^2 pixels that lie anywhere.
  void (*read)(const std::byte* const* pixels, std::byte* points, Index stride, Index channels);
  /// To the sums of side^2 pixels, up to the next whole vector. Their strides count elements.
  void (*write)(const std::byte* points, Index stride, std::byte* pixels, Index pixel_stride,
                Index line_stride, Index channels);
};

/// The weights' transform along one axis, [point][tap], for a side of 2 and of 4. `write` takes out the
/// factors that make these whole.
inline constexpr int kMixForTwo[4][3] = {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}};
inline constexpr int kMixForFour[6][3] = {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4},
                                          {1, 2, 4}, {1, -2, 4},   {0, 0, 12}};

const WinogradTransforms& float_winograd_transforms(Isa isa);
/// From uint8 to int16, and from int32 to int32. `side` is 2 or 4.
const WinogradTransforms& integer_winograd_transforms(Isa isa, Index side);

}  // namespace bitwright
