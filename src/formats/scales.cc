// From a group's range to its scale.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "formats/steps.h"

namespace bitwright {
namespace {

constexpr float kGreatestFloat = std::numeric_limits<float>::max();
constexpr float kNanScale = std::numeric_limits<float>::quiet_NaN();
constexpr float kGreatestE4m3 = 448;

int exponent_field(float value) { return static_cast<int>(std::bit_cast<std::uint32_t>(value) >> 23 & 0xFF); }

// A float32 scale, or a power of two. Floats follow Transformer Engine, which derives it from the multiplier.
GroupScale float_scale(const Format& format, Range range) {
  if (format.element.is_integer()) {
    const Scaling scaling = choose_scaling(format, range);
    return {1 / scaling.scale, scaling.scale, scaling.zero_point};
  }
  if (!std::isfinite(peak_of(range))) return {kNanScale, kNanScale};
  const float peak = std::max(peak_of(range), format.amax_epsilon);
  if (peak == 0) return {};
  float multiplier =
      std::clamp(largest_element(format) / peak, std::numeric_limits<float>::min(), kGreatestFloat);
  if (format.scale_type == ScaleType::power_of_two) multiplier = std::ldexp(1.0F, std::ilogb(multiplier));
  return {multiplier, 1 / multiplier};
}

GroupScale two_level_outer_scale(const Format& format, float peak) {
  if (!std::isfinite(peak)) return {1, kNanScale};
  const float top = kGreatestE4m3 * largest_element(format);
  if (top / peak <= kGreatestFloat) return {top / peak, peak / top};
  // So small a peak cannot be brought up to the top, and its scale must say so.
  return {kGreatestFloat, peak == 0 ? 0 : 1 / kGreatestFloat};
}

GroupScale e4m3_scale(const Format& format, float peak, const GroupScale& outer) {
  const float wanted = peak * (outer.multiplier * (1 / largest_element(format)));
  const auto byte = static_cast<std::uint8_t>(encode_minifloat(kE4m3, std::abs(wanted), true));
  const float scale = decode_minifloat(kE4m3, byte);
  const float multiplier = std::clamp(1 / (scale * (1 / outer.multiplier)),
                                      std::numeric_limits<float>::denorm_min(), kGreatestFloat);
  return {multiplier, scale, middle_code(format.element), byte};
}

std::uint8_t e8m0_byte(const Format& format, float peak) {
  // A float element carries an infinity through the greatest scale. An integer would come back finite.
  if (std::isnan(peak) || (std::isinf(peak) && !format.element.is_float())) return 255;
  if (std::isinf(peak)) return 254;
  const float largest = largest_element(format);
  if (format.scale_fit == ScaleFit::ceil) return encode_e8m0(peak * (1 / largest), PowerRounding::up, true);
  return static_cast<std::uint8_t>(std::clamp(exponent_field(peak) - std::ilogb(largest), 0, 254));
}

}  // namespace

float peak_of(Range range) {
  return std::isnan(range.low) ? NAN : std::max(std::abs(range.low), std::abs(range.high));
}

Range merge_ranges(Range a, Range b) {
  if (std::isnan(a.low)) return a;
  if (std::isnan(b.low)) return b;
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

GroupScale choose_outer_scale(const Format& format, Range range, const EncodeSettings& settings) {
  if (!format.has_outer_scale()) return {};
  if (settings.multiplier) {
    const bool loses_nan = std::isnan(range.low) && !format.element.has_nan();
    return {*settings.multiplier, loses_nan ? kNanScale : 1 / *settings.multiplier,
            middle_code(format.element)};
  }
  return format.has_blocks() ? two_level_outer_scale(format, peak_of(range)) : float_scale(format, range);
}

GroupScale choose_block_scale(const Format& format, Range range, const GroupScale& outer) {
  if (!format.has_blocks()) return {outer.multiplier, 1, outer.zero_point};
  if (!format.has_byte_scales()) return float_scale(format, range);
  const float peak = peak_of(range);
  if (format.scale_type == ScaleType::e4m3) return e4m3_scale(format, peak, outer);
  if (format.scale_type == ScaleType::shared_exponent)
    return {.byte = static_cast<std::uint8_t>(exponent_field(peak))};
  const std::uint8_t byte = e8m0_byte(format, peak);
  const float scale = decode_e8m0(byte);
  return {1 / scale, scale, middle_code(format.element), byte};
}

float decode_scale(const Format& format, std::uint8_t byte) {
  return format.scale_type == ScaleType::e4m3 ? decode_minifloat(kE4m3, byte) : decode_e8m0(byte);
}

}  // namespace bitwright
