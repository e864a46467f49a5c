// From a tile of integer sums in registers to the next layer's codes, for x86. The floats on the way are
// those of gemm/epilogue.cc, bit for bit. Only the last steps differ: they work on packed words and bytes.
#if defined(BITWRIGHT_REQUANTIZE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BITWRIGHT_REQUANTIZE_INL
#undef BITWRIGHT_REQUANTIZE_INL
#else
#define BITWRIGHT_REQUANTIZE_INL
#endif

#include "kernels/gemm/epilogue.h"
#include "kernels/vector/lanes-inl.h"

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {

inline constexpr hn::ScalableTag<std::uint8_t> kCodes;
inline constexpr hn::ScalableTag<std::int16_t> kWords;
using Codes = hn::Vec<hn::ScalableTag<std::uint8_t>>;
using Words = hn::Vec<hn::ScalableTag<std::int16_t>>;

// A vector of sums in a tile. As one of Highway's structs, GCC would not keep it in a register.
using Sum [[gnu::vector_size(sizeof(Ints))]] = std::int32_t;
HWY_INLINE Sum as_sum(Ints x) { return reinterpret_cast<Sum>(x.raw); }
HWY_INLINE Ints as_ints(Sum x) { return Ints{reinterpret_cast<decltype(Ints::raw)>(x)}; }

// Codes are loaded and stored in fours. The packs saturate, and work within 128-bit parts. A float that is
// NaN or out of range becomes INT32_MIN.
#if HWY_TARGET == HWY_AVX3
HWY_INLINE Ints nearest(Floats x) { return Ints{_mm512_maskz_cvtps_epi32(0xffff, x.raw)}; }
HWY_INLINE Words pack(Ints a, Ints b) { return Words{_mm512_packs_epi32(a.raw, b.raw)}; }
HWY_INLINE Codes pack(Words a, Words b) { return Codes{_mm512_packus_epi16(a.raw, b.raw)}; }
HWY_INLINE Ints permute_lanes(Ints x, Ints order) {
  return Ints{_mm512_maskz_permutexvar_epi32(0xffff, order.raw, x.raw)};
}
HWY_INLINE Ints load_first(const std::uint8_t* source, Index count) { return load(source, count); }
HWY_INLINE void store_first(Codes codes, std::uint8_t* target, Index count) {
  _mm512_mask_storeu_epi8(target, _bzhi_u64(~0ULL, count), codes.raw);
}
#else
HWY_INLINE Ints nearest(Floats x) { return Ints{_mm256_cvtps_epi32(x.raw)}; }
HWY_INLINE Words pack(Ints a, Ints b) { return Words{_mm256_packs_epi32(a.raw, b.raw)}; }
HWY_INLINE Codes pack(Words a, Words b) { return Codes{_mm256_packus_epi16(a.raw, b.raw)}; }
HWY_INLINE Ints permute_lanes(Ints x, Ints order) {
  return Ints{_mm256_permutevar8x32_epi32(x.raw, order.raw)};
}
HWY_INLINE Ints load_first(const std::uint8_t* source, Index count) {
  if (count == kLanes) return load(source);
  return Ints{_mm256_cvtepu8_epi32(_mm_loadu_si32(source))};
}
/// At most half of them.
HWY_INLINE void store_first(Codes codes, std::uint8_t* target, Index count) {
  const __m128i half = _mm256_castsi256_si128(codes.raw);
  if (count == 16) return _mm_storeu_si128(reinterpret_cast<__m128i*>(target), half);
  if (count == 8) return _mm_storel_epi64(reinterpret_cast<__m128i*>(target), half);
  _mm_maskstore_epi32(reinterpret_cast<int*>(target),
                      _mm256_castsi256_si128(hn::FirstN(kInts, count / 4).raw), half);
}
#endif

/// All that one layer's tiles need. The terms of its columns follow it in memory.
class Recipe {
 public:
  HWY_INLINE Recipe(const Epilogue& epilogue, Scaling input, const ColumnTerms& terms, Index columns)
      : rounding_(epilogue.rounding.value_or(Scaling{})),
        decoder_(epilogue.residual.scaling),
        inverse_(splat(1 / epilogue.output.scaling.scale)),
        zero_point_(hn::Set(kWords, static_cast<std::int16_t>(epilogue.output.scaling.zero_point))),
        output_(epilogue.output),
        residual_(epilogue.residual),
        rounds_(epilogue.rounding.has_value()) {
    const Activation& activation = epilogue.activation;
    const Encoder encoder(output_.scaling, activation.kind == Activation::Kind::clamp
                                               ? Range{activation.alpha, activation.beta}
                                               : Range{-kInfinity, kInfinity});
    lowest_ = hn::Set(kCodes, static_cast<std::uint8_t>(hn::GetLane(encoder.encode(splat(-kInfinity)))));
    highest_ =
        to_floats(hn::Sub(encoder.encode(splat(kInfinity)), hn::Set(kInts, output_.scaling.zero_point)));
    HWY_ALIGN std::int32_t order[kLanes];
    for (Index i = 0; i < kLanes; ++i)
      order[i] = static_cast<std::int32_t>(i % (kLanes / 4) * 4 + i / (kLanes / 4));
    order_ = load(order);
    for_each_vector(columns, [&](Index i, auto count) HWY_ATTR {
      const Ints bias =
          epilogue.integer_bias != nullptr ? load(epilogue.integer_bias + i, count) : hn::Zero(kInts);
      new (reinterpret_cast<Terms*>(this + 1) + i / kLanes)
          Terms{hn::Sub(bias, hn::Mul(hn::Set(kInts, input.zero_point), load(terms.sums + i, count))),
                hn::Mul(splat(input.scale), load(terms.scales + i, count)),
                epilogue.bias != nullptr ? load(epilogue.bias + i, count) : splat(0)};
    });
  }

  /// What the sums of vector `v` from `column` on start from.
  HWY_INLINE Ints start(Index column, int v) const { return terms_from(column)[v].start; }

  template <int kRows>
  HWY_INLINE void prefetch(Index row, Index column) const {
    if (residual_.data == nullptr) return;
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i)
      __builtin_prefetch(residual_.data + (row + i) * residual_.stride + column);
  }

  template <int kRows, int kVectors>
  HWY_INLINE void write(const Sum (&sums)[kRows][kVectors], Index row, Index column, Index columns) const {
    // Copies, which the stores cannot change.
    const Index stride = output_.stride;
    const Index residual_stride = residual_.stride;
    const bool has_residual = residual_.data != nullptr;
    auto* target = reinterpret_cast<std::uint8_t*>(output_.data) + row * stride + column;
    const auto* residual = reinterpret_cast<const std::uint8_t*>(residual_.data);
    Index place = row * residual_stride + column;
    const Terms* const terms = terms_from(column);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i, target += stride, place += residual_stride) {
      Floats values[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        values[v] = hn::MulAdd(to_floats(as_ints(sums[i][v])), terms[v].scale, terms[v].bias);
      if (has_residual) add_residual(values, residual + place, columns);
      store_first(encode(values), target, columns);
    }
  }

 private:
  struct Terms {
    Ints start;
    Floats scale;
    Floats bias;
  };

  HWY_INLINE const Terms* terms_from(Index column) const {
    return reinterpret_cast<const Terms*>(this + 1) + static_cast<std::size_t>(column) / kLanes;
  }

  template <int kVectors>
  HWY_INLINE void add_residual(Floats (&values)[kVectors], const std::uint8_t* codes, Index columns) const {
    if (HWY_UNLIKELY(rounds_)) {
#pragma GCC unroll 4
      for (Floats& value : values) value = rounding_.round(value);
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Ints loaded =
          v + 1 < kVectors ? load(codes + v * kLanes) : load_first(codes + v * kLanes, columns - v * kLanes);
      values[v] = hn::Add(values[v], decoder_.decode(loaded));
    }
  }

  // Rounding is monotone, so the clamp may come after it. The minimum lets NaN through, to the lowest code.
  template <int kVectors>
  HWY_INLINE Codes encode(const Floats (&values)[kVectors]) const {
    const auto whole = [&](int v) HWY_ATTR {
      return nearest(hn::Min(highest_, hn::Mul(values[std::min(v, kVectors - 1)], inverse_)));
    };
    const Words first = hn::SaturatedAdd(pack(whole(0), whole(1)), zero_point_);
    const Words second = kVectors > 2 ? hn::SaturatedAdd(pack(whole(2), whole(3)), zero_point_) : first;
    return hn::BitCast(kCodes,
                       permute_lanes(hn::BitCast(kInts, hn::Max(pack(first, second), lowest_)), order_));
  }

  Encoder rounding_;
  Encoder decoder_;
  Floats inverse_;
  Floats highest_;  // less the zero point
  Words zero_point_;
  Codes lowest_;
  Ints order_;
  MatrixOf<std::byte> output_;
  MatrixOf<const std::byte> residual_;
  bool rounds_;
};

}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
