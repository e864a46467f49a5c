// A few rows of int16 by weights of one byte, as in a decoder's output layer. So few rows would not repay
// widening a chunk into the cache, so the weights are widened in registers as they stream past.
#pragma once

#include "kernels/gemm/rows.h"

namespace bitwright {

inline bool streams_words(const GemmKernel& kernel, Index rows) {
  return kernel.lane == Lane::i16x2 && rows <= 2;
}

/// Leaves the int32 sums over the chunks from `first` up to `end` in `sums`, whose columns start at a panel.
/// Each panel's whole width is written.
void stream_words(const RowBlock& left, const PackedWeights& weights, Index first, Index end,
                  const SumBlock& sums);

}  // namespace bitwright
