// The left operand of a GEMM, and bringing a block of its rows into the form that a kernel reads.
#pragma once

#include "base/function_ref.h"
#include "kernels/gemm/weights.h"
#include "kernels/window.h"

namespace bitwright {

struct Format;

struct LeftOperand {
  const std::byte* data = nullptr;
  DType dtype = DType::f32;  ///< float32, or the codes that the weights were packed for
  Index stride = 0;          ///< elements between rows, or between pixels

  /// If set, `data` is a batch of channels-last images, and a row is what the window covers at one output
  /// pixel, [tap][channel]. Only a block of such rows exists at a time, in the cache. For an integer kernel,
  /// the images must be codes already.
  const Window* window = nullptr;

  /// For an integer kernel: the codes' scaling, or the one under which floats are to be quantized. Each
  /// serves `rows_per_scaling` rows; 0 means all.
  const Scaling* scalings = nullptr;
  Index rows_per_scaling = 0;
  /// In place of `scalings`: each row of floats chooses its own, in this format of those codes.
  const Format* row_format = nullptr;
  /// Whether each sample's values choose its zero point. Then none gets a shortcut for having 0, which would
  /// make its last bits depend on the samples beside it.
  bool has_measured_zero_points = false;

  /// For a float kernel, in place of `data`: the rows are made as they are packed.
  const MakeRow* make_row = nullptr;

  Scaling scaling_of(Index row) const { return scalings[rows_per_scaling == 0 ? 0 : row / rows_per_scaling]; }
};

/// Rows as a kernel reads them.
struct RowBlock {
  const std::byte* data;
  Index stride;           ///< bytes
  const RowTerms* terms;  ///< null for floats with no scales
};

/// Gathers, quantizes and widens rows, as far as each is needed. Rows that need none of it are read in place.
class RowPacker {
 public:
  RowPacker(const GemmKernel& kernel, Index depth, Index most_rows);

  std::size_t scratch_bytes() const;
  /// `weights` may be null for a float kernel.
  RowBlock pack(const LeftOperand& left, const PackedWeights* weights, Index first, Index rows,
                std::byte* scratch) const;

 private:
  RowBlock pack_floats(const LeftOperand& left, Index first, Index rows, std::byte* scratch) const;
  RowBlock pack_bytes(const LeftOperand& left, Index first, Index rows, bool with_sums,
                      std::byte* scratch) const;
  RowBlock find_codes(const LeftOperand& left, Index first, Index rows, std::byte* target,
                      RowTerms* terms) const;
  RowBlock pack_words(const LeftOperand& left, Index first, Index rows, bool with_sums,
                      std::byte* scratch) const;
  std::byte* spare_row(std::byte* scratch) const { return scratch + most_rows_ * stride_; }
  RowTerms* row_terms(std::byte* scratch) const {
    return reinterpret_cast<RowTerms*>(spare_row(scratch) + 2 * stride_);
  }

  const GemmKernel* kernel_;
  Index depth_;
  Index most_rows_;
  Index stride_;  // bytes
};

}  // namespace bitwright
