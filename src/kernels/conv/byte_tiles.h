// The kernels of convolutions on CPUs with a dot product of bytes. Unlike the GEMM's, they read each row from
// wherever it lies, and turn their sums into the next layer's codes without storing them.
#pragma once

#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/kernel.h"

namespace bitwright {

/// Row r is made of pieces, of which piece p starts at starts[p * stride + r]. All columns share its bytes.
struct PieceRows {
  const std::byte* const* starts;
  Index stride;
  Index pieces;
  Index steps;  ///< of each piece
};

/// In step s, column c of row r takes the four bytes at data + offsets[s] + r * stride + 4 * c.
struct QuadRows {
  const std::byte* data;
  const Index* offsets;
  Index stride;
  Index steps;
};

/// Some rows by one panel of weights, which is [step][column, up to a whole vector][4].
struct BytePanel {
  const std::byte* weights;
  Index first_row;
  Index rows;
  Index first_column;
  Index columns;
  const std::byte* recipe;  ///< of the codes to write; if null, the sums are stored
  std::byte* sums;          ///< int32, [row][panel's width]
  std::span<const std::byte> upcoming;
};

struct ByteKernels {
  Index lanes;
  Index panel_width;
  /// A recipe takes `recipe_bytes`, and `kRecipeColumnBytes` for each column of whole panels.
  Index recipe_bytes;
  /// For an epilogue that `ends_in_codes`, and rows that all have the scaling `input`. The codes will be
  /// those of `finish_kernel`.
  void (*make_recipe)(const Epilogue&, Scaling input, const ColumnTerms&, Index columns, std::byte* recipe);
  void (*multiply_pieces)(const PieceRows&, const BytePanel&);
  void (*multiply_quads)(const QuadRows&, const BytePanel&);
  /// quads[4 * i + k] = lines[k][i], for i below `count`.
  void (*interleave)(const std::byte* const* lines, Index count, std::byte* quads);
};

inline constexpr Index kRecipeColumnBytes = 12;

/// Whether it is no more than a bias, a residual of codes and a clamp, on the way to whole lanes of codes.
bool ends_in_codes(const Epilogue& epilogue, Index columns);

/// Null if `isa` has none.
const ByteKernels* byte_kernels(Isa isa = active_isa());

}  // namespace bitwright
