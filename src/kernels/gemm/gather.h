// What a window covers, as the rows of a matrix product.
#pragma once

#include "kernels/gemm/rows.h"

namespace bitwright {

/// Writes `rows` rows of `left`, which has a window, from row `first` on. They have `depth` values each, and
/// lie `stride` bytes apart. Padding is filled with the code that stands for zero.
void gather_rows(const LeftOperand& left, Index depth, Index first, Index rows, std::byte* target,
                 Index stride);

}  // namespace bitwright
