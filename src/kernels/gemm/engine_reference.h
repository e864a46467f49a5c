// The matrix engine in plain integers, one result at a time. It is the definition that the kernels must
// equal.
#pragma once

#include <vector>

#include "kernels/gemm/engine.h"

namespace bitwright::reference {

/// x [rows, depth] by w [depth, columns], plus `bias` unless that is empty. It knows neither the split layer
/// nor the approximate mode.
std::vector<float> engine_product(const MatrixEngine& engine, std::span<const float> x,
                                  std::span<const float> w, std::span<const float> bias, Index rows,
                                  Index columns);

}  // namespace bitwright::reference
