// Floating-point types narrower than float32. One plain routine serves every record; the loops for float16
// and bfloat16 equal it bit for bit.
#pragma once

#include <cstdint>

#include "base/shape.h"

namespace bitwright {

/// Which codes do not stand for finite numbers.
enum class SpecialValues : std::uint8_t {
  ieee,               ///< the top exponent holds the infinities and NaN
  nan_at_top,         ///< no infinity; NaN has every exponent and mantissa bit set
  nan_at_minus_zero,  ///< no infinity and one zero
  none,               ///< every code is finite
};

/// A sign bit, then the exponent, then the mantissa, with subnormals.
struct Minifloat {
  int exponent_bits;
  int mantissa_bits;
  int bias;
  SpecialValues specials;

  bool operator==(const Minifloat&) const = default;
};

inline constexpr Minifloat kFloat32{8, 23, 127, SpecialValues::ieee};
inline constexpr Minifloat kTensorFloat32{8, 10, 127, SpecialValues::ieee};
inline constexpr Minifloat kFloat16{5, 10, 15, SpecialValues::ieee};
inline constexpr Minifloat kBfloat16{8, 7, 127, SpecialValues::ieee};
inline constexpr Minifloat kE5m2{5, 2, 15, SpecialValues::ieee};
inline constexpr Minifloat kE5m2Fnuz{5, 2, 16, SpecialValues::nan_at_minus_zero};
inline constexpr Minifloat kE4m3{4, 3, 7, SpecialValues::nan_at_top};
inline constexpr Minifloat kE4m3Fnuz{4, 3, 8, SpecialValues::nan_at_minus_zero};
inline constexpr Minifloat kE3m2{3, 2, 3, SpecialValues::none};
inline constexpr Minifloat kE2m3{2, 3, 1, SpecialValues::none};
inline constexpr Minifloat kE2m1{2, 1, 1, SpecialValues::none};

/// The record for an element type, or null if it has none. float8_e8m0 has none: it has no sign and no zero.
const Minifloat* minifloat_of(DType dtype);

/// Rounds to nearest, with ties to even. Beyond the largest finite value, `saturate` gives that value;
/// otherwise the result is infinity or, failing that, NaN. A type with neither always saturates, and takes
/// NaN to a zero.
std::uint32_t encode_minifloat(const Minifloat& type, double value, bool saturate);
float decode_minifloat(const Minifloat& type, std::uint32_t code);
float largest_finite(const Minifloat& type);

/// These do not saturate.
void encode_float16(const float* values, std::uint16_t* codes, Index n);
void encode_bfloat16(const float* values, std::uint16_t* codes, Index n);
void decode_float16(const std::uint16_t* codes, float* values, Index n);
void decode_bfloat16(const std::uint16_t* codes, float* values, Index n);

/// How a magnitude becomes a power of two. `nearest` takes ties up.
enum class PowerRounding : std::uint8_t { up, down, nearest };

/// float8_e8m0: code c is 2^(c - 127), and 255 is NaN. The sign is dropped. A magnitude outside the range
/// gives the nearer end if `saturate`, and otherwise NaN.
std::uint8_t encode_e8m0(double value, PowerRounding rounding, bool saturate);
float decode_e8m0(std::uint8_t code);

}  // namespace bitwright
