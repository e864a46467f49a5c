// SmoothQuant and AWQ. Both divide each channel of an input by a factor and multiply the weights that read it
// by the same, which changes nothing but where the rounding errors fall. They differ in the factors' formula.
#pragma once

#include "quantize/algorithms/statistics.h"
#include "quantize/plan/annotate.h"

namespace bitwright {

/// One factor for each channel, or none if no choice beats leaving them. `readers` are all the layers that
/// share the view; each is taken to have the formats and the algorithms of `settings`.
std::vector<float> choose_smoothing(const Annotation& settings, const LayerInputView& view,
                                    const InputStatistics& statistics, std::span<const Layer> readers);

}  // namespace bitwright
