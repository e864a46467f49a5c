#pragma once

#include "quantize/plan/annotate.h"

namespace bitwright {

/// One line that counts the layers in each combination of formats and arithmetic, the commonest first.
std::string summarize_plan(const std::string& plan_name, const Annotations& annotations);

}  // namespace bitwright
