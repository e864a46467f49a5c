#pragma once

#include "formats/encoded.h"

namespace bitwright {

/// The type and shape of each part. One that the format does not have is of undefined type.
struct PartTypes {
  TensorType codes;
  TensorType block_scales;
  TensorType outer_scales;
  TensorType zero_points;
};

/// From the format and the sizes alone.
PartTypes part_types(const Encoded& encoded);

}  // namespace bitwright
