// Tenstorrent's matrix engine, as an arithmetic of the GEMM (docs/tenstorrent.md).
//
// The driver blocks the product, packs float rows and panels as ever, and hands over one block at a time. The
// engine sums it over the whole depth, adds the bias and packs the result, all as the card does. The rest of
// the epilogue is the driver's again. A result depends only on its own row, its column and, in a block float,
// the 16 columns that share its exponent.
#pragma once

#include "base/function_ref.h"
#include "formats/arithmetic.h"
#include "formats/format.h"
#include "kernels/gemm/kernel.h"

namespace bitwright {

struct MatrixEngine {
  Arithmetic arithmetic;
  Format output = {};  ///< f32 leaves the accumulator's value unchanged
};

/// The engine asks for its weights in pieces that never cross a multiple of this many steps.
inline constexpr Index kEnginePiece = 256;

struct EnginePanel {
  const float* values;                       ///< [step][the kernel's panel width], after `truncate_weights`
  std::span<const std::byte> upcoming = {};  ///< as in PanelProduct
};

/// Its first column is a multiple of 16 in the whole product.
struct EngineBlock {
  const float* left;
  Index left_stride;  ///< elements
  Index rows;
  Index columns;
  Index depth;
  /// The block's panels count from 0. The result need last only until the next call.
  FunctionRef<EnginePanel(Index panel, Index first_step, Index steps)> weights;
  const float* bias;  ///< from the block's first column on; may be null
  float* sums;
  Index sums_stride;  ///< elements; at least the columns, rounded up to a multiple of 16
};

/// Drops the bits that the engine never reads. Weights go through this once, before or after they are packed.
void truncate_weights(const Arithmetic& arithmetic, std::span<float> weights);

/// `kernel` is one for floats. It gives the panels' width and the instruction set.
std::size_t engine_scratch_bytes(const GemmKernel& kernel, Index rows, Index sums_stride);
void sum_on_engine(const MatrixEngine& engine, const GemmKernel& kernel, const EngineBlock& block,
                   std::byte* scratch);

/// Rounds a row of results as the device's packer does, unless `format` names another. `values` has room for
/// a multiple of 16.
void pack_results(Format format, float* values, Index n, Isa isa);

}  // namespace bitwright
