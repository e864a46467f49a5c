// Letting a fused step read an operand where it lies, through the nodes that only rearrange it.
#pragma once

#include "graph/editor.h"
#include "ops/fused/view.h"
#include "rewrite/infer_types.h"

namespace bitwright {

/// Replaces `inputs[input]` with its source, and appends the Shape of each value on the way. Those nodes stay
/// in the graph for their shape rules, and run only if something else needs their elements.
ViewedOperand read_through(Editor& editor, const KnownTypes& types, std::size_t input,
                           std::vector<std::string>& inputs);

}  // namespace bitwright
