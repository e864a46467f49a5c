#include "formats/minifloat.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace bitwright {
namespace {

constexpr float kQuietNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr std::uint32_t kFloatInfinityBits = 0x7F800000;
constexpr int kE8m0Bias = 127;
constexpr std::uint8_t kE8m0Nan = 255;

std::uint32_t sign_bit(const Minifloat& type) { return 1U << (type.exponent_bits + type.mantissa_bits); }

std::uint32_t largest_finite_code(const Minifloat& type) {
  const std::uint32_t all_set = sign_bit(type) - 1;
  if (type.specials == SpecialValues::ieee) return all_set - (1U << type.mantissa_bits);
  return type.specials == SpecialValues::nan_at_top ? all_set - 1 : all_set;
}

std::uint32_t nan_code(const Minifloat& type, std::uint32_t sign) {
  const std::uint32_t beyond = largest_finite_code(type) + 1;
  if (type.specials == SpecialValues::ieee) return sign | beyond | 1U << (type.mantissa_bits - 1);
  if (type.specials == SpecialValues::nan_at_top) return sign | beyond;
  return type.specials == SpecialValues::none ? sign ^ sign_bit(type) : sign_bit(type);
}

// For an exponent from -1022 to 1023. It costs a tenth of what std::ldexp does.
double exact_power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}

// Codes rise with magnitude, so a mantissa that rounds up to 2 carries into the exponent by itself.
std::uint32_t unbounded_code(const Minifloat& type, double magnitude) {
  const int least_exponent = 1 - type.bias;
  const int exponent = magnitude == 0 ? least_exponent : std::max(std::ilogb(magnitude), least_exponent);
  const double steps = std::nearbyint(std::ldexp(magnitude, type.mantissa_bits - exponent));
  return (static_cast<std::uint32_t>(exponent - least_exponent) << type.mantissa_bits) +
         static_cast<std::uint32_t>(steps);
}

// A choice without a branch, so that the loops below are vectorized.
std::uint32_t select(bool condition, std::uint32_t yes, std::uint32_t no) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

// Drops the low bits, to nearest with ties to even.
std::uint32_t round_off(std::uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

}  // namespace

const Minifloat* minifloat_of(DType dtype) {
  switch (dtype) {
    case DType::f16:
      return &kFloat16;
    case DType::bf16:
      return &kBfloat16;
    case DType::f8e4m3fn:
      return &kE4m3;
    case DType::f8e4m3fnuz:
      return &kE4m3Fnuz;
    case DType::f8e5m2:
      return &kE5m2;
    case DType::f8e5m2fnuz:
      return &kE5m2Fnuz;
    case DType::f4e2m1:
      return &kE2m1;
    default:
      return nullptr;
  }
}

std::uint32_t encode_minifloat(const Minifloat& type, double value, bool saturate) {
  const std::uint32_t sign = std::signbit(value) ? sign_bit(type) : 0;
  if (std::isnan(value)) return nan_code(type, sign);
  const std::uint32_t largest = largest_finite_code(type);
  const std::uint32_t code = std::isinf(value) ? largest + 1 : unbounded_code(type, std::abs(value));
  if (code == 0 && type.specials == SpecialValues::nan_at_minus_zero) return 0;
  if (code <= largest) return sign | code;
  if (saturate || type.specials == SpecialValues::none) return sign | largest;
  return type.specials == SpecialValues::ieee ? sign | (largest + 1) : nan_code(type, sign);
}

