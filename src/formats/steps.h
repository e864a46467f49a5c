// The steps of the reference routine. The tuned encoders share those that are not worth vectorizing, and fall
// back on the rest. All arithmetic is float32, in the order written.
#pragma once

#include "formats/encode.h"
#include "formats/encoded.h"

namespace bitwright {

/// code = round(value * multiplier) + zero_point, and value = (code - zero_point) * scale.
struct GroupScale {
  float multiplier = 1;
  float scale = 1;
  std::int32_t zero_point = 0;
  std::uint8_t byte = 0;  ///< the stored form of a scale that is not a float32
};

/// NaN for a range of NaN.
float peak_of(Range range);
/// The range of both, which is NaN if either is.
Range merge_ranges(Range a, Range b);

/// The scale of a tensor or of a row. It is 1 for a format without one.
GroupScale choose_outer_scale(const Format& format, Range range, const EncodeSettings& settings);
/// A block's multiplier includes the outer one; its scale does not. Without blocks, a whole row is one block
/// whose scale is 1.
GroupScale choose_block_scale(const Format& format, Range range, const GroupScale& outer);
float decode_scale(const Format& format, std::uint8_t byte);

/// Stochastic rounding takes the byte `random_byte(random_key(seed, draw, row), column)`.
std::uint32_t random_key(std::uint64_t seed, std::uint64_t draw, Index row);
inline constexpr std::uint32_t kRandomStep = 0x9E3779B9;
inline constexpr std::uint32_t kRandomFirstFactor = 0x7FEB352D;
inline constexpr std::uint32_t kRandomSecondFactor = 0x846CA68B;
std::uint32_t random_byte(std::uint32_t key, Index column);

/// A bit for each row of the Hadamard matrix, row 0 in the lowest: set if the row is negated.
inline constexpr std::uint32_t kHadamardSigns = 0b1101'0111'1110'1000;

/// What comes before the scales are chosen, in place: padding and rotation, then a packer's first stage.
void prepare_row(const Format& format, DType nominal, float* values, Index n);

/// What one step of an integer element is worth.
float integer_unit(const Format& format);

std::uint32_t encode_element(const Format& format, float value, const GroupScale& block,
                             std::uint32_t random);
/// The element times its block scale.
float decode_element(const Format& format, std::uint32_t code, const GroupScale& block);

/// Codes in a row's stream of bits. `write_code` needs zeros in the code's place.
std::uint32_t read_code(const std::byte* row, Index column, int bits);
void write_code(std::byte* row, Index column, int bits, std::uint32_t code);

void check_source_type(const MatrixView& source);
/// Throws unless `target` was made for this source and the settings suit its format.
void check_source(const MatrixView& source, const Encoded& target, const EncodeSettings& settings);
inline DType nominal_type(const MatrixView& source, const EncodeSettings& settings) {
  return settings.nominal == DType::undefined ? source.dtype : settings.nominal;
}
void read_row(const MatrixView& source, Index row, float* values);

/// Chooses and stores the outer scale of the tensor (`group` 0) or of a row.
GroupScale store_outer_scale(Encoded& target, Index group, Range range, const EncodeSettings& settings);

/// The prepared values of the rows that share their block scales: one row, or those of a tile.
struct Band {
  const float* values;
  Index stride;
  Index first_row;
  Index rows;
};

/// Writes the band's codes and block scales.
void encode_band(const Band& band, const GroupScale& outer, std::uint64_t draw, Encoded& target);

}  // namespace bitwright
