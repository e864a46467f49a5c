// The pattern "attention", and the call that it becomes.
#pragma once

#include "quantize/layers.h"

namespace bitwright {

/// Its first node is the Softmax, and its inputs are Q, K and V.
std::optional<Layer> find_attention(const Surroundings& around, const Node& node);

/// A call of bitwright.Attention that gives the layer's result. Its formats are yet to be set.
Node attention_call(Editor& editor, const Layer& layer);

}  // namespace bitwright
