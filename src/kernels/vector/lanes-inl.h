// Loading, storing and rounding, for each Highway target.
#if defined(BITWRIGHT_LANES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BITWRIGHT_LANES_INL
#undef BITWRIGHT_LANES_INL
#else
#define BITWRIGHT_LANES_INL
#endif

#include "kernels/targets.h"

#include <hwy/highway.h>

#include <cstring>
#include <limits>

#include "formats/scaling.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
inline constexpr hn::ScalableTag<std::int32_t> kInts;
inline constexpr auto kLanes = static_cast<Index>(hn::MaxLanes(kFloats));
inline constexpr Isa kIsa = HWY_TARGET == HWY_AVX3   ? Isa::avx512
                            : HWY_TARGET == HWY_AVX2 ? Isa::avx2
                                                     : Isa::portable;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<std::int32_t>>;

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats to_floats(Ints values) { return hn::ConvertTo(kFloats, values); }

/// A whole vector's worth of elements. A number in its place means fewer: the end of a run.
struct Whole {
  constexpr operator Index() const { return kLanes; }
};

/// Loads floats, or integers of up to 32 bits as int32. Lanes past `count` are zero.
template <class T>
HWY_INLINE auto load(const T* source, Whole /*count*/ = {}) {
  const auto values = hn::LoadU(hn::Rebind<T, hn::ScalableTag<float>>(), source);
  if constexpr (sizeof(T) < 4) {
    return hn::PromoteTo(kInts, values);
  } else {
    return values;
  }
}
template <class T>
HWY_INLINE auto load(const T* source, Index count) {
  T padded[kLanes] = {};
  std::memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

/// Stores floats or int32, or int32 clamped to a narrower integer.
template <class V, class T>
HWY_INLINE void store(V values, T* target, Whole /*count*/ = {}) {
  const hn::Rebind<T, hn::ScalableTag<float>> tag;
  if constexpr (sizeof(T) < 4) {
    hn::StoreU(hn::DemoteTo(tag, values), tag, target);
  } else {
    hn::StoreU(values, tag, target);
  }
}
template <class V, class T>
HWY_INLINE void store(V values, T* target, Index count) {
  T padded[kLanes];
  store(values, padded);
  std::memcpy(target, padded, count * sizeof(T));
}

// Masked moves spare the ends of runs a trip through the stack.
#if HWY_TARGET == HWY_AVX3
HWY_INLINE Floats load(const float* source, Index count) {
  return Floats{_mm512_maskz_loadu_ps(hn::FirstN(kFloats, count).raw, source)};
}
HWY_INLINE void store(Floats values, float* target, Index count) {
  _mm512_mask_storeu_ps(target, hn::FirstN(kFloats, count).raw, values.raw);
}
HWY_INLINE Ints load(const std::int32_t* source, Index count) {
  return Ints{_mm512_maskz_loadu_epi32(hn::FirstN(kInts, count).raw, source)};
}
HWY_INLINE Ints load(const std::uint8_t* source, Index count) {
  return Ints{_mm512_maskz_cvtepu8_epi32(0xffff, _mm_maskz_loadu_epi8(hn::FirstN(kInts, count).raw, source))};
}
HWY_INLINE void store(Ints values, std::uint8_t* target, Index count) {
  _mm512_mask_cvtusepi32_storeu_epi8(target, hn::FirstN(kInts, count).raw,
                                     hn::Max(values, hn::Zero(kInts)).raw);
}
#elif HWY_TARGET == HWY_AVX2
HWY_INLINE Floats load(const float* source, Index count) {
  return Floats{_mm256_maskload_ps(source, hn::FirstN(kInts, count).raw)};
}
#endif

/// Stores four vectors of codes from 0 to 255, one after another. Packing them together saves most shuffles.
HWY_INLINE void store_bytes(Ints a, Ints b, Ints c, Ints d, std::uint8_t* target) {
#if HWY_TARGET == HWY_AVX2
  const __m256i mixed =
      _mm256_packus_epi16(_mm256_packs_epi32(a.raw, b.raw), _mm256_packs_epi32(c.raw, d.raw));
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);  // packing works within 128-bit parts
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(target), _mm256_permutevar8x32_epi32(mixed, order));
#elif HWY_TARGET == HWY_AVX3
  const __m512i mixed =
      _mm512_packus_epi16(_mm512_packs_epi32(a.raw, b.raw), _mm512_packs_epi32(c.raw, d.raw));
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  _mm512_storeu_si512(target, _mm512_maskz_permutexvar_epi32(0xffff, order, mixed));
#else
  store(a, target);
  store(b, target + kLanes);
  store(c, target + 2 * kLanes);
  store(d, target + 3 * kLanes);
#endif
}

/// Replaces the lanes past `count`.
HWY_INLINE Floats pad(Floats values, Floats /*filler*/, Whole /*count*/) { return values; }
HWY_INLINE Floats pad(Floats values, Floats filler, Index count) {
  return hn::IfThenElse(hn::FirstN(kFloats, count), values, filler);
}

/// Calls `body(i, count)` for each vector of a run of `n`. The last may be partial, and runs the same
/// arithmetic.
template <class Body>
HWY_INLINE void for_each_vector(Index n, const Body& body) {
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, Whole());
  if (i < n) body(i, n - i);
}

