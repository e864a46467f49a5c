// What a choice costs in seconds of this machine.
//
// A layer's time depends on what is fused into it and on what its neighbours left in the caches, so layers
// are not timed alone. One or two regions of each shape, with their neighbours, are cut out as a small model.
// That is converted once for each label, and once more with every other layer left float, which shows what
// unlike neighbours cost. All these probes run through the real lowering, in turns, and are timed step by
// step. Nothing here knows which fusions there are.
#pragma once

#include "quantize/cost/costs.h"

namespace bitwright {

/// Each of the menu's fixed plans must have a nearest choice.
Costs price_by_timing(const Model& model, const Menu& menu, const Workload& workload);

}  // namespace bitwright
