// Rotary position embedding of one head.
#pragma once

#include "base/cpu.h"
#include "base/shape.h"

namespace bitwright {

/// Which two of a head's values turn together.
enum class Pairing : std::uint8_t {
  halves,      ///< i and i + width / 2
  neighbours,  ///< 2i and 2i + 1
};

/// y = x * cos + turned(x) * sin over `width` values, where turning takes each pair (a, b) to (-b, a). Each
/// product is rounded, as it is in a graph. `y` must not overlap `x`.
using Rotate = void (*)(Pairing pairing, const float* x, const float* cos, const float* sin, float* y,
                        Index width);
Rotate rotate_kernel(Isa isa = active_isa());

}  // namespace bitwright