float decode_minifloat(const Minifloat& type, std::uint32_t code) {
  if (type.specials == SpecialValues::nan_at_minus_zero && code == sign_bit(type)) return kQuietNan;
  const float sign = (code & sign_bit(type)) != 0 ? -1.0F : 1.0F;
  const std::uint32_t magnitude = code & (sign_bit(type) - 1);
  const std::uint32_t largest = largest_finite_code(type);
  if (magnitude > largest) {
    const bool is_infinite = type.specials == SpecialValues::ieee && magnitude == largest + 1;
    return std::copysign(is_infinite ? kInfinity : kQuietNan, sign);
  }
  const int exponent = std::max(static_cast<int>(magnitude >> type.mantissa_bits), 1);
  const std::uint32_t steps = magnitude - (static_cast<std::uint32_t>(exponent - 1) << type.mantissa_bits);
  return sign * static_cast<float>(steps * exact_power_of_two(exponent - type.bias - type.mantissa_bits));
}

float largest_finite(const Minifloat& type) { return decode_minifloat(type, largest_finite_code(type)); }

void encode_float16(const float* values, std::uint16_t* codes, Index n) {
  constexpr std::uint32_t kRebias = (127 - 15) << 23;
  for (Index i = 0; i < n; ++i) {
    const auto bits = std::bit_cast<std::uint32_t>(values[i]);
    const auto magnitude = static_cast<std::int32_t>(bits & 0x7FFFFFFF);
    // Floats from 0.5 to 1 are spaced as float16's subnormals are, so the addition rounds for us.
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::abs(values[i]) + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
    std::uint32_t code = round_off(magnitude - kRebias, 13);
    code = select(magnitude < std::bit_cast<std::int32_t>(0x1p-14F), subnormal, code);
    code = select(magnitude >= std::bit_cast<std::int32_t>(0x1p16F), 0x7C00, code);
    code = select(magnitude > std::bit_cast<std::int32_t>(kInfinity), 0x7E00, code);
    codes[i] = static_cast<std::uint16_t>(code | (bits >> 16 & 0x8000));
  }
}

void encode_bfloat16(const float* values, std::uint16_t* codes, Index n) {
  for (Index i = 0; i < n; ++i) {
    const auto bits = std::bit_cast<std::uint32_t>(values[i]);
    const bool is_nan = (bits & 0x7FFFFFFF) > kFloatInfinityBits;
    codes[i] =
        static_cast<std::uint16_t>(select(is_nan, (bits >> 16 & 0x8000) | 0x7FC0, round_off(bits, 16)));
  }
}

void decode_float16(const std::uint16_t* codes, float* values, Index n) {
  constexpr std::uint32_t kRebias = (127 - 15) << 23;
  for (Index i = 0; i < n; ++i) {
    const std::int32_t magnitude = codes[i] & 0x7FFF;
    const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    std::uint32_t bits = (static_cast<std::uint32_t>(magnitude) << 13) + kRebias;
    bits = select(magnitude < 0x0400, subnormal, bits);
    bits = select(magnitude >= 0x7C00, bits | kFloatInfinityBits, bits);
    values[i] = std::bit_cast<float>(bits | (codes[i] & 0x8000U) << 16);
  }
}

void decode_bfloat16(const std::uint16_t* codes, float* values, Index n) {
  for (Index i = 0; i < n; ++i) values[i] = std::bit_cast<float>(static_cast<std::uint32_t>(codes[i]) << 16);
}

std::uint8_t encode_e8m0(double value, PowerRounding rounding, bool saturate) {
  if (std::isnan(value)) return kE8m0Nan;
  const double magnitude = std::clamp(std::abs(value), 0x1p-127, 0x1p127);
  if (!saturate && magnitude != std::abs(value)) return kE8m0Nan;
  const int exponent = std::ilogb(magnitude);
  const double fraction = std::ldexp(magnitude, -exponent);
  const bool goes_up =
      rounding == PowerRounding::up ? fraction > 1 : rounding == PowerRounding::nearest && fraction >= 1.5;
  return static_cast<std::uint8_t>(exponent + kE8m0Bias + (goes_up ? 1 : 0));
}

float decode_e8m0(std::uint8_t code) {
  return code == kE8m0Nan ? kQuietNan : std::ldexp(1.0F, code - kE8m0Bias);
}

}  // namespace bitwright
