// The scales and codes of integer formats. All arithmetic is float32, in the order written.
#pragma once

#include <span>

#include "formats/format.h"
#include "formats/scaling.h"

namespace bitwright {

/// The codes that an integer format uses.
CodeRange code_range(const Format& format);
/// The zero point of a symmetric format: 128 for uint8, and 0 for int8.
std::int32_t middle_code(const Element& element);

/// The scale's magnitude is never below `min_scale` or the least normal float, so that its reciprocal is
/// finite. It is NaN for a range that is not finite, so that what is computed from the codes is NaN too.
Scaling choose_scaling(const Format& format, Range range);

/// One scaling for each row of a float32 tensor, or one in all, as the format says. Rows lie along axis 0.
/// This and `encode` are for whole bytes without blocks; formats/encoded.h serves every format.
std::vector<Scaling> choose_scalings(const Format& format, const Tensor& values);

/// The codes of a float32 tensor, in its shape, under one scaling or one for each row.
Tensor encode(const Format& format, const Tensor& values, std::span<const Scaling> scalings);

}  // namespace bitwright
