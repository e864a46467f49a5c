#pragma once

#include <vector>

#include "graph/constant.h"

namespace bitwright {

/// Joins `parts` along `axis`, and takes the entries of that axis in `order`. The parts must agree in their
/// element type and in their other sizes. Nothing is loaded until the result is.
Constant pick_channels(const std::vector<Constant>& parts, Index axis, const Shape& order);

}  // namespace bitwright
