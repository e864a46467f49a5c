// The reference routine of formats/, spelled in standard operators from a format's record. For finite values,
// every step is the same float32 operation, so another runtime gets the same bits.
#pragma once

#include <array>

#include "formats/format.h"
#include "quantize/export/functions_body.h"

namespace bitwright {

/// An integer format's scale, and its zero point as a float.
struct IntegerScaleTerms {
  Term scale;
  Term zero_point;
};

/// `choose_scaling`, for the groups of `x` that `axes` span. Those axes stay, with size 1.
IntegerScaleTerms spell_integer_scale(const Format& format, const Term& x, const Shape& axes);

/// What ops/rounding.h gives. Blocks run along `axis`, which is -1, -2, or 1 for the channels of images.
Term spell_rounding(const Format& format, const Term& x, Index axis);

/// `PackedMatrix::decoded`. `parts` are by `PackedPart`, and the sizes are vectors of one int64.
Term spell_decoding(const Format& format, const std::array<Term, 4>& parts, const Term& rows,
                    const Term& columns);

}  // namespace bitwright
