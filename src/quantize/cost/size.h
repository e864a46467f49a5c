// What a choice costs in bytes of the written file. The bytes are counted by the converter and the writer
// themselves, on one layer of each shape, so no formula here has to follow the file format.
#pragma once

#include "quantize/cost/costs.h"

namespace bitwright {

/// A fixed plan's cost is its file's size. A choice's leaves out the text of its plan.
Costs price_by_size(const Model& model, const Menu& menu, const Workload& workload);

}  // namespace bitwright
