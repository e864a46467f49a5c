// The left operand of a GEMM, and bringing a block of its rows into the form that a kernel reads.
#pragma once

#include "formats/encode.h"
#include "kernels/conv/window.h"
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/kernel.h"

namespace bitwright {

struct LeftOperand {
  const std::byte* data = nullptr;
  DType dtype = DType::f32;  ///< float32 or uint8
  Index stride = 0;          ///< elements between rows, or between pixels

  /// If set, `data` is a batch of channels-last images, and a row is what the window covers at one output
  /// pixel, [tap][channel]. Only a block of such rows exists at a time, in the cache. For an integer kernel,
  /// the images must be codes already.
  const Window* window = nullptr;

  /// For an integer kernel: the codes' scaling, or the one under which floats are to be quantized. Each
  /// serves `rows_per_scaling` rows; 0 means all.
  const Scaling* scalings = nullptr;
  Index rows_per_scaling = 0;
  /// In place of `scalings`: each row of floats chooses its own, in this format, whose codes are uint8.
  const Format* row_format = nullptr;

  Scaling scaling_of(Index row) const { return scalings[rows_per_scaling == 0 ? 0 : row / rows_per_scaling]; }
};

/// Rows as a kernel reads them.
struct RowBlock {
  const std::byte* data;
  Index stride;           ///< bytes
  const RowTerms* terms;  ///< null for a float kernel
};

/// Gathers, quantizes and widens rows, as far as each is needed. Rows that need none of it are read in place.
class RowPacker {
 public:
  RowPacker(const GemmKernel& kernel, Index depth, Index most_rows);

  std::size_t scratch_bytes() const;
  RowBlock pack(const LeftOperand& left, Index first, Index rows, bool with_sums, std::byte* scratch) const;

 private:
  RowBlock pack_floats(const LeftOperand& left, Index first, Index rows, std::byte* packed) const;

  const GemmKernel* kernel_;
  Index depth_;
  Index most_rows_;
  Index stride_;  // bytes
};

}  // namespace bitwright
