// What a step of a profile had to compute and to move.
#pragma once

#include "bitwright/detail/profile.h"
#include "runtime/execute/program.h"

namespace bitwright {

/// Fills in all of `record` but its name, operator and time. `inputs` are those of the step's last run.
void describe_work(const Program::Step& step, const Prepared& prepared, std::span<const Tensor* const> inputs,
                   detail::StepTime& record);

}  // namespace bitwright
