#pragma once

#include "ops/op.h"

namespace bitwright {

/// The same operators as `pooling_ops()`, for input and output with the channels last, where they are
/// fastest. MaxPool gives no indices there. GlobalAveragePool reads uint8 codes if its attribute "scaling"
/// holds their Scaling.
std::vector<OpDef> channels_last_pooling_ops();

}  // namespace bitwright
