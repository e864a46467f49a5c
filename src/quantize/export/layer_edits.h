// The edits that both forms of a quantized layer make: Q/DQ, and calls.
#pragma once

#include "quantize/layers/layers.h"

namespace bitwright {

/// Has the edge's node read `value` instead.
void connect_edge(Editor& editor, const Edge& edge, const std::string& value);

/// Gives a node's result a new name, and returns that. The caller defines `value` again as its rounding,
/// which every reader then gets.
std::string rename_exact_result(Editor& editor, const std::string& value);

}  // namespace bitwright
