#include "quantize/plan/stored_matrix.h"

#include "ops/constant_parts.h"
#include "quantize/layers/weights.h"

namespace bitwright {

Shape call_weight_shape(const Layer& layer) {
  const Weight& weight = layer.weights[0];
  if (layer.kernel == Layer::Kernel::conv) return weight.constant.shape();
  return {weight.layout.rows(), weight.layout.row_length()};
}

bool is_stored_as_columns(const Annotation& annotation) {
  return has_blocks_along_outputs(annotation.weights) && annotation.pattern != "embedding";
}

Constant stored_matrix(const Annotation& annotation, const Weight& weight) {
  const Constant rows = rows_first(weight);
  if (has_product(annotation.layer))
    return weights_to_matrix(annotation.weights, rows.reshaped(call_weight_shape(annotation.layer)));
  const Constant matrix = rows.reshaped({weight.layout.rows(), weight.layout.row_length()});
  return is_stored_as_columns(annotation) ? transposed_matrix(matrix) : matrix;
}

}  // namespace bitwright
