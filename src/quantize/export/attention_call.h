#pragma once

#include "quantize/layers/layers.h"

namespace bitwright {

/// A call of bitwright.Attention that gives the layer's result. Its formats are yet to be set.
Node attention_call(Editor& editor, const Layer& layer);

}  // namespace bitwright
