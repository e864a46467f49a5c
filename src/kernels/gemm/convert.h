// The loops that bring operands into the form that a kernel reads.
#pragma once

#include "kernels/gemm/epilogue.h"

namespace bitwright {

struct ConvertKernels {
  /// Strides are in elements. A row's codes may lie in the second half of its own words.
  void (*widen_rows)(const std::uint8_t* codes, Index stride, std::int16_t* wide, Index wide_stride,
                     Index rows, Index n);
  void (*widen_signed)(const std::int8_t* codes, std::int16_t* wide, Index n);
  std::uint32_t (*sum)(const std::uint8_t* codes, Index n);
  std::int32_t (*sum_signed)(const std::int8_t* codes, Index n);
  std::uint32_t (*sum_magnitudes)(const std::int8_t* codes, Index n);
  /// values[step][column] = (codes[step][column] - zero_points[column]) * scales[column], for `width`
  /// columns, a multiple of the vector's. `zero_points` may be null.
  void (*decode_panel)(const std::int8_t* codes, const float* scales, const std::int32_t* zero_points,
                       float* values, Index width, Index steps);
  /// Copies `steps` runs of `columns` floats that lie `stride` apart, and pads each with zeros to `width`, a
  /// multiple of the vector's.
  void (*copy_panel)(const float* source, Index stride, Index columns, float* panel, Index width,
                     Index steps);

  /// Equal to `encode` in formats/scaling.h, for codes from `lowest` to 32767.
  void (*quantize_words)(const float* x, Scaling scaling, std::int32_t lowest, std::int16_t* codes, Index n);
  /// totals += sums, or with `is_first`, totals = sums.
  void (*add_to_doubles)(const std::int32_t* sums, double* totals, Index n, bool is_first);
  /// What the epilogue does with int32 sums, for one row of sums that int32 cannot hold and doubles can.
  /// `columns` and `bias`, which may be null, start at the first of the `n` columns.
  void (*scale_long_sums)(const double* sums, const RowTerms& row, const ColumnTerms& columns,
                          const std::int32_t* bias, float* values, Index n);

  /// Keeps the upper half of each float, which is all of one that is exact in bfloat16.
  void (*narrow_to_bf16)(const float* values, std::uint16_t* halves, Index n);
  /// From `pairs` steps of bf16x2 lanes to twice as many of floats, `width` to a step.
  void (*widen_bf16_panel)(const std::int32_t* lanes, float* values, Index width, Index pairs);
  /// sums[i] = sums[i] * row_scale * column_scales[i]. `column_scales` may be null.
  void (*scale_sums)(float* sums, float row_scale, const float* column_scales, Index n);
};

const ConvertKernels& convert_kernels(Isa isa);

}  // namespace bitwright
