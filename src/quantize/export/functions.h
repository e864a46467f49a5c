// The model-local functions in the domain "bitwright". We run a call on our own kernels; any other runtime
// inlines the body, which spells the same arithmetic in standard operators (docs/file-format.md).
#pragma once

#include "graph/graph.h"

namespace bitwright {

/// Gives each call in the model its overload, and makes the bodies of those the model's only functions.
void define_layer_functions(Model& model);

}  // namespace bitwright
