// VNNI's byte product with the epilogue run on the sums while they are in the registers.
//
// That instruction is so fast that a pass over the sums in memory would add a seventh to a layer of depth
// 400. Here a tile's stores also drain while the next tile is summed. It writes floats, with the bits that
// epilogue.h gives.
#pragma once

#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/kernel.h"

namespace bitwright {

/// A block of rows by neighbouring panels, over the whole depth.
struct BlockProduct {
  const std::byte* left;
  Index left_stride;  ///< bytes
  const std::byte* panels;
  Index panel_bytes;
  Index steps;
  /// What is read after the last panel. It is only prefetched, and need not be the address of anything.
  const std::byte* upcoming;
};

/// The block says where the results go, and has no sums. The weights have no zero points.
using FinishingKernel = void (*)(const BlockProduct&, const Epilogue&, const SumBlock&);

/// Null if there is none for this kernel's panels and this epilogue.
FinishingKernel finishing_kernel(const GemmKernel& kernel, const Epilogue& epilogue);

}  // namespace bitwright
