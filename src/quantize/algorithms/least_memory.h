// Refusing a memory limit that some part of quantizing would pass, before any of it has begun.
#pragma once

#include "quantize/algorithms/tuner.h"

namespace bitwright {

/// Does nothing without a limit. With one, it reads both sets of samples, either of which may be empty, for
/// their largest batch. The error names the least limit that would do.
void require_memory(const Graph& graph, std::span<const Annotation> layers, const Tuner& tuner,
                    const Samples& calibration, const Samples& evaluation, int threads);

/// The same for what any search of the graph must hold, whatever its samples and the formats that it tries.
void require_memory_to_search(const Graph& graph, Workspace& workspace);

}  // namespace bitwright
