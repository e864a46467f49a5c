// The product of two encoded matrices, on the GEMM driver. Both are decoded as they are packed.
#pragma once

#include "formats/encoded.h"
#include "kernels/gemm/epilogue.h"

namespace bitwright {

/// Gives `epilogue` the sums of left times the transpose of right. Their rows must be equally long.
void multiply_encoded(const Encoded& left, const Encoded& right, bool use_split_accumulator,
                      const Epilogue& epilogue);

}  // namespace bitwright
