// An attention's two products on 16-bit lanes, which run at twice float32's rate with VNNI or BF16.
//
// In bf16, the operands and the probabilities are rounded. In 8-bit integers, each query, key and value has
// its own scale, so the scores' sums are exact. The values' scales then join the probabilities, which are
// rounded to 14 bits under one scale for a query's block of keys.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/attention/halves.h"

namespace bitwright {

/// One thread's packed operands. Rows are those of a strip of queries, and keys are counted from a block's
/// first, which is a multiple of the panel's width.
class NarrowProducts {
 public:
  /// No sum over this many keys overflows.
  static constexpr Index kMostKeys = 512;

  /// The fastest for the format, which is bf16 or plain 8-bit integers with a scale for each row.
  static const GemmKernel& choose_kernel(const Format& format);

  NarrowProducts(const GemmKernel& kernel, const Format& format, AttentionSize size, Index strip_rows);

  Index scratch_bytes() const { return layout_.bytes; }

  void pack_keys(RightMatrix<float> keys, std::byte* scratch) const;
  void pack_values(RightMatrix<float> values, std::byte* scratch) const;

  struct Strip {
    Index rows;
    Index first_key;
    Index keys;
  };
  /// The bare products. Rows of `scores` have room for whole panels.
  void score(RowsOf<const float> queries, Strip strip, RowsOf<float> scores, std::byte* scratch) const;
  /// results = probabilities V, added to their old values after the first block of keys. `probabilities`
  /// are overwritten.
  void add_values(RowsOf<float> probabilities, Strip strip, RowsOf<float> results, std::byte* scratch) const;

 private:
  /// Offsets in bytes.
  struct Layout {
    Index keys;    // [panel of keys][pair along the head][key]
    Index values;  // [panel of values][pair of keys][value]
    Index key_scales, value_scales, row_scales;
    Index rows;      // 16-bit rows, for the left operand or on their way into a panel
    Index gathered;  // one row of floats
    Index sums;
    Index bytes;
  };

  Layout lay_out(Index strip_rows) const;
  /// Rounds `n` values that lie `stride` apart into the row, pads it to a pair, and returns their scale.
  float round(const float* values, Index stride, Index n, Index row, std::byte* scratch) const;
  std::int16_t* row_at(Index row, std::byte* scratch) const;
  void multiply(Index rows, const std::byte* panel, Index columns, Index depth, RowsOf<float> sums,
                bool accumulate, std::byte* scratch) const;

  const GemmKernel* kernel_;
  const HalfKernels* halves_;
  const Format* format_;  // null for bf16
  AttentionSize size_;
  Index row_lanes_;  // between 16-bit rows
  Layout layout_;
};

}  // namespace bitwright
