// Which steps take denormal numbers as zero.
#pragma once

#include <string_view>

#include "base/float_mode.h"

namespace bitwright {

/// Steps that are made of multiplications flush them, and would otherwise run up to a hundred times slower.
/// The others keep them: those that move, convert or compare values, and those like Div and Log, to which a
/// tiny operand and zero are far apart. Encoders and the matrix engine keep them in any step.
Denormals denormals_in(std::string_view op);

}  // namespace bitwright
