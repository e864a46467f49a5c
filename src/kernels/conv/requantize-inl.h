// From a tile of integer sums in registers to the next layer's codes, for x86. The floats on the way are
// those of gemm/epilogue.cc, bit for bit. Only the last steps differ: they work on packed words and bytes.
#if defined(BITWRIGHT_REQUANTIZE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BITWRIGHT_REQUANTIZE_INL
#undef BITWRIGHT_REQUANTIZE_INL
#else
#define BITWRIGHT_REQUANTIZE_INL
#endif

#include <array>
#include <new>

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

/// For `permute_lanes`: takes the lanes for a matrix of kRows rows, and transposes it.
template <Index kRows>
HWY_INLINE Ints dealing_order() {
  HWY_ALIGN static constexpr auto kOrder = [] {
    std::array<std::int32_t, kLanes> order{};
    for (Index i = 0; i < kLanes; ++i)
      order[i] = static_cast<std::int32_t>(i % kRows * (kLanes / kRows) + i / kRows);
    return order;
  }();
  return load(kOrder.data());
}

/// `Encoder::encode` for a few vectors at once, with a clamp or no activation.
class Packer {
 public:
  HWY_INLINE Packer(Scaling scaling, const Activation& activation)
      : inverse_(splat(1 / scaling.scale)),
        zero_point_(hn::Set(kWords, static_cast<std::int16_t>(scaling.zero_point))) {
    const bool clamps = activation.kind == Activation::Kind::clamp;
    const Encoder encoder(scaling,
                          clamps ? Range{activation.alpha, activation.beta} : Range{-kInfinity, kInfinity});
    lowest_ = hn::Set(kCodes, static_cast<std::uint8_t>(hn::GetLane(encoder.encode(splat(-kInfinity)))));
    highest_ = to_floats(hn::Sub(encoder.encode(splat(kInfinity)), hn::Set(kInts, scaling.zero_point)));
    order_ = dealing_order<kLanes / 4>();
  }

  /// Rounding is monotone, so the clamp may come after it. The minimum lets NaN through, to the lowest code.
  template <int kVectors>
  HWY_INLINE Codes encode(const Floats (&values)[kVectors]) const {
    const auto whole = [&](int v) HWY_ATTR {
      return nearest(hn::Min(highest_, hn::Mul(values[v < kVectors ? v : 0], inverse_)));
    };
    const Words first = hn::SaturatedAdd(pack(whole(0), whole(1)), zero_point_);
    const Words second = kVectors > 2 ? hn::SaturatedAdd(pack(whole(2), whole(3)), zero_point_) : first;
    return hn::BitCast(kCodes,
                       permute_lanes(hn::BitCast(kInts, hn::Max(pack(first, second), lowest_)), order_));
  }

 private:
  Floats inverse_;
  Floats highest_;  // less the zero point
  Words zero_point_;
  Codes lowest_;
  Ints order_;
};

/// All that one layer's tiles need. The terms of its columns follow it in memory.
class Recipe {
 public:
  HWY_INLINE Recipe(const Epilogue& epilogue, Scaling input, const ColumnTerms& terms, Index columns)
      : rounding_(epilogue.rounding.value_or(Scaling{})),
        decoder_(epilogue.residual.scaling),
        packer_(epilogue.output.scaling, epilogue.activation),
        output_(epilogue.output),
        residual_(epilogue.residual),
        rounds_(epilogue.rounding.has_value()) {
    for_each_vector(columns, [&](Index i, auto count) HWY_ATTR {
      const Ints bias =
          epilogue.integer_bias != nullptr ? load(epilogue.integer_bias + i, count) : hn::Zero(kInts);
      new (reinterpret_cast<Terms*>(this + 1) + i / kLanes)
          Terms{hn::Sub(bias, hn::Mul(hn::Set(kInts, input.zero_point), load(terms.sums + i, count))),
                hn::Mul(splat(input.scale), load(terms.scales + i, count)),
                epilogue.bias != nullptr ? load(epilogue.bias + i, count) : splat(0)};
    });
  }

  /// Of one vector of columns.
  struct Terms {
    Ints start;  ///< what the sums start from
    Floats scale;
    Floats bias;
  };

  /// Where the next tile of a panel goes.
  struct Place {
    const Terms* terms = nullptr;
    std::uint8_t* output = nullptr;
    const std::uint8_t* residual = nullptr;
    Index columns = 0;
  };

  HWY_INLINE Place place(Index row, Index column, Index columns) const {
    const auto* const residual = reinterpret_cast<const std::uint8_t*>(residual_.data);
    return {reinterpret_cast<const Terms*>(this + 1) + column / kLanes,
            reinterpret_cast<std::uint8_t*>(output_.data) + row * output_.stride + column,
            residual != nullptr ? residual + row * residual_.stride + column : nullptr, columns};
  }

  template <int kRows>
  HWY_INLINE void prefetch_residual(const Place& place) const {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) __builtin_prefetch(place.residual + i * residual_.stride);
  }

  /// Each stage takes the whole tile, so that its constants are loaded once. `place` moves on.
  template <int kRows, int kVectors>
  HWY_INLINE void write(const Sum (&sums)[kRows][kVectors], Place& place) const {
    Floats values[kRows][kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        values[i][v] = hn::MulAdd(to_floats(as_ints(sums[i][v])), place.terms[v].scale, place.terms[v].bias);
    }
    if (place.residual != nullptr) add_residual(values, place);
    const Packer packer = packer_;  // copies, which the stores cannot change
    const Index stride = output_.stride;
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i, place.output += stride)
      store_first(packer.encode(values[i]), place.output, place.columns);
  }

 private:
  template <int kRows, int kVectors>
  HWY_INLINE void add_residual(Floats (&values)[kRows][kVectors], Place& place) const {
    if (rounds_) {
#pragma GCC unroll 8
      for (auto& row : values) {
#pragma GCC unroll 4
        for (Floats& value : row) value = rounding_.round(value);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i, place.residual += residual_.stride) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const std::uint8_t* const codes = place.residual + v * kLanes;
        const Ints loaded = v + 1 < kVectors ? load(codes) : load_first(codes, place.columns - v * kLanes);
        values[i][v] = hn::Add(values[i][v], decoder_.decode(loaded));
      }
    }
  }

  Encoder rounding_;
  Encoder decoder_;
  Packer packer_;
  MatrixOf<std::byte> output_;
  MatrixOf<const std::byte> residual_;
  bool rounds_;
};

}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
