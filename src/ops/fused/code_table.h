#pragma once

#include "ops/op.h"

namespace bitwright {

/// Replaces each uint8 code of input 0 with its entry in input 1, which is uint8[256].
std::unique_ptr<Op> make_code_table(Attributes& attributes);

}  // namespace bitwright
