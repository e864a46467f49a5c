// A matrix in any format, and the plain reference routine that encodes and decodes it. Callers who want
// speed use kernels/encode/encode.h, which gives the same bits.
#pragma once

#include <optional>

#include "formats/format.h"

namespace bitwright {

/// Values to encode. Strides are in elements, and may be negative or zero.
struct MatrixView {
  const void* data = nullptr;
  DType dtype = DType::f32;  ///< float32, bfloat16 or float16
  Index rows = 0;
  Index columns = 0;
  Index row_stride = 0;
  Index column_stride = 1;

  static MatrixView dense(const float* values, Index rows, Index columns) {
    return {values, DType::f32, rows, columns, columns};
  }
  /// What a columnwise copy encodes.
  MatrixView transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
};

struct EncodeSettings {
  /// Delayed scaling: values are multiplied by this, whatever their maximum, and the outer scale is its
  /// reciprocal. For symmetric formats with an outer scale.
  std::optional<float> multiplier = {};
  /// Stochastic rounding's bits depend only on the format's seed, on this, and on the row and the column.
  std::uint64_t draw = 0;
  /// The type to which rotated values are rounded, if not the view's.
  DType nominal = DType::undefined;
};

/// The parts that a format does not have are tensors of undefined type. Copies share their memory.
struct Encoded {
  Format format;
  Index rows = 0;
  Index columns = 0;  ///< `encoded_columns` of the source's

  /// uint8 [rows, ceil(columns * stored bits / 8)]. A row is a stream of bits, the earlier code in the lower
  /// ones, and ends in zeros. Signed integers are in two's complement.
  Tensor codes;
  /// [ceil(rows / block rows), ceil(columns / block)], of float32 or of raw bytes (uint8). An e4m3 scale is
  /// repeated for each row of its tile, those past the last row included.
  Tensor block_scales;
  /// float32 [1] or [rows]. NVFP4's is amax / 2688.
  Tensor outer_scales;
  /// float32, as `outer_scales`: the greatest magnitude that was seen, after any rotation.
  Tensor amax;
  /// int32, for an affine format: one for each block scale or, without blocks, each outer scale.
  Tensor zero_points;

  Index row_bytes() const { return ceil_div(columns * format.element.stored_bits(), 8); }
  /// The row of `block_scales` that serves a row of codes.
  Index block_scale_row(Index row) const {
    return format.scale_type == ScaleType::e4m3 ? row : row / format.block_rows();
  }
  float outer_scale(Index row) const {
    if (!format.has_outer_scale()) return 1;
    return outer_scales.values<float>()[format.per == Grouping::row ? row : 0];
  }
};

/// A rotation pads rows with zeros to a multiple of 16.
inline Index encoded_columns(const Format& format, Index columns) {
  return format.hadamard ? round_up(columns, 16) : columns;
}

/// Room for a source of this shape, left unset. Large codes reuse memory that earlier matrices have let go.
Encoded allocate_encoded(const Format& format, Index rows, Index columns);

/// For parts that came from outside: throws unless each has the type and the shape that it should.
void check_layout(const Encoded& encoded);

/// Whether the transpose's encoding follows from the matrix's: no rotation, and scales by tensor or by tile.
bool transposes_exactly(const Format& format);
/// Throws unless the format transposes exactly.
Encoded transpose(const Encoded& encoded);

/// The random Hadamard transform of a row, in place, and its inverse. `n` is a multiple of 16.
void rotate_row(float* values, Index n);
void unrotate_row(float* values, Index n);

/// These have the meanings of their namesakes in kernels/encode/encode.h.
namespace reference {
void encode_into(const MatrixView& source, Encoded& target, const EncodeSettings& settings = {});
float decode_row(const Encoded& encoded, Index row, float* values);
float round_row(const Format& format, const float* x, float* y, Index n);
}  // namespace reference

}  // namespace bitwright
