#include "formats/encode.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/dtype.h"

namespace bitwright {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Rounds to even, for magnitudes below 2^22: the sum has no bits left for a fraction.
float round_small(float value) {
  constexpr float kShift = 0x1.8p23F;
  return (value + kShift) - kShift;
}

std::span<const float> group(const Tensor& values, std::size_t index, std::size_t groups) {
  const std::size_t length = values.size() / groups;
  return values.values<float>().subspan(index * length, length);
}

float symmetric_scale(const Format& format, float low, float high, float least) {
  const auto half = static_cast<float>(1 << (format.element.bits - 1));
  const float peak = std::max(-low, high);
  if (format.scale_fit == ScaleFit::torchao) return std::max(peak / (half - 0.5F), least);
  if (format.scale_fit == ScaleFit::signed_peak)
    return std::max(peak / half, least) * (high > -low ? -1.0F : 1.0F);
  const float scale = std::max(peak / (half - 1), least);
  if (format.scale_type != ScaleType::power_of_two) return scale;
  const float below = std::ldexp(1.0F, std::ilogb(scale));
  return below == scale ? scale : std::min(2 * below, 0x1p127F);
}

}  // namespace

CodeRange code_range(DType element) {
  const int bits = dtype_bits(element);
  if (!is_integer(element) || bits > 16) fail("{} is not a type for quantized codes", dtype_name(element));
  const std::int32_t lowest = dtype_name(element).starts_with('u') ? 0 : -(1 << (bits - 1));
  return {lowest, lowest + (1 << bits) - 1};
}

CodeRange code_range(const Format& format) {
  const Element& element = format.element;
  if (!element.is_integer()) fail("{} is not a type for quantized codes", element.name());
  const std::int32_t lowest = element.kind == Element::Kind::signed_integer ? -(1 << (element.bits - 1)) : 0;
  const bool skips_lowest = format.scale_rule == ScaleRule::symmetric &&
                            format.scale_fit != ScaleFit::torchao &&
                            format.scale_fit != ScaleFit::signed_peak;
  return {lowest + (skips_lowest ? 1 : 0), lowest + (1 << element.bits) - 1};
}

std::int32_t middle_code(const Element& element) {
  return element.kind == Element::Kind::unsigned_integer ? 1 << (element.bits - 1) : 0;
}

Range range_of(std::span<const float> values) {
  Range range;
  for (const float value : values) {
    if (std::isnan(value)) return {kNan, kNan};
    range = {std::min(range.low, value), std::max(range.high, value)};
  }
  return range;
}

Scaling choose_scaling(const Format& format, Range range) {
  const std::int32_t middle = middle_code(format.element);
  if (!std::isfinite(range.low) || !std::isfinite(range.high)) return {kNan, middle};
  const float low = std::min(range.low, 0.0F);
  const float high = std::max(range.high, 0.0F);
  const float least = std::max(format.min_scale, std::numeric_limits<float>::min());
  if (format.scale_rule == ScaleRule::symmetric) return {symmetric_scale(format, low, high, least), middle};
  const CodeRange codes = code_range(format);
  const auto steps = static_cast<float>(codes.highest - codes.lowest);
  const bool subtracts_first = format.scale_fit == ScaleFit::torchao && std::isfinite(high - low);
  const float scale = std::max(subtracts_first ? (high - low) / steps : high / steps - low / steps, least);
  const auto offset = static_cast<std::int32_t>(round_small(-low / scale));
  return {scale, std::min(codes.lowest + offset, codes.highest)};
}

std::int32_t encode(float value, Scaling scaling, CodeRange codes) {
  const auto lowest = static_cast<float>(codes.lowest - scaling.zero_point);
  const auto highest = static_cast<float>(codes.highest - scaling.zero_point);
  const float scaled = value * (1 / scaling.scale);
  return static_cast<std::int32_t>(round_small(std::min(highest, std::max(lowest, scaled)))) +
         scaling.zero_point;
}

std::vector<Scaling> choose_scalings(const Format& format, const Tensor& values) {
  std::vector<Scaling> scalings(format.per == Grouping::row ? values.shape().at(0) : 1);
  for (std::size_t i = 0; i < scalings.size(); ++i) {
    scalings[i] = choose_scaling(format, range_of(group(values, i, scalings.size())));
  }
  return scalings;
}

Tensor encode(const Format& format, const Tensor& values, std::span<const Scaling> scalings) {
  const CodeRange codes = code_range(format);
  Tensor result(format.element, values.shape());
  dispatch(IntegerTypes{}, format.element, [&]<class Code>(Code) {
    Code* out = result.values<Code>().data();
    for (std::size_t i = 0; i < scalings.size(); ++i) {
      const Scaling scaling = scalings[i];
      for (const float value : group(values, i, scalings.size())) {
        *out++ = static_cast<Code>(encode(value, scaling, codes));
      }
    }
  });
  return result;
}

}  // namespace bitwright
