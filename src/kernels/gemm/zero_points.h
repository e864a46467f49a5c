// Taking the zero points of integer weights into their codes, which spares the epilogue a pass.
#pragma once

#include "kernels/gemm/weights.h"

namespace bitwright {

/// How many scalings each column has.
Index block_count(const QuantizedWeights& weights);

/// Whether every code is an int8 once its zero point is taken off.
bool zero_points_fold(const QuantizedWeights& weights);
/// Does so if it can be done, and returns whether it could.
bool fold_zero_points(QuantizedWeights& weights);

}  // namespace bitwright