/// Fills a run of `n` codes with `codes_at(i, count)`.
template <class CodesAt>
HWY_INLINE void store_codes(Index n, std::uint8_t* target, const CodesAt& codes_at) {
  Index done = 0;
  for (; done + 4 * kLanes <= n; done += 4 * kLanes) {
    store_bytes(codes_at(done, Whole()), codes_at(done + kLanes, Whole()),
                codes_at(done + 2 * kLanes, Whole()), codes_at(done + 3 * kLanes, Whole()), target + done);
  }
  for_each_vector(n - done, [&](Index i, auto count)
                                HWY_ATTR { store(codes_at(done + i, count), target + done + i, count); });
}

/// As `for_each_vector`, for reductions: `body(i, count, state)` takes each of four states in turn, so that
/// four chains of additions overlap. Returns the states, folded by `merge`.
template <class State, class Body, class Merge>
HWY_INLINE State reduce_vectors(Index n, State start, const Body& body, const Merge& merge) {
  State a = start;
  State b = start;
  State c = start;
  State d = start;
  Index i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
    body(i, Whole(), a);
    body(i + kLanes, Whole(), b);
    body(i + 2 * kLanes, Whole(), c);
    body(i + 3 * kLanes, Whole(), d);
  }
  for (; i + kLanes <= n; i += kLanes) body(i, Whole(), a);
  if (i < n) body(i, n - i, b);
  return merge(merge(a, b), merge(c, d));
}

template <class Body>
HWY_INLINE float sum_vectors(Index n, const Body& body) {
  const auto add = [](Floats a, Floats b) HWY_ATTR { return hn::Add(a, b); };
  return hn::GetLane(hn::SumOfLanes(kFloats, reduce_vectors(n, splat(0), body, add)));
}

// x86's minimum and maximum return their second operand if either is NaN, which these two use for free.

/// NaN stays NaN.
HWY_INLINE Floats clamp(Floats x, Floats low, Floats high) {
#if HWY_TARGET <= HWY_AVX2
  return hn::Min(high, hn::Max(low, x));
#else
  return hn::IfThenElse(hn::Lt(x, low), low, hn::IfThenElse(hn::Gt(x, high), high, x));
#endif
}

/// NaN becomes `low`.
HWY_INLINE Floats clamp_to_number(Floats x, Floats low, Floats high) {
#if HWY_TARGET <= HWY_AVX2
  return hn::Min(hn::Max(x, low), high);
#else
  return hn::Min(hn::IfThenElse(hn::Gt(x, low), x, low), high);
#endif
}

/// Rounds a float's bits to a mantissa of 1 to 22 bits, with ties to even. Not for NaN.
HWY_INLINE Ints round_mantissa(Ints bits, int mantissa_bits) {
  const int dropped = 23 - mantissa_bits;
  const Ints parity = hn::And(hn::Shr(bits, hn::Set(kInts, dropped)), hn::Set(kInts, 1));
  const Ints raised = hn::Add(hn::Add(bits, hn::Set(kInts, (1 << (dropped - 1)) - 1)), parity);
  return hn::And(raised, hn::Set(kInts, -(1 << dropped)));
}

HWY_INLINE Ints round_to_bf16(Ints bits) { return round_mantissa(bits, 7); }

/// NaN stays NaN.
HWY_INLINE Floats nearest_bf16(Floats x) {
  return hn::IfThenElse(hn::Eq(x, x), hn::BitCast(kFloats, round_to_bf16(hn::BitCast(kInts, x))),
                        splat(std::numeric_limits<float>::quiet_NaN()));
}

/// Adding this to a float below 2^22 rounds it to even, and leaves the integer in the low bits of the sum.
inline constexpr float kRoundingShift = 0x1.8p23F;

/// `encode` of formats/scaling.h. Clamping the values to `bounds` first costs nothing more.
class Encoder {
 public:
  HWY_INLINE explicit Encoder(Scaling scaling, Range bounds = {-kInfinity, kInfinity},
                              CodeRange codes = {0, 255})
      : inverse_(splat(1 / scaling.scale)),
        low_(splat(static_cast<float>(codes.lowest - scaling.zero_point))),
        high_(splat(static_cast<float>(codes.highest - scaling.zero_point))),
        scale_(splat(scaling.scale)),
        zero_point_(hn::Set(kInts, scaling.zero_point)) {
    low_ = clamp_to_number(hn::Mul(splat(bounds.low), inverse_), low_, high_);
    high_ = clamp_to_number(hn::Mul(splat(bounds.high), inverse_), low_, high_);
  }

  HWY_INLINE Ints encode(Floats x) const {
    const Ints shift_bits = hn::BitCast(kInts, splat(kRoundingShift));
    return hn::Sub(hn::BitCast(kInts, shifted(x)), hn::Sub(shift_bits, zero_point_));
  }
  HWY_INLINE Floats decode(Ints codes) const {
    return hn::Mul(to_floats(hn::Sub(codes, zero_point_)), scale_);
  }
  /// decode(encode(x))
  HWY_INLINE Floats round(Floats x) const {
    return hn::Mul(hn::Sub(shifted(x), splat(kRoundingShift)), scale_);
  }

 private:
  HWY_INLINE Floats shifted(Floats x) const {
    return hn::Add(clamp_to_number(hn::Mul(x, inverse_), low_, high_), splat(kRoundingShift));
  }

  Floats inverse_;
  Floats low_;
  Floats high_;
  Floats scale_;
  Ints zero_point_;
};

}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
