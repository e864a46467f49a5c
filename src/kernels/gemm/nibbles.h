// Weights of four bits with a scale for each block of the depth, by rows of uint8 codes.
//
// The depth is taken in groups, which never span two blocks. A group's products are summed as integers, and
// that sum is scaled and added to a float. Both sums stay in registers:
//
//   total  = sum over groups of (sum of code * weight) * block scale
//   result = (total - row's zero point * offset) * row's scale
//
// where a weight is its code less its zero point, and a column's offset is the sum of its scaled weights.
//
// A panel is a run of lines, each with a lane of four bytes for each column. A block has one line of scales,
// and then one line for each eight values of depth: byte i holds value i in its low half, and value i + 4 in
// its high half. So a mask and a shift give two steps of the byte product (kernel.h).
#pragma once

#include <memory>

#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/kernel.h"

namespace bitwright {

struct QuantizedWeights;

/// How many values of depth a line of codes holds.
inline constexpr Index kNibblesPerLane = 8;
/// Codes are stored from 0 to 15. This is the zero point of weights that have none.
inline constexpr int kMiddleNibble = 8;
/// Some kernels sum a group of 32 values in two halves of 16 bits. Each half's 16 products span less than
/// 2^16, but not evenly about zero. So it starts at this, times its zero point less the middle code.
inline constexpr int kShortSumLift = 16 * 255;

/// Any number of rows by one panel, over the whole depth.
struct NibbleProduct {
  const std::byte* left;
  Index left_stride;  ///< bytes
  const RowTerms* row_terms;
  Index rows;
  const std::byte* panel;
  const std::uint8_t* zero_points;  ///< [block][column]; null if all are the middle code
  const float* offsets;
  const float* lifts;  ///< what the starts of short sums add to each column's total
  Index groups;
  Index lines_per_group;
  Index groups_per_block;
  float* results;        ///< the panel's whole width is written
  Index results_stride;  ///< elements
};

struct NibbleKernel {
  void (*multiply)(const NibbleProduct&);
  bool has_short_sums;  ///< see `kShortSumLift`
};

/// The GEMM kernels for such weights that `isa` can run, fastest first. They have no `multiply` of their own.
std::vector<const GemmKernel*> nibble_kernels(Isa isa = active_isa());

class NibbleWeights {
 public:
  /// Whether the kernels take weights of these sizes, and each block's codes and zero point fit in four bits.
  /// One block would gain nothing from them but memory, and lose its exact sum.
  static bool can_hold(const QuantizedWeights& weights);

  /// Throws unless `can_hold`.
  NibbleWeights(const QuantizedWeights& weights, const GemmKernel& kernel);

  /// Of memory.
  Index bytes() const;

  /// Leaves the block's results, as floats, in `sums.sums`. Its columns start at a panel. `left` and
  /// `row_terms` start at its first row.
  void multiply(const std::byte* left, Index left_stride, const RowTerms* row_terms,
                const SumBlock& sums) const;

 private:
  Index panel_bytes() const { return lines_ * kernel_->panel_width * kLaneBytes; }
  void pack_column(const QuantizedWeights& weights, Index column, std::uint32_t* lanes);

  const GemmKernel* kernel_;
  Index depth_;
  Index block_;
  Index blocks_;
  Index lines_;  // of a panel
  Index group_;
  std::shared_ptr<std::byte> panels_;
  std::vector<std::uint8_t> zero_points_;  // [panel][block][column], or empty
  std::vector<float> offsets_;
  std::vector<float> lifts_;
};

}  // namespace bitwright
