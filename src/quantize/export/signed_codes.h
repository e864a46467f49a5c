// Keeping files with int8 activations loadable in ONNX Runtime.
//
// From opset 21, its optimizer copies a DequantizeLinear past each operator that only moves values, with a
// new QuantizeLinear that has output_dtype = int8. On x86 it then turns that pair into uint8, leaves the
// attribute, and refuses its own graph. It also makes such operators itself, when it turns a MatMul and its
// bias into a Gemm between two Reshapes.
#pragma once

#include "graph/graph.h"

namespace bitwright {

/// Changes no value, and nothing that our own runtime does.
void guard_signed_codes(Graph& graph);

}  // namespace bitwright
