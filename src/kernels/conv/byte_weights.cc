#include "kernels/conv/byte_weights.h"

#include <algorithm>
#include <cstring>

#include "base/memory.h"
#include "kernels/lines.h"

namespace bitwright {
namespace {

Index sums_bytes(const ByteWeights& weights, Index rows) {
  return rows * weights.kernels().panel_width * kLaneBytes;
}

}  // namespace

ByteWeights::ByteWeights(const ByteKernels& kernels, const QuantizedWeights& weights, Index groups)
    : kernels_(kernels), columns_(weights.columns), terms_(weights) {
  const Index group_width = columns_ / groups;
  const Index steps = weights.depth / kLaneBytes;
  memory_ = allocate(groups * round_up(group_width, kernels.lanes) * weights.depth);
  std::byte* next = memory_.get();
  for (Index first = 0; first < columns_;) {
    const Index columns = std::min(kernels.panel_width, group_width - first % group_width);
    const Index width = round_up(columns, kernels.lanes);
    const auto bytes = static_cast<std::size_t>(width * weights.depth);
    if (columns < width) std::memset(next, 0, bytes);
    vector_kernels().transpose(reinterpret_cast<const float*>(weights.codes.data() + first * weights.depth),
                               steps, reinterpret_cast<float*>(next), width, columns, steps);
    panels_.push_back({first, columns, {next, bytes}});
    next += bytes;
    first += columns;
  }
}

// It holds either the recipe, or the sums and their rows' terms.
Index ByteOutput::scratch_bytes(const ByteWeights& weights, Index rows) {
  const ByteKernels& kernels = weights.kernels();
  const Index recipe =
      kernels.recipe_bytes + round_up(weights.columns(), kernels.panel_width) * kRecipeColumnBytes;
  return round_up(std::max(recipe, sums_bytes(weights, rows) + rows * static_cast<Index>(sizeof(RowTerms))),
                  kLine);
}

ByteOutput::ByteOutput(const ByteWeights& weights, const LeftOperand& input, const Epilogue& epilogue,
                       Index rows, std::byte* scratch)
    : weights_(weights),
      input_(input),
      epilogue_(epilogue),
      sums_(scratch),
      row_terms_(reinterpret_cast<RowTerms*>(scratch + sums_bytes(weights, rows))) {
  if (input.rows_per_scaling != 0 || !ends_in_codes(epilogue, weights.columns())) return;
  weights.kernels().make_recipe(epilogue, input.scaling_of(0), weights.terms(), weights.columns(), scratch);
  recipe_ = scratch;
}

void ByteOutput::begin_rows(Index first, Index rows) {
  first_row_ = first;
  rows_ = rows;
  if (recipe_ != nullptr) return;
  const Index sharing = input_.rows_per_scaling;
  for (Index row = 0, run = 0; row < rows; row += run) {
    run = sharing == 0 ? rows : std::min(rows - row, sharing - (first + row) % sharing);
    std::fill_n(row_terms_ + row, run, RowTerms{input_.scaling_of(first + row)});
  }
}

void ByteOutput::multiply(const PieceRows& left, const ByteWeights::Panel& panel,
                          std::span<const std::byte> upcoming) const {
  weights_.kernels().multiply_pieces(left, job(panel, upcoming));
  if (recipe_ == nullptr) finish(panel);
}

void ByteOutput::multiply(const QuadRows& left, const ByteWeights::Panel& panel) const {
  weights_.kernels().multiply_quads(left, job(panel, {}));
  if (recipe_ == nullptr) finish(panel);
}

void ByteOutput::finish(const ByteWeights::Panel& panel) const {
  finish_kernel()(epilogue_, {sums_, weights_.kernels().panel_width, first_row_, rows_, panel.first_column,
                              panel.columns, row_terms_, weights_.terms()});
}

}  // namespace bitwright
