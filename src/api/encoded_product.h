// The product of two encoded matrices, on the GEMM driver. Both are decoded as they are packed.
#pragma once

#include "formats/encoded.h"
#include "kernels/gemm/epilogue.h"

namespace bitwright {

/// Whether the values are exact in bfloat16, and large enough that the bf16 instruction, which takes denormal
/// operands and sums as zero, loses nothing in a product with another such matrix.
bool suits_bf16_kernel(const Encoded& encoded);

/// Gives `epilogue` the sums of left times the transpose of right. Their rows must be equally long.
void multiply_encoded(const Encoded& left, const Encoded& right, bool use_split_accumulator,
                      const Epilogue& epilogue);

}  // namespace bitwright
