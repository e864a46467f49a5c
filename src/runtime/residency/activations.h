#pragma once

#include "runtime/execute/program.h"

namespace bitwright {

/// What an execution will hold for inputs of these types: its values, scratch memory and results. The steps
/// are prepared but not run, so what depends on the inputs' elements is left out. A loop counts as one turn.
std::uint64_t activation_bytes(const Program& program, const std::vector<TensorType>& inputs,
                               ThreadPool& pool);

}  // namespace bitwright
