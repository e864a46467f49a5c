// Calls of the functions in the domain "bitwright" (docs/file-format.md) become steps.
#pragma once

#include "runtime/lower/passes.h"

namespace bitwright {

/// Files are untrusted: this throws for a call whose operands or attributes do not fit.
void lower_call(Editor& editor, const Node& node);

}  // namespace bitwright
