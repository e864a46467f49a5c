// `MinifloatCoder::encode` for four vectors at once, in 60% of the instructions: x86's saturating packs let
// the later steps work on 16 and 8 bits. Packing mixes the vectors within 128-bit parts, which one shuffle
// undoes.
#if defined(BITWRIGHT_MINIFLOAT_X86_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BITWRIGHT_MINIFLOAT_X86_INL
#undef BITWRIGHT_MINIFLOAT_X86_INL
#else
#define BITWRIGHT_MINIFLOAT_X86_INL
#endif

#include "kernels/encode/coders-inl.h"

#if HWY_TARGET <= HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {

inline constexpr hn::ScalableTag<std::uint16_t> kShorts;
inline constexpr hn::ScalableTag<std::uint8_t> kBytes;
inline constexpr hn::ScalableTag<std::int8_t> kSignedBytes;
using Shorts = hn::Vec<hn::ScalableTag<std::uint16_t>>;
using Bytes = hn::Vec<hn::ScalableTag<std::uint8_t>>;

#if HWY_TARGET == HWY_AVX2
HWY_INLINE Ints sum_of_products(Ints a, Ints b) { return {_mm256_madd_epi16(a.raw, b.raw)}; }
HWY_INLINE Shorts narrow(Ints a, Ints b) { return {_mm256_packs_epi32(a.raw, b.raw)}; }
HWY_INLINE Bytes narrow(Shorts a, Shorts b) { return {_mm256_packs_epi16(a.raw, b.raw)}; }
#else
HWY_INLINE Ints sum_of_products(Ints a, Ints b) { return {_mm512_madd_epi16(a.raw, b.raw)}; }
HWY_INLINE Shorts narrow(Ints a, Ints b) { return {_mm512_packs_epi32(a.raw, b.raw)}; }
HWY_INLINE Bytes narrow(Shorts a, Shorts b) { return {_mm512_packs_epi16(a.raw, b.raw)}; }
#endif

class PackingMinifloatCoder {
 public:
  HWY_INLINE explicit PackingMinifloatCoder(const Coding& coding)
      : PackingMinifloatCoder(coding, coding.format.element.minifloat.mantissa_bits,
                              128 - coding.format.element.minifloat.bias) {}

  /// Vector k is multiplied by `multiplier(k)`.
  template <class Multiplier>
  HWY_INLINE Bytes encode(const float* x, const Multiplier& multiplier) const {
    const auto scaled = [&](Index k)
                            HWY_ATTR { return hn::MulAdd(load(x + k * kLanes), multiplier(k), zero_); };
    const Floats a = scaled(0);
    const Floats b = scaled(1);
    const Floats c = scaled(2);
    const Floats d = scaled(3);
    const Bytes magnitudes = hn::Min(narrow(magnitude_codes(a, b), magnitude_codes(c, d)), largest_code_);
    const Bytes signs = narrow(narrow(bits_of(a), bits_of(b)), narrow(bits_of(c), bits_of(d)));
    const auto is_negative = hn::Lt(hn::BitCast(kSignedBytes, signs), hn::Zero(kSignedBytes));
    const Bytes codes =
        hn::Or(magnitudes, hn::IfThenElseZero(hn::RebindMask(kBytes, is_negative), sign_bit_));
    return hn::BitCast(kBytes,
                       hn::TableLookupLanes(hn::BitCast(kInts, codes), hn::IndicesFromVec(kInts, order_)));
  }

 private:
  // `least_field` is the float32 exponent field of the least normal.
  HWY_INLINE PackingMinifloatCoder(const Coding& coding, int mantissa_bits, int least_field)
      : zero_(splat(coding.format.scale_type == ScaleType::e4m3 ? 0.0F : -0.0F)),
        least_normal_(ints(least_field << 23)),
        to_rounder_(splat(static_cast<float>(1 << (23 - mantissa_bits)))),
        weights_(ints(1 << 16 | 1 << (7 - mantissa_bits))),
        code_shift_(hn::Set(kShorts, 1 << (9 + mantissa_bits))),
        least_code_(hn::Set(kShorts, (least_field + 23 - mantissa_bits) << mantissa_bits)),
        largest_code_(
            hn::Set(kBytes, hn::GetLane(minifloat_coder(coding).nearest_code(splat(coding.largest))))),
        sign_bit_(hn::Set(kBytes, 1 << (coding.format.element.bits - 1))),
        order_(packed_order()) {}

  // Where each four codes lie after packing.
  static HWY_INLINE Ints packed_order() {
    constexpr int kParts = kLanes / 4;
    const Ints lane = hn::Iota(kInts, 0);
    return hn::Add(hn::ShiftLeft<2>(hn::And(lane, ints(kParts - 1))), hn::ShiftRight<kParts / 2>(lane));
  }

  // The rounding sum's upper half is its exponent field * 128, and its lower half counts the gaps. Adding the
  // halves by weight gives (field * 2^mantissa bits + gaps), shifted to the top of 15 bits.
  HWY_INLINE Ints raised_code(Floats scaled) const {
    const Floats binade = from_bits(hn::Max(hn::And(bits_of(scaled), ints(kExponentMask)), least_normal_));
    return sum_of_products(bits_of(hn::MulAdd(binade, to_rounder_, hn::Abs(scaled))), weights_);
  }

  // They may pass the largest code.
  HWY_INLINE Shorts magnitude_codes(Floats a, Floats b) const {
    return hn::Sub(hn::MulHigh(narrow(raised_code(a), raised_code(b)), code_shift_), least_code_);
  }

  Floats zero_;
  Ints least_normal_;
  Floats to_rounder_;
  Ints weights_;
  Shorts code_shift_;  // shifts right, as the upper half of a product
  Shorts least_code_;

  Bytes largest_code_;
  Bytes sign_bit_;
  Ints order_;
};

/// Returns how many of the `n` values it has encoded.
HWY_INLINE Index encode_in_fours(const Coding& coding, const float* x, const ChunkScales& scales,
                                 std::uint8_t* codes, Index n) {
  const PackingMinifloatCoder coder(coding);
  const Index step = kLineValues - (coding.format.has_blocks() ? kEarlyLines : 0);
  const float* wanted = x + n - n / kLineValues * step;
  const int shift = coding.block_shift;
  Index done = 0;
  for (; done + 4 * kLanes <= n; done += 4 * kLanes) {
#pragma GCC unroll 4
    for (Index i = 0; i < 4 * kLanes; i += kLineValues, wanted += step) prefetch_ahead(wanted);
    prefetch_output(codes + done);
    const float* const first = scales.multipliers + (done >> shift);
    const auto multiplier = [&](Index k) HWY_ATTR { return splat(first[k * kLanes / 16 * 16 >> shift]); };
    hn::StoreU(coder.encode(x + done, multiplier), kBytes, codes + done);
  }
  return done;
}

}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
