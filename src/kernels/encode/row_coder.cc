#include "kernels/encode/row_coder.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/vector/vector.h"

namespace bitwright {
namespace {

bool is_cast(const Format& format) {
  const Minifloat& type = format.element.minifloat;
  return !format.is_scaled() && format.rounding == CodeRounding::nearest &&
         (format.element.bits > 16 || type == kFloat16 || type == kBfloat16);
}

void round_to_type(const ChunkKernels& kernels, const Minifloat& type, const float* x, float* y, Index n) {
  if (type == kFloat32) {
    if (x != y) std::copy_n(x, n, y);
  } else if (type == kFloat16) {
    std::uint16_t codes[kChunk];
    for (Index first = 0; first < n; first += kChunk) {
      const Index length = std::min(kChunk, n - first);
      kernels.narrow(x + first, DType::f16, codes, length);
      kernels.widen({codes, DType::f16, 1, length}, y + first, 0);
    }
  } else {
    kernels.round_mantissa(x, type.mantissa_bits, y, n);
  }
}

// The reference's `round_row`, for values that have had their rotation.
float round_rotated(Format format, const float* x, float* y, Index n) {
  format.hadamard = false;
  return reference::round_row(format, x, y, n);
}

void set_scale(ChunkScales& scales, Index block, const GroupScale& scale) {
  scales.multipliers[block] = scale.multiplier;
  scales.scales[block] = scale.scale;
  scales.zero_points[block] = scale.zero_point;
}

// `block_scale_row`, which divides, only where it is needed.
Index scale_row(const Encoded& encoded, Index row) {
  return encoded.format.is_tiled ? encoded.block_scale_row(row) : row;
}

// Whether `ChunkKernels::choose_scales` knows the rule.
bool has_vectorized_scales(const Format& format) {
  if (!format.element.is_integer() || format.has_byte_scales()) return true;
  return format.scale_rule == ScaleRule::symmetric && format.scale_type == ScaleType::f32 &&
         format.scale_fit == ScaleFit::usual;
}

// Stores the scales of the blocks from `first_block`, in each row of scales that the band has.
void store_scales(const ChunkScales& scales, Index first_row, Index first_block, Index blocks,
                  Encoded& target) {
  const Format& format = target.format;
  const Index end = scale_row(target, first_row + format.block_rows());
  for (Index row = scale_row(target, first_row); row < end; ++row) {
    const Index place = row * target.block_scales.shape()[1] + first_block;
    if (format.has_byte_scales()) {
      std::memcpy(target.block_scales.bytes() + place, scales.bytes, blocks);
    } else {
      std::copy_n(scales.scales, blocks, &target.block_scales.values<float>()[place]);
    }
    if (format.scale_rule == ScaleRule::affine) {
      std::copy_n(scales.zero_points, blocks, &target.zero_points.values<std::int32_t>()[place]);
    }
  }
}

}  // namespace

RowCoder::RowCoder(const Format& format, Isa isa)
    : format_(format), isa_(isa), kernels_(chunk_kernels(isa)), is_cast_(is_cast(format)) {
  if (Coding::serves(format)) coding_.emplace(format);
}

void RowCoder::prepare(DType nominal, float* values, Index n) const {
  const Index columns = encoded_columns(format_, n);
  if (format_.hadamard) {
    std::fill(values + n, values + columns, 0.0F);
    kernels_.rotate(values, columns);
    if (nominal == DType::bf16) round_to_type(kernels_, kBfloat16, values, values, columns);
    if (nominal == DType::f16) round_to_type(kernels_, kFloat16, values, values, columns);
  }
  if (format_.packer > Packer::host || is_host_bf16()) apply_packer(values, values, columns);
}

void RowCoder::apply_packer(const float* x, float* y, Index n) const {
  if (format_.packer == Packer::host) {
    std::transform(x, x + n, y, [](float value) { return std::isnan(value) ? NAN : value; });
    return;
  }
  const bool is_from_16 = format_.packer == Packer::dev16 || format_.packer == Packer::dev16_precise;
  if (is_from_16) round_to_type(kernels_, kBfloat16, x, y, n);
  kernels_.pack_first_stage(format_, is_from_16 ? y : x, y, n);
}

Range RowCoder::range(const float* x, Index n) const {
  if (format_.scale_rule == ScaleRule::affine || format_.scale_fit == ScaleFit::signed_peak) {
    return vector_kernels(isa_).range(x, n);
  }
  const float peak = kernels_.peak(x, n);
  return std::isnan(peak) ? Range{NAN, NAN} : Range{-peak, peak};
}

void RowCoder::cast(const float* x, std::byte* codes, Index n) const {
  const Minifloat& type = format_.element.minifloat;
  if (format_.element.bits > 16) return round_to_type(kernels_, type, x, reinterpret_cast<float*>(codes), n);
  kernels_.narrow(x, type == kFloat16 ? DType::f16 : DType::bf16, reinterpret_cast<std::uint16_t*>(codes), n);
}

// Returns false if a value is not finite. Without blocks, the outer range has said that none is.
bool RowCoder::choose_scales(const Chunk& chunk, const GroupScale& outer, ChunkScales& scales) const {
  if (!format_.has_blocks()) {
    set_scale(scales, 0, choose_block_scale(format_, {}, outer));
    return true;
  }
  const Index blocks = coding_->blocks_in(chunk.columns);
  if (has_vectorized_scales(format_)) {
    if (format_.element.is_integer()) std::fill_n(scales.zero_points, blocks, middle_code(format_.element));
    return kernels_.choose_scales(*coding_, chunk, outer.multiplier, scales);
  }
  for (Index block = 0; block < blocks; ++block) {
    const Index begin = block * format_.block;
    const Index length = std::min(format_.block, chunk.columns - begin);
    Range whole;
    for (Index row = 0; row < chunk.rows; ++row) {
      whole = merge_ranges(whole, range(chunk.values + row * chunk.stride + begin, length));
    }
    if (!std::isfinite(peak_of(whole))) return false;
    set_scale(scales, block, choose_block_scale(format_, whole, outer));
  }
  return true;
}

// Short rows that follow one another in memory, and end with a block, can fill chunks together.
bool RowCoder::joins_rows(const Band& rows, Index columns) const {
  const bool is_by_row = format_.has_outer_scale() && format_.per == Grouping::row;
  return rows.stride == columns && columns % std::max<Index>(format_.block, 8) == 0 && !is_by_row &&
         !format_.is_tiled && format_.rounding == CodeRounding::nearest;
}

// Returns false if it needs the reference's help. `length` is that of a row, or of several that are joined.
bool RowCoder::encode_chunks(const Band& band, Index length, const MeasuredScale& outer, std::uint64_t draw,
                             Encoded& target) const {
  if (!coding_ || (!format_.has_blocks() && !std::isfinite(peak_of(outer.range)))) return false;
  const int bits = format_.element.bits;
  const bool is_random = format_.rounding == CodeRounding::stochastic;
  ChunkScales scales;
  alignas(64) std::uint8_t unpacked[kChunk];
  for (Index first = 0; first < length; first += kChunk) {
    const Index n = std::min(kChunk, length - first);
    if (!choose_scales({band.values + first, n, band.rows, band.stride}, outer.scale, scales)) return false;
    if (format_.has_blocks()) {
      store_scales(scales, band.first_row, first >> coding_->block_shift, coding_->blocks_in(n), target);
    }
    for (Index i = 0; i < band.rows; ++i) {
      const Index row = band.first_row + i;
      auto* const codes =
          reinterpret_cast<std::uint8_t*>(target.codes.bytes()) + row * target.row_bytes() + first / 8 * bits;
      const std::uint32_t key = is_random ? random_key(format_.seed, draw, row) + first * kRandomStep : 0;
      kernels_.encode(*coding_, band.values + i * band.stride + first, scales, key,
                      bits < 8 ? unpacked : codes, n);
      if (bits < 8) kernels_.pack(unpacked, bits, codes, n);
    }
  }
  return true;
}

void RowCoder::encode(const Band& rows, const MeasuredScale& tensor, const EncodeSettings& settings,
                      Encoded& target) const {
  const Index columns = target.columns;
  if (joins_rows(rows, columns) && encode_chunks({rows.values, 0, rows.first_row, 1}, rows.rows * columns,
                                                 tensor, settings.draw, target)) {
    return;
  }
  for (Index i = 0; i < rows.rows; i += format_.block_rows()) {
    const Band band{rows.values + i * rows.stride, rows.stride, rows.first_row + i,
                    std::min(format_.block_rows(), rows.rows - i)};
    MeasuredScale outer = tensor;
    if (format_.has_outer_scale() && format_.per == Grouping::row) {
      outer.range = range(band.values, columns);
      outer.scale = store_outer_scale(target, band.first_row, outer.range, settings);
    }
    if (is_cast_) {
      cast(band.values, target.codes.bytes() + band.first_row * target.row_bytes(), columns);
    } else if (!encode_chunks(band, columns, outer, settings.draw, target)) {
      encode_band(band, outer.scale, settings.draw, target);
    }
  }
}

// Fills in the scales and zero points of `n` columns from `first`.
void RowCoder::load_scales(const Encoded& encoded, Index row, Index first, Index n,
                           ChunkScales& scales) const {
  const Index blocks = coding_->blocks_in(n);
  Index place = format_.per == Grouping::row ? row : 0;
  scales.scales[0] = 1;
  if (format_.has_blocks()) {
    place = scale_row(encoded, row) * encoded.block_scales.shape()[1] + (first >> coding_->block_shift);
    if (format_.has_byte_scales()) {
      kernels_.decode_scales(*coding_, &encoded.block_scales.values<std::uint8_t>()[place], blocks, scales);
    } else {
      std::copy_n(&encoded.block_scales.values<float>()[place], blocks, scales.scales);
    }
  }
  if (format_.scale_rule == ScaleRule::affine) {
    std::copy_n(&encoded.zero_points.values<std::int32_t>()[place], blocks, scales.zero_points);
  } else if (format_.element.is_integer()) {
    std::fill_n(scales.zero_points, blocks, middle_code(format_.element));
  }
}

void RowCoder::decode_chunks(const Encoded& encoded, Index row, float* values) const {
  const int bits = format_.element.bits;
  const auto* const codes =
      reinterpret_cast<const std::uint8_t*>(encoded.codes.bytes()) + row * encoded.row_bytes();
  ChunkScales scales;
  alignas(64) std::uint8_t unpacked[kChunk];
  for (Index first = 0; first < encoded.columns; first += kChunk) {
    const Index n = std::min(kChunk, encoded.columns - first);
    const std::uint8_t* const packed = codes + first / 8 * bits;
    load_scales(encoded, row, first, n, scales);
    if (bits < 8) kernels_.unpack(packed, bits, unpacked, n);
    kernels_.decode(*coding_, bits < 8 ? unpacked : packed, scales, values + first, n);
  }
}

float RowCoder::decode(const Encoded& encoded, Index row, float* values) const {
  const std::byte* const codes = encoded.codes.bytes() + row * encoded.row_bytes();
  if (coding_) {
    decode_chunks(encoded, row, values);
  } else if (!is_cast_) {
    reference::decode_row(encoded, row, values);
  } else if (format_.element.bits > 16) {
    std::copy_n(codes, encoded.row_bytes(), reinterpret_cast<std::byte*>(values));
  } else {
    const DType dtype = format_.element.minifloat == kFloat16 ? DType::f16 : DType::bf16;
    kernels_.widen({codes, dtype, 1, encoded.columns, encoded.columns}, values, 0);
  }
  return encoded.outer_scale(row);
}

float RowCoder::round_chunks(const float* x, float* y, Index n) const {
  const Range whole = format_.has_outer_scale() ? range(x, n) : Range{};
  if (!std::isfinite(peak_of(whole))) return round_rotated(format_, x, y, n);
  const GroupScale outer = choose_outer_scale(format_, whole, {});
  ChunkScales scales;
  for (Index first = 0; first < n; first += kChunk) {
    const Index length = std::min(kChunk, n - first);
    if (choose_scales({x + first, length}, outer, scales)) {
      kernels_.round(*coding_, x + first, scales, y + first, length);
    } else {
      round_rotated(format_, x + first, y + first, length);  // with no outer scale, it stands alone
    }
  }
  return outer.scale;
}

float RowCoder::round(const float* x, float* y, Index n) const {
  if (!(is_cast_ || coding_) || format_.rounding == CodeRounding::stochastic) {
    return reference::round_row(format_, x, y, n);
  }
  if (format_.hadamard) {
    if (x != y) std::copy_n(x, n, y);
    prepare(DType::f32, y, n);
    n = encoded_columns(format_, n);
  } else if (prepares()) {
    apply_packer(x, y, n);
  }
  if (prepares()) x = y;
  if (coding_) return round_chunks(x, y, n);
  round_to_type(kernels_, format_.element.minifloat, x, y, n);
  return 1;
}

}  // namespace bitwright
