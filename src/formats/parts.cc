#include "formats/parts.h"

namespace bitwright {

PartTypes part_types(const Encoded& encoded) {
  const Format& format = encoded.format;
  PartTypes types{.codes = {DType::u8, {encoded.rows, encoded.row_bytes()}}};
  if (format.has_outer_scale())
    types.outer_scales = {DType::f32, {format.per == Grouping::row ? encoded.rows : 1}};
  if (format.has_blocks()) {
    const Index rows = encoded.block_scale_row(round_up(encoded.rows, format.block_rows()));
    types.block_scales = {format.has_byte_scales() ? DType::u8 : DType::f32,
                          {rows, ceil_div(encoded.columns, format.block)}};
  }
  if (format.scale_rule == ScaleRule::affine) {
    types.zero_points = {DType::i32, (format.has_blocks() ? types.block_scales : types.outer_scales).shape};
  }
  return types;
}

}  // namespace bitwright
