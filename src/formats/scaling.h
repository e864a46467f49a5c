// Integer codes under a scale and a zero point. Kernels include this alone, without the format records.
#pragma once

#include <cstdint>
#include <span>

#include "base/shape.h"

namespace bitwright {

/// The least and the greatest of some values. A NaN among them makes both NaN.
struct Range {
  float low = 0;
  float high = 0;
};

/// value = (code - zero_point) * scale
struct Scaling {
  float scale = 1;
  std::int32_t zero_point = 0;

  bool operator==(const Scaling&) const = default;
};

struct CodeRange {
  std::int32_t lowest;
  std::int32_t highest;
};

/// All the codes of an integer type of at most 16 bits.
CodeRange code_range(DType element);

/// The range of the values and zero.
Range range_of(std::span<const float> values);

/// clamp(round(value * (1 / scale)) + zero_point), with ties to even. NaN gives the lowest code.
std::int32_t encode(float value, Scaling scaling, CodeRange codes);

inline float decode(std::int32_t code, Scaling scaling) {
  return static_cast<float>(code - scaling.zero_point) * scaling.scale;
}

}  // namespace bitwright
