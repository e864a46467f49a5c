// What the direct and the depthwise convolution of bytes have in common: their panels, and the way from a
// panel's sums to the output.
#pragma once

#include "kernels/conv/byte_tiles.h"
#include "kernels/conv/centred.h"
#include "kernels/gemm/rows.h"

namespace bitwright {

class ByteWeights {
 public:
  /// The weights have no zero points, and their depth is a whole number of steps. No panel spans two groups.
  ByteWeights(const ByteKernels& kernels, const QuantizedWeights& weights, Index groups);

  struct Panel {
    Index first_column;
    Index columns;
    std::span<const std::byte> bytes;
  };

  const ByteKernels& kernels() const { return kernels_; }
  const std::vector<Panel>& panels() const { return panels_; }
  Index columns() const { return columns_; }
  ColumnTerms terms() const { return terms_.columns(); }

 private:
  const ByteKernels& kernels_;
  Index columns_;
  CentredTerms terms_;
  std::shared_ptr<std::byte> memory_;
  std::vector<Panel> panels_;
};

/// One thread's output, for one run. Where the tiles cannot write codes themselves, their sums go through the
/// general epilogue.
class ByteOutput {
 public:
  /// For blocks of up to `rows` rows.
  static Index scratch_bytes(const ByteWeights& weights, Index rows);

  ByteOutput(const ByteWeights& weights, const LeftOperand& input, const Epilogue& epilogue, Index rows,
             std::byte* scratch);

  /// Before the panels of a block of rows.
  void begin_rows(Index first, Index rows);
  void multiply(const PieceRows& left, const ByteWeights::Panel& panel,
                std::span<const std::byte> upcoming) const;
  void multiply(const QuadRows& left, const ByteWeights::Panel& panel) const;

 private:
  BytePanel job(const ByteWeights::Panel& panel, std::span<const std::byte> upcoming) const {
    return {panel.bytes.data(), first_row_, rows_, panel.first_column,
            panel.columns,      recipe_,    sums_, upcoming};
  }
  void finish(const ByteWeights::Panel& panel) const;

  const ByteWeights& weights_;
  const LeftOperand& input_;
  const Epilogue& epilogue_;
  std::byte* sums_;
  RowTerms* row_terms_;
  const std::byte* recipe_ = nullptr;
  Index first_row_ = 0;
  Index rows_ = 0;
};

}  // namespace bitwright
