#include "formats/encoded.h"

#include <algorithm>
#include <cmath>

#include "base/memory.h"
#include "base/memory_limit.h"
#include "formats/parts.h"
#include "formats/steps.h"

namespace bitwright {
namespace {

Tensor allocate_part(const TensorType& type) {
  return type.dtype == DType::undefined ? Tensor() : Tensor(type.dtype, type.shape);
}

Tensor recycle_part(Recycler& recycler, const TensorType& type) {
  // What a recycler keeps cannot be evicted.
  if (type.dtype == DType::undefined || memory_limit() != 0) return allocate_part(type);
  const std::shared_ptr<std::byte> memory = recycler.take(byte_size(type.dtype, element_count(type.shape)));
  return {type.dtype, type.shape, memory.get(), memory};
}

void check_part(const Encoded& encoded, std::string_view name, const Tensor& part, const TensorType& type) {
  if (type.dtype == DType::undefined || type_of(part) == type) return;
  fail("the {} of a {}x{} matrix in {} must be {}, but are {}", name, encoded.rows, encoded.columns,
       to_string(encoded.format), to_string(type),
       part.dtype() == DType::undefined ? "missing" : to_string(type_of(part)));
}

// Without blocks, a whole row stands for one.
Index block_length(const Format& format, Index columns) {
  return format.has_blocks() ? format.block : columns;
}

// `row` and `block` are a place among the block scales.
void store_block_scale(Encoded& target, Index row, Index block, const GroupScale& scale) {
  const Index place = row * target.block_scales.shape()[1] + block;
  if (target.format.has_byte_scales()) {
    target.block_scales.values<std::uint8_t>()[place] = scale.byte;
  } else {
    target.block_scales.values<float>()[place] = scale.scale;
  }
  if (target.format.scale_rule == ScaleRule::affine)
    target.zero_points.values<std::int32_t>()[place] = scale.zero_point;
}

// Stores it in each row of scales that the band has.
void store_band_scale(Encoded& target, Index first_row, Index block, const GroupScale& scale) {
  const Index end = target.block_scale_row(first_row + target.format.block_rows());
  for (Index row = target.block_scale_row(first_row); row < end; ++row)
    store_block_scale(target, row, block, scale);
}

// What decoding needs of the scale at this row and column of the codes.
GroupScale load_block_scale(const Encoded& encoded, Index row, Index column) {
  const Format& format = encoded.format;
  GroupScale scale{.zero_point = middle_code(format.element)};
  Index place = format.per == Grouping::row ? row : 0;
  if (format.has_blocks()) {
    place = encoded.block_scale_row(row) * encoded.block_scales.shape()[1] + column / format.block;
    if (format.has_byte_scales()) scale.byte = encoded.block_scales.values<std::uint8_t>()[place];
    scale.scale = format.has_byte_scales() ? decode_scale(format, scale.byte)
                                           : encoded.block_scales.values<float>()[place];
  }
  if (format.scale_rule == ScaleRule::affine)
    scale.zero_point = encoded.zero_points.values<std::int32_t>()[place];
  return scale;
}

void transpose_codes(const Encoded& source, Encoded& target) {
  constexpr Index kStrip = 64;  // rows whose cache lines serve one column after another
  const int bits = source.format.element.stored_bits();
  const Index source_stride = source.row_bytes();
  const Index target_stride = target.row_bytes();
  const Index rows = source.rows;
  std::fill_n(target.codes.bytes(), target.codes.byte_size(), std::byte{0});
  for (Index first = 0; first < rows; first += kStrip) {
    const Index end = std::min(first + kStrip, rows);
    for (Index column = 0; column < source.columns; ++column) {
      const std::byte* const from = source.codes.bytes();
      std::byte* const to = target.codes.bytes() + column * target_stride;
      for (Index row = first; row < end; ++row) {
        if (bits == 8) {
          to[row] = from[row * source_stride + column];
        } else {
          write_code(to, row, bits, read_code(from + row * source_stride, column, bits));
        }
      }
    }
  }
}

Range range_of_run(const float* values, Index n) { return range_of({values, static_cast<std::size_t>(n)}); }

std::uint32_t random_for(const Format& format, std::uint32_t key, Index column) {
  return format.rounding == CodeRounding::stochastic ? random_byte(key, column) : 0;
}

}  // namespace

Encoded allocate_encoded(const Format& format, Index rows, Index columns) {
  thread_local Recycler for_codes;
  thread_local Recycler for_scales;
  Encoded encoded{.format = format, .rows = rows, .columns = encoded_columns(format, columns)};
  const PartTypes types = part_types(encoded);
  encoded.codes = recycle_part(for_codes, types.codes);
  encoded.block_scales = recycle_part(for_scales, types.block_scales);
  encoded.outer_scales = allocate_part(types.outer_scales);
  encoded.amax = allocate_part(types.outer_scales);
  encoded.zero_points = allocate_part(types.zero_points);
  return encoded;
}

void check_layout(const Encoded& encoded) {
  const PartTypes types = part_types(encoded);
  check_part(encoded, "codes", encoded.codes, types.codes);
  check_part(encoded, "block scales", encoded.block_scales, types.block_scales);
  check_part(encoded, "outer scales", encoded.outer_scales, types.outer_scales);
  check_part(encoded, "zero points", encoded.zero_points, types.zero_points);
}

bool transposes_exactly(const Format& format) {
  if (format.hadamard) return false;
  return !format.is_scaled() || (format.has_blocks() ? format.is_tiled : format.per == Grouping::tensor);
}

Encoded transpose(const Encoded& encoded) {
  const Format& format = encoded.format;
  if (!transposes_exactly(format)) fail("a matrix in {} cannot be transposed exactly", to_string(format));
  Encoded result = allocate_encoded(format, encoded.columns, encoded.rows);
  transpose_codes(encoded, result);
  if (format.has_outer_scale()) {
    result.outer_scales = encoded.outer_scales.clone();
    result.amax = encoded.amax.dtype() == DType::undefined ? Tensor() : encoded.amax.clone();
  }
  if (!format.has_blocks()) {
    if (format.scale_rule == ScaleRule::affine) result.zero_points = encoded.zero_points.clone();
    return result;
  }
  for (Index row = 0; row < encoded.rows; row += format.block) {
    for (Index column = 0; column < encoded.columns; column += format.block) {
      store_band_scale(result, column, row / format.block, load_block_scale(encoded, row, column));
    }
  }
  return result;
}

void check_source_type(const MatrixView& source) {
  if (source.dtype != DType::f32 && source.dtype != DType::bf16 && source.dtype != DType::f16) {
    fail("only float32, bfloat16 and float16 can be encoded, not {}", dtype_name(source.dtype));
  }
}

void check_source(const MatrixView& source, const Encoded& target, const EncodeSettings& settings) {
  const Format& format = target.format;
  check_source_type(source);
  if (source.rows != target.rows || encoded_columns(format, source.columns) != target.columns) {
    fail("a {}x{} matrix does not fit in room for {}x{}", source.rows, source.columns, target.rows,
         target.columns);
  }
  check_layout(target);
  check_part(target, "maxima", target.amax, part_types(target).outer_scales);
  if (!settings.multiplier) return;
  if (!format.has_outer_scale() || format.scale_rule == ScaleRule::affine) {
    fail("a scale can be given only to a symmetric format with a scale for the tensor or the row, not to {}",
         to_string(format));
  }
  if (!(*settings.multiplier > 0) || std::isinf(*settings.multiplier) ||
      std::isinf(1 / *settings.multiplier)) {
    fail("a given scale and its reciprocal must be positive and finite, but it is {}", *settings.multiplier);
  }
}

void read_row(const MatrixView& source, Index row, float* values) {
  for (Index column = 0; column < source.columns; ++column) {
    const Index place = row * source.row_stride + column * source.column_stride;
    if (source.dtype == DType::f32) {
      values[column] = static_cast<const float*>(source.data)[place];
    } else if (source.dtype == DType::bf16) {
      decode_bfloat16(static_cast<const std::uint16_t*>(source.data) + place, values + column, 1);
    } else {
      values[column] = decode_minifloat(kFloat16, static_cast<const std::uint16_t*>(source.data)[place]);
    }
  }
}

GroupScale store_outer_scale(Encoded& target, Index group, Range range, const EncodeSettings& settings) {
  const Format& format = target.format;
  const GroupScale outer = choose_outer_scale(format, range, settings);
  if (!format.has_outer_scale()) return outer;
  target.outer_scales.values<float>()[group] = outer.scale;
  target.amax.values<float>()[group] = peak_of(range);
  if (format.scale_rule == ScaleRule::affine)
    target.zero_points.values<std::int32_t>()[group] = outer.zero_point;
  return outer;
}

void encode_band(const Band& band, const GroupScale& outer, std::uint64_t draw, Encoded& target) {
  const Format& format = target.format;
  std::byte* const codes = target.codes.bytes() + band.first_row * target.row_bytes();
  std::fill_n(codes, band.rows * target.row_bytes(), std::byte{0});
  const Index length = block_length(format, target.columns);
  for (Index begin = 0; begin < target.columns; begin += length) {
    const Index end = std::min(begin + length, target.columns);
    Range range;
    for (Index row = 0; row < band.rows; ++row) {
      range = merge_ranges(range, range_of_run(band.values + row * band.stride + begin, end - begin));
    }
    const GroupScale scale = choose_block_scale(format, range, outer);
    if (format.has_blocks()) store_band_scale(target, band.first_row, begin / length, scale);
    for (Index row = 0; row < band.rows; ++row) {
      const std::uint32_t key = random_key(format.seed, draw, band.first_row + row);
      for (Index column = begin; column < end; ++column) {
        const float value = band.values[row * band.stride + column];
        write_code(codes + row * target.row_bytes(), column, format.element.stored_bits(),
                   encode_element(format, value, scale, random_for(format, key, column)));
      }
    }
  }
}

namespace reference {

void encode_into(const MatrixView& source, Encoded& target, const EncodeSettings& settings) {
  check_source(source, target, settings);
  const Format& format = target.format;
  const Index columns = target.columns;
  std::vector<float> values(target.rows * columns);
  for (Index row = 0; row < target.rows; ++row) {
    read_row(source, row, values.data() + row * columns);
    prepare_row(format, nominal_type(source, settings), values.data() + row * columns, source.columns);
  }
  GroupScale outer;
  if (format.per == Grouping::tensor) outer = store_outer_scale(target, 0, range_of(values), settings);
  for (Index row = 0; row < target.rows; row += format.block_rows()) {
    const Band band{values.data() + row * columns, columns, row,
                    std::min(format.block_rows(), target.rows - row)};
    if (format.per == Grouping::row)
      outer = store_outer_scale(target, row, range_of_run(band.values, columns), settings);
    encode_band(band, outer, settings.draw, target);
  }
}

float decode_row(const Encoded& encoded, Index row, float* values) {
  const Format& format = encoded.format;
  const std::byte* const codes = encoded.codes.bytes() + row * encoded.row_bytes();
  const Index length = block_length(format, encoded.columns);
  for (Index begin = 0; begin < encoded.columns; begin += length) {
    const GroupScale scale = load_block_scale(encoded, row, begin);
    for (Index column = begin; column < std::min(begin + length, encoded.columns); ++column) {
      values[column] = decode_element(format, read_code(codes, column, format.element.stored_bits()), scale);
    }
  }
  return encoded.outer_scale(row);
}

float round_row(const Format& format, const float* x, float* y, Index n) {
  if (x != y) std::copy_n(x, n, y);
  prepare_row(format, DType::f32, y, n);
  const Index columns = encoded_columns(format, n);
  const GroupScale outer = choose_outer_scale(format, range_of_run(y, columns), {});
  const std::uint32_t key = random_key(format.seed, 0, 0);
  const Index length = block_length(format, columns);
  for (Index begin = 0; begin < columns; begin += length) {
    const Index end = std::min(begin + length, columns);
    const GroupScale scale = choose_block_scale(format, range_of_run(y + begin, end - begin), outer);
    for (Index column = begin; column < end; ++column) {
      const std::uint32_t code = encode_element(format, y[column], scale, random_for(format, key, column));
      y[column] = decode_element(format, code, scale);
    }
  }
  return outer.scale;
}

}  // namespace reference
}  // namespace bitwright
