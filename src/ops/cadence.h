// The arithmetic of Cadence's portable kernels, and how a file asks for it (docs/cadence.md).
#pragma once

#include "graph/graph.h"

namespace bitwright {

/// Whether the node's metadata asks for Cadence's arithmetic. A QuantizeLinear then multiplies by the
/// reciprocal of its scale, and an operator between DequantizeLinear and QuantizeLinear computes on the
/// codes.
bool has_cadence_mark(const Node& node);
void add_cadence_mark(Node& node);

/// What a linear layer, a matrix product or a ReLU multiplies its integers by to get its result's codes.
float requantizing_ratio(float input_scale, float other_scale, float output_scale);

/// How a ratio is handed to the kernels: it is multiplier * 2^(shift - 31).
struct MultiplierAndShift {
  std::int32_t multiplier;
  int shift;
};

/// The multiplier has room for all 24 bits of a float32, so the kernels get back the very same ratio.
MultiplierAndShift split_ratio(float ratio);

}  // namespace bitwright
