// One vector of elements to codes and back, for each kind of element and each Highway target. Each equals
// `encode_element` and `decode_element` of formats/steps.h. Values to encode are finite, except a block
// float's.
#if defined(BITWRIGHT_CODERS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BITWRIGHT_CODERS_INL
#undef BITWRIGHT_CODERS_INL
#else
#define BITWRIGHT_CODERS_INL
#endif

#include "kernels/encode/bits-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {

/// The scales of one block.
struct BlockOf {
  const ChunkScales& chunk;
  Index block;

  HWY_INLINE Floats multiplier() const { return splat(chunk.multipliers[block]); }
  HWY_INLINE Floats scale() const { return splat(chunk.scales[block]); }
  HWY_INLINE Ints zero_point() const { return ints(chunk.zero_points[block]); }
};

/// Saturates. A magnitude is rounded by adding the power of two whose last place is the gap between the codes
/// around it; the sum's low bits then count those gaps.
class MinifloatCoder {
 public:
  HWY_INLINE MinifloatCoder(const Minifloat& type, float largest, bool drops_zero_sign)
      : largest_(splat(largest)),
        zero_(splat(drops_zero_sign ? 0.0F : -0.0F)),
        least_normal_(ints((128 - type.bias) << 23)),
        dropped_(ints(23 - type.mantissa_bits)),
        to_rounder_(ints((23 - type.mantissa_bits) << 23)),
        to_gap_(ints(type.mantissa_bits << 23)),
        sign_shift_(ints(31 - type.exponent_bits - type.mantissa_bits)) {}

  HWY_INLINE Ints nearest_code(Floats scaled) const {
    const Floats magnitude = saturate(scaled);
    const Ints binade = binade_of(magnitude);
    const Ints rounder = hn::Add(binade, to_rounder_);
    return assemble(scaled, binade, hn::Sub(bits_of(hn::Add(magnitude, from_bits(rounder))), rounder));
  }

  HWY_INLINE Floats nearest_value(Floats scaled) const {
    const Floats magnitude = saturate(scaled);
    const Floats rounder = from_bits(hn::Add(binade_of(magnitude), to_rounder_));
    return hn::Or(hn::Sub(hn::Add(magnitude, rounder), rounder), from_bits(sign_bits(bits_of(scaled))));
  }

  /// `fraction` is from 0 up to 1.
  HWY_INLINE Ints random_code(Floats scaled, Floats fraction) const {
    const Floats magnitude = saturate(scaled);
    const Ints binade = binade_of(magnitude);
    const Ints gap = hn::Sub(binade, to_gap_);
    const Floats inverse_gap = from_bits(hn::Sub(ints(254 << 23), gap));
    const Floats raised = hn::MulAdd(fraction, from_bits(gap), magnitude);  // the product is exact
    return assemble(scaled, binade, hn::ConvertTo(kInts, hn::Mul(raised, inverse_gap)));
  }

  HWY_INLINE Floats scale(Floats x, const BlockOf& block) const {
    return hn::Mul(hn::Add(x, zero_), block.multiplier());  // adding 0 clears a zero's sign, and -0 nothing
  }
  HWY_INLINE Ints encode(Floats x, const BlockOf& block) const { return nearest_code(scale(x, block)); }
  HWY_INLINE Floats round(Floats x, const BlockOf& block) const {
    return hn::Mul(nearest_value(scale(x, block)), block.scale());
  }

 private:
  HWY_INLINE Floats saturate(Floats scaled) const { return hn::Min(hn::Abs(scaled), largest_); }
  // The power of two at or below the magnitude. Subnormals are spaced as the least normals are.
  HWY_INLINE Ints binade_of(Floats magnitude) const {
    return hn::Max(hn::And(bits_of(magnitude), ints(kExponentMask)), least_normal_);
  }
  HWY_INLINE Ints assemble(Floats scaled, Ints binade, Ints gaps) const {
    const Ints magnitude = hn::Add(shift_right(hn::Sub(binade, least_normal_), dropped_), gaps);
    return hn::Or(magnitude, shift_right(sign_bits(bits_of(scaled)), sign_shift_));
  }

  Floats largest_;
  Floats zero_;
  Ints least_normal_;
  Ints dropped_;
  Ints to_rounder_;
  Ints to_gap_;
  Ints sign_shift_;
};

HWY_INLINE MinifloatCoder minifloat_coder(const Coding& coding) {
  return {coding.format.element.minifloat, coding.largest, coding.format.scale_type == ScaleType::e4m3};
}

class MinifloatDecoder {
 public:
  HWY_INLINE MinifloatDecoder(const Minifloat& type, float largest)
      : largest_(splat(largest)),
        least_normal_(from_bits(ints((128 - type.bias) << 23))),
        infinite_(
            splat(type.specials == SpecialValues::ieee ? std::bit_cast<float>((128 + type.bias) << 23) : -1)),
        rebias_(ints((127 - type.bias) << 23)),
        sign_shift_(ints(31 - type.exponent_bits - type.mantissa_bits)),
        exponent_shift_(ints(8 - type.exponent_bits)) {}

  HWY_INLINE Floats value(Ints codes) const {
    const Ints raised = codes << sign_shift_;
    const Floats normal =
        from_bits(hn::Add(shift_right(hn::And(raised, ints(kMagnitudeMask)), exponent_shift_), rebias_));
    // A subnormal was read with a leading one. Taking it off gives the lesser of the two for subnormals
    // alone.
    const Floats finite = hn::Min(normal, hn::MulSub(normal, splat(2), least_normal_));
    const Floats special =
        hn::IfThenElse(hn::Eq(normal, infinite_), splat(kInfinity), from_bits(ints(kQuietNanBits)));
    return hn::Or(hn::IfThenElse(hn::Gt(normal, largest_), special, finite), from_bits(sign_bits(raised)));
  }
  HWY_INLINE Floats decode(Ints codes, const BlockOf& block) const {
    return hn::Mul(value(codes), block.scale());
  }

