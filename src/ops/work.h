// Counting the work of the steps that multiply matrices, for a profile.
#pragma once

#include "kernels/attention/attention.h"
#include "ops/layer.h"

namespace bitwright {

/// Of `products` multiply-adds.
Work work_of_products(Work::Unit unit, double products);

/// A convolution counts as its plain sum, whatever algorithm computes it.
Work work_of_layer(const LayerSpec& spec, const LayerGeometry& geometry);

/// If it `is_causal`, the keys that come after a query are left out.
Work work_of_attention(Work::Unit unit, const AttentionSize& size, bool is_causal);

}  // namespace bitwright
