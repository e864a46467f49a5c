// A convolution and the max pool after it, as one step. The convolution's result exists only a band of lines
// at a time, in the cache of the thread that pools it.
#pragma once

#include "kernels/conv/filters.h"

namespace bitwright {

/// Both windows have two axes. The filters multiply codes, so that their sums do not depend on where bands
/// begin. The epilogue has no residual and no factor, and `channels` of `dtype` fill a pool's vectors.
struct PooledConvolution {
  Window convolution;
  Window pool;
  Index images;
  Index channels;  ///< of the result
  DType dtype;
};

ConvolutionPlan plan_with_max_pool(const Filters& filters, const PooledConvolution& job, int threads);

}  // namespace bitwright
