// Sizes for laying out scratch memory.
#pragma once

#include "base/memory.h"
#include "base/shape.h"

namespace bitwright {

inline constexpr auto kLine = static_cast<Index>(kCacheLine);  ///< bytes
inline constexpr Index kFloatBytes = sizeof(float);
inline constexpr Index kLineFloats = kLine / kFloatBytes;

/// Rounds bytes up to an odd number of cache lines. Things so far apart fall into different sets of the
/// cache.
constexpr Index odd_lines(Index bytes) { return (ceil_div(bytes, kLine) | 1) * kLine; }

}  // namespace bitwright
