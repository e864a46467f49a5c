// Counting the work of the steps that multiply matrices, for a profile.
#pragma once

#include "kernels/attention/attention.h"
#include "ops/layer.h"

namespace bitwright {

/// Of a kernel with such lanes. The number of its multiply-adds is the product of `sizes`.
Work work_of_products(Lane lane, std::initializer_list<Index> sizes);

/// What the plan's kernel does, which for Winograd's form is fewer products and more weights than the plain
/// sum.
Work work_of_layer(const LayerSpec& spec, const LayerGeometry& geometry, const ConvolutionPlan& plan);

/// If it `is_causal`, the keys that come after a query are left out.
Work work_of_attention(Lane lane, const AttentionSize& size, bool is_causal);

}  // namespace bitwright
