// From a value to its code and back, and what is done to values beforehand.
#include <algorithm>
#include <bit>
#include <cmath>

#include "formats/steps.h"

namespace bitwright {
namespace {

constexpr std::uint32_t kSignBit = 0x80000000;
constexpr std::uint32_t kExponentBits = 0x7F800000;
constexpr std::uint32_t kFractionBits = 0x007FFFFF;

// Adds random / 256 of the gap between neighbouring codes to the magnitude, and rounds toward zero.
float round_at_random(float value, float gap, std::uint32_t random) {
  const float raised = std::fma(static_cast<float>(random) / 256, gap, std::abs(value));
  return std::copysign(std::floor(raised / gap) * gap, value);
}

std::uint32_t float_code(const Format& format, float value, std::uint32_t random) {
  const Minifloat& type = format.element.minifloat;
  if (format.is_f32()) return std::bit_cast<std::uint32_t>(value);
  if (format.is_scaled() && std::isnan(value))
    return type.specials == SpecialValues::none ? 0 : encode_minifloat(type, NAN, true);
  if (format.rounding == CodeRounding::stochastic && std::isfinite(value) && value != 0) {
    const int exponent = std::max(std::ilogb(value), 1 - type.bias);
    value = round_at_random(value, std::ldexp(1.0F, exponent - type.mantissa_bits), random);
  }
  const std::uint32_t code = encode_minifloat(type, value, format.is_scaled() || format.element.bits <= 8);
  return format.element.bits > 16 ? code << (32 - format.element.bits) : code;
}

std::uint32_t integer_code(const Format& format, float value, std::int32_t zero_point, std::uint32_t random) {
  value /= integer_unit(format);
  if (format.rounding == CodeRounding::stochastic) value = round_at_random(value, 1, random);
  const std::int32_t code = encode(value, {1, zero_point}, code_range(format));
  return static_cast<std::uint32_t>(code) & ((1U << format.element.bits) - 1);
}

// The host drops the bits that aligning to the block's exponent shifts out, and only then rounds to even.
std::uint32_t host_magnitude(std::uint32_t significand, int shift, int bits) {
  const std::uint32_t aligned = shift < 24 ? significand >> shift : 0;
  const int dropped = 24 - bits;
  return std::min((aligned + (1U << (dropped - 1)) - 1 + (aligned >> dropped & 1)) >> dropped,
                  (1U << bits) - 1);
}

// The device rounds a bfloat16 to 7 bits, with ties away from zero, and truncates those to any fewer.
std::uint32_t device_magnitude(std::uint32_t significand, int shift, int bits) {
  const std::uint32_t doubled = shift < 8 ? significand >> (16 + shift) : 0;
  return std::min((doubled + 1) / 2, 127U) >> (7 - bits);
}

std::uint32_t block_float_code(const Format& format, float value, int block_exponent) {
  const auto pattern = std::bit_cast<std::uint32_t>(value);
  if ((pattern & kExponentBits) == 0) return 0;
  const int bits = format.element.bits - 1;
  const int shift = block_exponent - static_cast<int>((pattern & kExponentBits) >> 23);
  const std::uint32_t significand = (pattern & kFractionBits) + (1U << 23);
  const std::uint32_t magnitude = format.packer == Packer::host ? host_magnitude(significand, shift, bits)
                                                                : device_magnitude(significand, shift, bits);
  return magnitude == 0 ? 0 : magnitude | (pattern >> 31) << bits;
}

// As the device's unpacker: the exponent wraps around, and a sign without a magnitude is minus infinity.
float block_float_value(std::uint32_t code, int bits, int block_exponent) {
  const std::uint32_t sign = (code >> bits) << 31;
  const std::uint32_t magnitude = code & ((1U << bits) - 1);
  if (magnitude == 0) return std::bit_cast<float>(sign != 0 ? sign | kExponentBits : 0);
  const auto width = static_cast<int>(std::bit_width(magnitude));
  const auto exponent = static_cast<std::uint32_t>(block_exponent - (bits - width)) & 0xFF;
  return std::bit_cast<float>(sign | exponent << 23 | (magnitude << (24 - width) & kFractionBits));
}

float round_to_type(float value, const Minifloat& type) {
  return decode_minifloat(type, encode_minifloat(type, value, false));
}

// The bfloat16 that the device's packer makes first, as a float32's bits.
std::uint32_t device_pattern(const Format& format, float value) {
  const bool is_from_16 = format.packer == Packer::dev16 || format.packer == Packer::dev16_precise;
  const bool is_default_path = format.packer == Packer::dev32 || format.packer == Packer::dev16;
  const auto flush = [](std::uint32_t bits) { return (bits & kExponentBits) == 0 ? 0 : bits; };
  auto bits = std::bit_cast<std::uint32_t>(is_from_16 ? round_to_type(value, kBfloat16) : value);
  const bool keeps_nan = format.has_blocks() && format.packer == Packer::dev32_precise;
  if (std::isnan(value) && !keeps_nan) bits &= kSignBit | kExponentBits;
  if (is_from_16) bits = flush(bits);
  if (!format.has_blocks()) bits += 0x8000;
  if (format.has_blocks() && is_default_path) bits += bits & 0x10000;
  return flush(bits & 0xFFFF0000);
}

// Multiplies a run of 16 by the Hadamard matrix, whose entry (i, j) is (-1)^popcount(i & j).
void hadamard_butterflies(float* run) {
  for (int distance = 1; distance < 16; distance *= 2) {
    for (int i = 0; i < 16; ++i) {
      if ((i & distance) != 0) continue;
      const float sum = run[i] + run[i + distance];
      run[i + distance] = run[i] - run[i + distance];
      run[i] = sum;
    }
  }
}

float hadamard_sign(Index position) { return (kHadamardSigns >> position % 16 & 1) != 0 ? -1.0F : 1.0F; }

std::uint64_t mix_bits(std::uint64_t bits) {  // SplitMix64's
  bits += 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

}  // namespace

void rotate_row(float* values, Index n) {
  for (Index i = 0; i < n; ++i) values[i] *= hadamard_sign(i) / 4;
  for (Index i = 0; i < n; i += 16) hadamard_butterflies(values + i);
}

void unrotate_row(float* values, Index n) {
  for (Index i = 0; i < n; ++i) values[i] /= 4;
  for (Index i = 0; i < n; i += 16) hadamard_butterflies(values + i);
  for (Index i = 0; i < n; ++i) values[i] *= hadamard_sign(i);
}

void prepare_row(const Format& format, DType nominal, float* values, Index n) {
  const std::span row(values, encoded_columns(format, n));
  if (format.hadamard) {
    std::ranges::fill(row.subspan(n), 0.0F);
    rotate_row(values, std::ssize(row));
    const Minifloat* const type = minifloat_of(nominal);
    for (float& value : row) {
      if (type != nullptr) value = round_to_type(value, *type);
      if (std::isnan(value)) value = NAN;  // arithmetic leaves a NaN's sign to the compiler
    }
  }
  if (format.packer > Packer::host) {
    for (float& value : row) value = std::bit_cast<float>(device_pattern(format, value));
  } else if (format.packer == Packer::host && !format.has_blocks()) {
    for (float& value : row) value = std::isnan(value) ? NAN : value;
  }
}

std::uint32_t random_key(std::uint64_t seed, std::uint64_t draw, Index row) {
  return static_cast<std::uint32_t>(
      mix_bits(mix_bits(mix_bits(seed) + draw) + static_cast<std::uint64_t>(row)));
}

std::uint32_t random_byte(std::uint32_t key, Index column) {
  std::uint32_t bits = key + static_cast<std::uint32_t>(column) * kRandomStep;
  bits = (bits ^ bits >> 16) * kRandomFirstFactor;
  bits = (bits ^ bits >> 15) * kRandomSecondFactor;
  return bits >> 24;
}

float integer_unit(const Format& format) {
  return format.scale_type == ScaleType::e8m0 ? 4 / static_cast<float>(1 << format.element.bits) : 1;
}

std::uint32_t encode_element(const Format& format, float value, const GroupScale& block,
                             std::uint32_t random) {
  if (format.scale_type == ScaleType::shared_exponent) return block_float_code(format, value, block.byte);
  if (format.scale_type == ScaleType::e4m3 && value == 0) value = 0;  // NVFP4 drops the sign of an exact zero
  const float scaled = format.is_scaled() ? value * block.multiplier : value;
  return format.element.is_float() ? float_code(format, scaled, random)
                                   : integer_code(format, scaled, block.zero_point, random);
}

float decode_element(const Format& format, std::uint32_t code, const GroupScale& block) {
  const Element& element = format.element;
  if (element.bits > 16) return std::bit_cast<float>(code);
  if (element.is_float()) return decode_minifloat(element.minifloat, code) * block.scale;
  if (!element.is_integer()) return block_float_value(code, element.bits - 1, block.byte);
  const bool is_negative = element.kind == Element::Kind::signed_integer && code >> (element.bits - 1) != 0;
  const std::int32_t integer = static_cast<std::int32_t>(code) - (is_negative ? 1 << element.bits : 0);
  return static_cast<float>(integer - block.zero_point) * integer_unit(format) * block.scale;
}

std::uint32_t read_code(const std::byte* row, Index column, int bits) {
  const Index start = column * bits;
  std::uint64_t window = 0;
  for (Index i = ceil_div(start + bits, 8) - 1; i >= start / 8; --i) {
    window = window << 8 | std::to_integer<std::uint64_t>(row[i]);
  }
  return static_cast<std::uint32_t>(window >> start % 8 & ((std::uint64_t{1} << bits) - 1));
}

void write_code(std::byte* row, Index column, int bits, std::uint32_t code) {
  const Index start = column * bits;
  std::uint64_t window = std::uint64_t{code} << start % 8;
  for (Index i = start / 8; window != 0; ++i, window >>= 8) row[i] |= static_cast<std::byte>(window);
}

}  // namespace bitwright
