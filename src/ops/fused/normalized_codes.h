// A normalization that writes the next linear layer's operand while each token is in the cache.
#pragma once

#include "ops/op.h"

namespace bitwright {

/// Its inputs are LayerNormalization's, with vectors for the scale and the bias. Its outputs are uint8 codes,
/// each token's Scaling as two int32, and the floats if they are wanted. Its attributes are "epsilon",
/// "centred" and "format", which is a Payload that holds a Format.
std::unique_ptr<Op> make_normalized_codes(Attributes& attributes);

}  // namespace bitwright
