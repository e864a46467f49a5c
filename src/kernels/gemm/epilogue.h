// What happens to sums on their way to memory, as data. The stages run in the order of the fields.
#pragma once

#include <optional>

#include "kernels/vector/vector.h"

namespace bitwright {

/// A row-major matrix of float32, int32, or uint8 codes under `scaling`.
template <class Byte>
struct MatrixOf {
  Byte* data = nullptr;
  Index stride = 0;  ///< elements
  DType dtype = DType::f32;
  Scaling scaling = {};
};

/// A gated product's columns alternate: this many gates, and then as many values. The last two runs may be
/// shorter.
inline constexpr Index kGatedRun = 32;

struct Epilogue {
  /// For each column, in units of an integer sum, which it joins before that is scaled.
  const std::int32_t* integer_bias = nullptr;
  const float* bias = nullptr;  ///< for each column
  /// SwiGLU and its kin: gating(gate) * value. The stages below then have half the product's columns.
  std::optional<Activation> gating;
  MatrixOf<const std::byte> factor;  ///< float32, multiplied if it has data
  Index rows_per_factor = 1;         ///< how many neighbouring rows share one of its rows
  /// Rounds to uint8 and back, as a QuantizeLinear and DequantizeLinear do. Only before a uint8 residual.
  std::optional<Scaling> rounding;
  MatrixOf<const std::byte> residual;  ///< added, if it has data
  Activation activation;
  /// An int32 output takes integer sums less their zero points, and skips all the stages above.
  MatrixOf<std::byte> output;
};

/// The left operand's part in turning a sum of codes into a value.
struct RowTerms {
  Scaling scaling;
  std::int32_t centred_sum = 0;  ///< of (code - zero point); needed only if the weights have zero points
};

/// The weights' part, for each column.
struct ColumnTerms {
  const float* scales = nullptr;
  const std::int32_t* sums = nullptr;         ///< of the codes
  const std::int32_t* zero_points = nullptr;  ///< null if all are zero
};

/// Rows [first_row, first_row + rows) by columns [first_column, first_column + columns) of a product.
struct SumBlock {
  std::byte* sums;  ///< may be overwritten
  Index stride;     ///< elements
  Index first_row;
  Index rows;
  Index first_column;
  Index columns;
  /// For each row of the block if the sums are int32; null if they are floats.
  const RowTerms* row_terms = nullptr;
  ColumnTerms column_terms = {};  ///< indexed by the product's columns, as the bias is
};

/// Integer sums become (sum - zx * sum(w) - zw * sum(x - zx)) * (sx * sw), exact up to the conversion to
/// float.
using Finish = void (*)(const Epilogue&, const SumBlock&);
Finish finish_kernel(Isa isa = active_isa());

}  // namespace bitwright
