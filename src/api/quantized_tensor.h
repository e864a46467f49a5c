// Between the public QuantizedTensor and the encoded matrices that are its copies.
#pragma once

#include "bitwright/quantizer.h"
#include "formats/encoded.h"

namespace bitwright {

enum class Copy : std::uint8_t { rowwise, columnwise };

struct MatrixSize {
  Index rows;
  Index columns;

  bool operator==(const MatrixSize&) const = default;
};

/// The matrix that a copy encodes, for an original of this shape.
MatrixSize size_of_copy(const Shape& shape, Copy copy = Copy::rowwise);
/// Only the columnwise copy is ever rotated.
Format format_of_copy(Format format, Copy copy);

/// The tensor's own format, or else its quantizer's. It is empty if neither has a built-in one.
const std::string& format_name(const QuantizedTensor& tensor);

inline bool has_copy(const QuantizedTensor& tensor, Copy copy) {
  return (copy == Copy::rowwise ? tensor.data : tensor.data_t).has_value();
}

/// The copy, checked, in the tensor's own memory. A missing one is made from the other if that is exact.
Encoded read_copy(const QuantizedTensor& tensor, Copy copy);
/// The tensor's fields come to share the matrix's memory.
void store_copy(const Encoded& encoded, Copy copy, QuantizedTensor& tensor);

/// The float32 matrix that a copy stands for, with any rotation undone.
Tensor decoded_copy(const QuantizedTensor& tensor, Copy copy);

/// Whether block scales lie under an outer one, as NVFP4's do.
inline bool is_two_level(const Format& format) { return format.has_blocks() && format.has_outer_scale(); }

/// How many matrices the last two axes make.
inline Index matrix_count(const Shape& shape) {
  return rank_of(shape) > 2 ? element_count(shape, 0, rank_of(shape) - 2) : 1;
}

}  // namespace bitwright
