#pragma once

#include "kernels/conv/codes.h"
#include "ops/op.h"

namespace bitwright {

/// A sum or a product of two tensors that broadcast, with the steps around it that read and write codes, as
/// in squeeze-and-excite. The attribute "blend" holds a Blend.
std::unique_ptr<Op> make_code_blend(Attributes& attributes);

}  // namespace bitwright
