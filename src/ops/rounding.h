// Rounding activations through a format: to codes, and straight back to float32.
#pragma once

#include "formats/format.h"
#include "ops/op.h"

namespace bitwright {

/// Why activations cannot be rounded through the format as the model runs. Empty if they can.
std::string run_time_refusal(const Format& format);

/// Whether each value is rounded by itself, whatever its neighbours.
inline bool rounds_each_alone(const Format& format) { return !format.is_scaled() && !format.hadamard; }

/// Takes what `decode_row` or `round_row` gave back to the source's values, in place: applies the outer scale
/// and undoes any rotation.
void finish_row(const Format& format, float outer_scale, float* values, Index n);

/// The step. Blocks run along "axis". An outer scale serves one line along that axis or, with "per_image",
/// one index of the first axis. "format" is as `to_string` spells it.
std::unique_ptr<Op> make_rounding(Attributes& attributes);

}  // namespace bitwright
