#pragma once

#include <utility>

#include "bitwright/tensor.h"

namespace bitwright {

/// An array that a function reads where it lies. It owns nothing, so it suits arguments only.
struct TensorView {
  TensorView(const Tensor& tensor) : dtype(tensor.dtype()), shape(tensor.shape()), data(tensor.bytes()) {}
  TensorView(DType type, Shape sizes, const void* elements, Shape steps = {})
      : dtype(type), shape(std::move(sizes)), data(elements), strides(std::move(steps)) {}

  DType dtype;
  Shape shape;
  const void* data;
  Shape strides;  ///< in elements, and may be negative or zero; empty for a dense, row-major array
};

}  // namespace bitwright
