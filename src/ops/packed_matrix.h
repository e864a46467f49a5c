// A constant matrix in any format, as a file holds it (docs/file-format.md). Nothing here reads an element
// until a Constant is loaded.
#pragma once

#include <array>

#include "formats/encoded.h"
#include "ops/layer_weights.h"

namespace bitwright {

enum PackedPart : std::uint8_t { kPackedCodes, kPackedScales, kPackedZeroPoints, kPackedOuterScales };

struct PackedMatrix {
  Format format;
  Index rows = 0;
  Index columns = 0;  ///< before a rotation pads them
  /// By `PackedPart`. Those that the format does not have are absent.
  std::array<std::optional<Constant>, 4> parts = {};

  /// The encoding of a float32 matrix.
  static PackedMatrix of(const Format& format, const Constant& matrix);

  /// For a matrix from a file: throws unless each part has the type and the shape that it should.
  void check() const;

  Encoded load() const;

  /// float32 [rows, columns].
  Constant decoded() const;
  /// The same as a layer's weights, with any outer scales apart, so that what is left is exact in few bits.
  LayerWeights as_floats() const;
  /// Codes of one byte, for the integer kernels, if the format has such codes.
  std::optional<LayerWeights> as_codes() const;
};

/// A row of the source's values. `values` has room for the encoded columns, which a rotation may have padded.
void decode_whole_row(const Encoded& encoded, Index row, float* values);

/// The type in which a file holds codes one to an element. It is undefined for those packed into bytes.
DType whole_code_type(const Format& format);

/// Whether the blocks of a layer's weights run along its outputs, as Tenstorrent's do.
bool has_blocks_along_outputs(const Format& format);

/// The matrix that is encoded for weights of shape [outputs, channels, taps...]. A row is one output, tap
/// after tap with the channels innermost, and the matrix is transposed if the blocks run along the outputs.
Constant weights_to_matrix(const Format& format, const Constant& weights);
Constant matrix_to_weights(const Format& format, const Constant& matrix, const Shape& shape);

}  // namespace bitwright
