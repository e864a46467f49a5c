#pragma once

#include "bitwright/tensor.h"

namespace bitwright {

/// The tensor under another element type, or the tensor itself if it has that type. A floating-point type
/// takes any value, rounded. Unlike ONNX's Cast, any other type refuses a value that it cannot hold.
Tensor convert_values(const Tensor& tensor, DType dtype);

/// In a file any byte but 0 is true, and our operators know only 1. This overwrites the tensor's elements.
Tensor with_plain_booleans(Tensor tensor);

}  // namespace bitwright
