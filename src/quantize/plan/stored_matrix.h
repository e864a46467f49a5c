// How a layer's weights are laid out for the format that a plan gave them.
#pragma once

#include "quantize/plan/annotate.h"

namespace bitwright {

/// The shape in which a call of a linear layer or a convolution takes its weights.
Shape call_weight_shape(const Layer& layer);

/// A weight that no call of a layer takes is stored by rows, unless its blocks run the other way.
bool is_stored_as_columns(const Annotation& annotation);

/// The matrix that is encoded for one of a layer's weights, if its format is not written as plain codes.
Constant stored_matrix(const Annotation& annotation, const Weight& weight);

}  // namespace bitwright