 private:
  Floats largest_;
  Floats least_normal_;
  Floats infinite_;  // what the code of infinity is read as
  Ints rebias_;
  Ints sign_shift_;
  Ints exponent_shift_;
};

class IntegerCoder {
 public:
  HWY_INLINE explicit IntegerCoder(const Coding& coding)
      : unit_(splat(coding.unit)),
        inverse_unit_(splat(1 / coding.unit)),
        lowest_(ints(coding.codes.lowest)),
        highest_(ints(coding.codes.highest)),
        mask_(ints((1 << coding.format.element.bits) - 1)),
        sign_(ints(coding.codes.lowest < 0 ? 1 << (coding.format.element.bits - 1) : 0)) {}

  HWY_INLINE Ints encode(Floats x, const BlockOf& block) const { return hn::And(integer(x, block), mask_); }
  HWY_INLINE Floats decode(Ints codes, const BlockOf& block) const {
    return value(hn::Sub(hn::Xor(codes, sign_), sign_), block);
  }
  HWY_INLINE Floats round(Floats x, const BlockOf& block) const { return value(integer(x, block), block); }

 private:
  // The bits of the shifted value rise with it, even where it is too large to be rounded by the shift.
  HWY_INLINE Ints integer(Floats x, const BlockOf& block) const {
    const Floats scaled = hn::Mul(hn::Mul(x, block.multiplier()), inverse_unit_);
    const Ints shifted = hn::Max(bits_of(hn::Add(scaled, splat(kRoundingShift))), ints(0));
    const Ints rounded = hn::Sub(shifted, bits_of(splat(kRoundingShift)));
    return hn::Min(hn::Max(hn::Add(rounded, block.zero_point()), lowest_), highest_);
  }
  HWY_INLINE Floats value(Ints integers, const BlockOf& block) const {
    return hn::Mul(hn::Mul(to_floats(hn::Sub(integers, block.zero_point())), unit_), block.scale());
  }

  Floats unit_;
  Floats inverse_unit_;
  Ints lowest_;
  Ints highest_;
  Ints mask_;
  Ints sign_;
};

/// The host rounds to the format's bits, ties to even. The device rounds to 7, ties away, and truncates.
class BlockFloatCoder {
 public:
  HWY_INLINE explicit BlockFloatCoder(const Format& format)
      : BlockFloatCoder(format.element.bits - 1, format.packer == Packer::host ? format.element.bits - 1 : 7,
                        format.packer == Packer::host ? 1 : 0) {}

  HWY_INLINE Ints encode(Floats x, const BlockOf& block) const {
    const Ints steps = magnitude(x, block);
    return hn::IfThenZeroElse(hn::Eq(steps, ints(0)),
                              hn::Or(steps, shift_right(sign_bits(bits_of(x)), sign_shift_)));
  }
  HWY_INLINE Floats decode(Ints codes, const BlockOf& block) const {
    const Ints sign = sign_bits(codes << sign_shift_);
    const Ints steps = hn::And(codes, magnitude_mask_);
    const Ints of_zero = hn::And(hn::BroadcastSignBit(sign), bits_of(splat(-kInfinity)));
    return from_bits(hn::IfThenElse(hn::Eq(steps, ints(0)), of_zero, value(steps, sign, block)));
  }
  HWY_INLINE Floats round(Floats x, const BlockOf& block) const {
    const Ints steps = magnitude(x, block);
    return from_bits(hn::IfThenZeroElse(hn::Eq(steps, ints(0)), value(steps, sign_bits(bits_of(x)), block)));
  }

 private:
  HWY_INLINE BlockFloatCoder(int bits, int rounded_bits, int ties_to_even)
      : dropped_(ints(24 - rounded_bits)),
        half_(ints((1 << (23 - rounded_bits)) - ties_to_even)),
        parity_(ints(ties_to_even)),
        most_(ints((1 << rounded_bits) - 1)),
        truncated_(ints(rounded_bits - bits)),
        magnitude_mask_(ints((1 << bits) - 1)),
        sign_shift_(ints(31 - bits)),
        rebias_(ints((126 + bits) << 23)) {}

  HWY_INLINE Ints magnitude(Floats x, const BlockOf& block) const {
    const Ints exponent = hn::And(bits_of(x), ints(kExponentMask));
    const Ints significand = hn::Or(hn::And(bits_of(x), ints(kFractionMask)), ints(1 << 23));
    const Ints shift = hn::Min(hn::ShiftRight<23>(hn::Sub(bits_of(block.multiplier()), exponent)), ints(31));
    const Ints aligned = hn::IfThenZeroElse(hn::Eq(exponent, ints(0)), shift_right(significand, shift));
    const Ints raised = hn::Add(hn::Add(aligned, half_), hn::And(shift_right(aligned, dropped_), parity_));
    return shift_right(hn::Min(shift_right(raised, dropped_), most_), truncated_);
  }
  // The exponent wraps around, as it does on the device.
  HWY_INLINE Ints value(Ints steps, Ints sign, const BlockOf& block) const {
    const Words offset = hn::BitCast(kWords, hn::Sub(bits_of(block.scale()), rebias_));
    const Words sum = hn::Add(hn::BitCast(kWords, to_floats(steps)), offset);
    return hn::Or(hn::And(hn::BitCast(kInts, sum), ints(kMagnitudeMask)), sign);
  }

  Ints dropped_;
  Ints half_;
  Ints parity_;
  Ints most_;
  Ints truncated_;
  Ints magnitude_mask_;
  Ints sign_shift_;
  Ints rebias_;
};

}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
