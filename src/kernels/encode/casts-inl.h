// The loops of `ChunkKernels` that need no scale: types of 16 bits, the rotation, and the packer's first
// stage.
#if defined(BITWRIGHT_CASTS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BITWRIGHT_CASTS_INL
#undef BITWRIGHT_CASTS_INL
#else
#define BITWRIGHT_CASTS_INL
#endif

#include "kernels/encode/bits-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {

inline constexpr hn::Rebind<std::uint16_t, hn::ScalableTag<float>> kHalves;
using Halves = hn::Vec<hn::Rebind<std::uint16_t, hn::ScalableTag<float>>>;

HWY_INLINE Halves load_halves(const void* source, Index count) {
  if (count == kLanes) return hn::LoadU(kHalves, static_cast<const std::uint16_t*>(source));
  std::uint16_t padded[kLanes] = {};
  std::memcpy(padded, source, 2 * count);
  return hn::LoadU(kHalves, padded);
}

HWY_INLINE void store_halves(Halves halves, void* target, Index count) {
  if (count == kLanes) return hn::StoreU(halves, kHalves, static_cast<std::uint16_t*>(target));
  std::uint16_t padded[kLanes];
  hn::StoreU(halves, kHalves, padded);
  std::memcpy(target, padded, 2 * count);
}

// A NaN keeps its sign alone.
HWY_INLINE Floats with_plain_nan(Floats values, Floats results) {
  const Ints plain = hn::Or(sign_bits(bits_of(values)), ints(kQuietNanBits));
  return hn::IfThenElse(hn::Eq(values, values), results, from_bits(plain));
}

// Rounds to nearest, with ties to even.
HWY_INLINE Floats with_mantissa(Floats values, int mantissa_bits) {
  return with_plain_nan(values, from_bits(round_mantissa(bits_of(values), mantissa_bits)));
}

#if HWY_TARGET <= HWY_AVX2
inline constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> kFloat16s;

HWY_INLINE Floats from_float16(Halves codes) {
  const Floats values = hn::PromoteTo(kFloats, hn::BitCast(kFloat16s, codes));
  return with_plain_nan(values, values);
}
HWY_INLINE Halves to_float16(Floats values) {
  return hn::BitCast(kHalves, hn::DemoteTo(kFloat16s, with_plain_nan(values, values)));
}
#else  // Highway's stand-ins for these instructions neither round to even nor keep infinities.
HWY_INLINE Floats from_float16(Halves codes) {
  std::uint16_t narrow[kLanes];
  float wide[kLanes];
  hn::StoreU(codes, kHalves, narrow);
  decode_float16(narrow, wide, kLanes);
  return with_plain_nan(load(wide), load(wide));
}
HWY_INLINE Halves to_float16(Floats values) {
  float wide[kLanes];
  std::uint16_t narrow[kLanes];
  store(values, wide);
  encode_float16(wide, narrow, kLanes);
  return hn::LoadU(kHalves, narrow);
}
#endif

[[gnu::flatten]] inline void widen(const MatrixView& source, float* y, Index y_stride) {
  const Index to_next_call = source.rows * source.row_stride;  // which is likely to read the next rows
  const auto run = [&]<class T>(const T* x, const auto& convert) HWY_ATTR {
    for (Index row = source.rows; row > 0; --row, x += source.row_stride, y += y_stride) {
      for_each_vector(source.columns, [&](Index i, auto count) HWY_ATTR {
        __builtin_prefetch(x + i + to_next_call, 0, 2);
        store(convert(x + i, count), y + i, count);
      });
    }
  };
  if (source.dtype == DType::f32) {
    return run(static_cast<const float*>(source.data),
               [](const float* x, auto count) HWY_ATTR { return load(x, count); });
  }
  const bool is_float16 = source.dtype == DType::f16;
  run(static_cast<const std::uint16_t*>(source.data), [&](const std::uint16_t* x, Index count) HWY_ATTR {
    const Halves codes = load_halves(x, count);
    return is_float16 ? from_float16(codes) : from_bits(hn::ShiftLeft<16>(hn::PromoteTo(kInts, codes)));
  });
}

