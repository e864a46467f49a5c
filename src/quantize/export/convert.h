// Rewriting a float graph into the quantized one that its annotations describe (docs/file-format.md).
#pragma once

#include "quantize/calibrate/calibrate.h"

namespace bitwright {

/// Reads each weight once for its scales; the codes stay lazy. A layer whose weights turn out to hold NaN or
/// infinity is left float, and its annotation says so.
void convert(Graph& graph, Annotations& annotations, const Scalings& scalings, const Progress& progress);

}  // namespace bitwright
