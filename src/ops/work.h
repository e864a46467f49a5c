// Counting the work of the steps that multiply matrices, for a profile.
#pragma once

#include "kernels/gemm/kernel.h"
#include "ops/op.h"

namespace bitwright {

/// Of a kernel with such lanes. `products` are multiply-adds.
Work work_on_lanes(Lane lane, double products);
/// The same, where their number is the product of `sizes`.
Work work_of_products(Lane lane, std::initializer_list<Index> sizes);

}  // namespace bitwright