[[gnu::flatten]] inline void narrow(const float* x, DType dtype, std::uint16_t* codes, Index n) {
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    const Floats values = load(x + i, count);
    if (dtype == DType::f16) return store_halves(to_float16(values), codes + i, count);
    const Ints upper = shift_right(bits_of(with_mantissa(values, kBfloat16.mantissa_bits)), ints(16));
    store_halves(hn::DemoteTo(kHalves, upper), codes + i, count);
  });
}

// `factor`, negated in the lanes whose position in their run of 16 has its bit set in the mask.
HWY_INLINE Floats signed_by(std::uint32_t mask, Index first_lane, float factor) {
  const Ints bit =
      hn::And(shift_right(ints(static_cast<std::int32_t>(mask)), hn::Iota(kInts, first_lane)), ints(1));
  return hn::Xor(splat(factor), from_bits(hn::ShiftLeft<31>(bit)));
}

// One stage of the Hadamard transform, on the vectors of a run of 16.
template <int kDistance>
HWY_INLINE void butterflies(Floats* run) {
#pragma GCC unroll 16
  for (Index i = 0; i < 16 / kLanes; ++i) {
    if constexpr (kDistance < kLanes) {
      constexpr std::uint32_t kUpperHalves = 0xFFFF / ((1U << kDistance) + 1) << kDistance;
      const auto partners = hn::IndicesFromVec(kFloats, hn::Xor(hn::Iota(kInts, 0), ints(kDistance)));
      run[i] = hn::MulAdd(run[i], signed_by(kUpperHalves, 0, 1), hn::TableLookupLanes(run[i], partners));
    } else if ((i * kLanes & kDistance) == 0) {
      Floats& partner = run[i + kDistance / kLanes];
      const Floats sum = hn::Add(run[i], partner);
      partner = hn::Sub(run[i], partner);
      run[i] = sum;
    }
  }
}

[[gnu::flatten]] inline void rotate(float* values, Index n) {
  for (float* start = values; start < values + n; start += 16) {
    Floats run[16 / kLanes];
#pragma GCC unroll 16
    for (Index i = 0; i < 16; i += kLanes)
      run[i / kLanes] = hn::Mul(load(start + i), signed_by(kHadamardSigns, i, 0.25F));
    butterflies<1>(run);
    butterflies<2>(run);
    butterflies<4>(run);
    butterflies<8>(run);
#pragma GCC unroll 16
    for (Index i = 0; i < 16; i += kLanes) {
      const Floats rotated = run[i / kLanes];
      store(hn::IfThenElse(hn::IsNaN(rotated), from_bits(ints(kQuietNanBits)), rotated), start + i);
    }
  }
}

[[gnu::flatten]] inline void round_mantissa(const float* x, int mantissa_bits, float* y, Index n) {
  for_each_vector(n, [&](Index i, auto count)
                         HWY_ATTR { store(with_mantissa(load(x + i, count), mantissa_bits), y + i, count); });
}

[[gnu::flatten]] inline void pack_first_stage(const Format& format, const float* x, float* y, Index n) {
  const bool is_from_16 = format.packer == Packer::dev16 || format.packer == Packer::dev16_precise;
  const bool is_default_path = format.packer == Packer::dev32 || format.packer == Packer::dev16;
  const bool keeps_nan = format.has_blocks() && format.packer == Packer::dev32_precise;
  const Ints least = ints(is_from_16 ? 1 << 23 : 0);
  const Ints most = ints(keeps_nan ? kMagnitudeMask : kExponentMask);
  const Ints half = ints(format.has_blocks() ? 0 : 0x8000);
  const Ints odd = ints(format.has_blocks() && is_default_path ? 0x10000 : 0);
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    const Floats values = load(x + i, count);
    Ints magnitude = hn::Min(magnitude_bits(values), most);
    magnitude = hn::IfThenZeroElse(hn::Lt(magnitude, least), magnitude);
    magnitude = hn::And(hn::Add(hn::Add(magnitude, half), hn::And(magnitude, odd)), ints(-0x10000));
    const Ints pattern = hn::Or(magnitude, sign_bits(bits_of(values)));
    store(from_bits(hn::IfThenZeroElse(hn::Lt(magnitude, ints(1 << 23)), pattern)), y + i, count);
  });
}

}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
