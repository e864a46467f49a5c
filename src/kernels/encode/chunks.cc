#include "kernels/encode/chunks.h"

#include <algorithm>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/encode/chunks.cc"
#include <hwy/foreach_target.h>

#include "kernels/encode/coders-inl.h"
#include "kernels/encode/minifloat_x86-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

// The CPU's own prefetcher stops at each page, and rests while we compute on what is in the cache.
HWY_INLINE void prefetch_ahead(const float* x) { __builtin_prefetch(x + 2 * kChunk, 0, 2); }

[[gnu::flatten]] float peak(const float* x, Index n) {
  const Ints peaks = reduce_vectors(
      n, ints(0),
      [&](Index i, auto count, Ints& most) HWY_ATTR {
        prefetch_ahead(x + i);
        most = hn::Max(most, magnitude_bits(load(x + i, count)));
      },
      [](Ints a, Ints b) HWY_ATTR { return hn::Max(a, b); });
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kInts, peaks)));
}

// Types of 16 bits.

constexpr hn::Rebind<std::uint16_t, hn::ScalableTag<float>> kHalves;
using Halves = hn::Vec<decltype(kHalves)>;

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
  const int dropped = 23 - mantissa_bits;
  const Ints parity = hn::And(shift_right(bits_of(values), ints(dropped)), ints(1));
  const Ints raised = hn::Add(hn::Add(bits_of(values), ints((1 << (dropped - 1)) - 1)), parity);
  return with_plain_nan(values, from_bits(hn::And(raised, ints(-(1 << dropped)))));
}

#if HWY_TARGET <= HWY_AVX2
constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> kFloat16s;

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

[[gnu::flatten]] void widen(const MatrixView& source, float* y, Index y_stride) {
  const auto run = [&]<class T>(const T* x, const auto& convert) HWY_ATTR {
    for (Index row = source.rows; row > 0; --row, x += source.row_stride, y += y_stride) {
      for_each_vector(source.columns, [&](Index i, auto count) HWY_ATTR {
        __builtin_prefetch(x + i + source.rows * source.row_stride, 0,
                           2);  // what the next call is likely to read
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

[[gnu::flatten]] void narrow(const float* x, DType dtype, std::uint16_t* codes, Index n) {
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    const Floats values = load(x + i, count);
    if (dtype == DType::f16) return store_halves(to_float16(values), codes + i, count);
    const Ints upper = shift_right(bits_of(with_mantissa(values, kBfloat16.mantissa_bits)), ints(16));
    store_halves(hn::DemoteTo(kHalves, upper), codes + i, count);
  });
}

// Before the scales.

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

[[gnu::flatten]] void rotate(float* values, Index n) {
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

[[gnu::flatten]] void round_mantissa(const float* x, int mantissa_bits, float* y, Index n) {
  for_each_vector(n, [&](Index i, auto count)
                         HWY_ATTR { store(with_mantissa(load(x + i, count), mantissa_bits), y + i, count); });
}

[[gnu::flatten]] void pack_first_stage(const Format& format, const float* x, float* y, Index n) {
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

// The scales.

// Makes one vector of `kCount`, in which neighbouring lanes hold the maxima of neighbouring parts.
template <Index kCount>
HWY_INLINE Ints fold_maxima(const Ints* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    const auto low = fold_maxima<kCount / 2>(vectors);
    const auto high = fold_maxima<kCount / 2>(vectors + kCount / 2);
    return hn::Max(ConcatEven(kInts, high, low), ConcatOdd(kInts, high, low));
  }
}

// `block_peaks` for the two commonest blocks, unrolled.
template <Index kKnownBlock>
HWY_INLINE Ints peaks_of_whole_blocks(const float* x) {
  Ints lanes[kLanes];
#pragma GCC unroll 16
  for (Index block = 0; block < kLanes; ++block) {
    lanes[block] = magnitude_bits(load(x + block * kKnownBlock));
#pragma GCC unroll 4
    for (Index i = kLanes; i < kKnownBlock; i += kLanes) {
      lanes[block] = hn::Max(lanes[block], magnitude_bits(load(x + block * kKnownBlock + i)));
    }
  }
  return fold_maxima<kLanes>(lanes);
}

// The bits of the greatest magnitudes of `kLanes` blocks. Those past the chunk's end are zero.
HWY_INLINE Ints block_peaks(const Chunk& chunk, Index first_block, Index length) {
  if (chunk.rows == 1 && (first_block + kLanes) * length <= chunk.columns) {
    if (length == 16) return peaks_of_whole_blocks<16>(chunk.values + first_block * 16);
    if (length == 32) return peaks_of_whole_blocks<32>(chunk.values + first_block * 32);
  }
  Ints lanes[kLanes];
  for (Ints& most : lanes) most = ints(0);
  for (Index row = 0; row < chunk.rows; ++row) {
    const float* const x = chunk.values + row * chunk.stride + first_block * length;
    const Index n = std::min(kLanes * length, chunk.columns - first_block * length);
    for (Index block = 0; block * length < n; ++block) {
      Ints most = lanes[block];
      for_each_vector(std::min(length, n - block * length), [&](Index i, auto count) HWY_ATTR {
        most = hn::Max(most, magnitude_bits(load(x + block * length + i, count)));
      });
      lanes[block] = most;
    }
  }
  return fold_maxima<kLanes>(lanes);
}

struct LaneScales {
  Floats multipliers;
  Floats scales;
  Ints bytes;
};

HWY_INLINE Floats greatest_float() { return splat(std::numeric_limits<float>::max()); }

// 2^(byte - 127), for bytes up to 254. The least is subnormal.
HWY_INLINE Floats e8m0_value(Ints bytes) {
  return from_bits(hn::Max(hn::ShiftLeft<23>(bytes), ints(1 << 22)));
}

HWY_INLINE LaneScales e8m0_scales(const Coding& coding, Ints peaks) {
  const int largest_exponent = (std::bit_cast<std::int32_t>(coding.largest) >> 23) - 127;
  Ints bytes = hn::Max(hn::Sub(hn::ShiftRight<23>(peaks), ints(largest_exponent)), ints(0));
  if (coding.format.scale_fit == ScaleFit::ceil) {
    const Ints wanted = bits_of(hn::Mul(from_bits(peaks), splat(1 / coding.largest)));
    const Ints raised = shift_right(hn::Add(hn::Min(wanted, ints(254 << 23)), ints(kFractionMask)), ints(23));
    bytes = hn::IfThenElseZero(hn::Gt(wanted, ints(1 << 22)), raised);
  }
  return {e8m0_value(hn::Sub(ints(254), bytes)), e8m0_value(bytes), bytes};
}

HWY_INLINE LaneScales e4m3_scales(const Coding& coding, Ints peaks, float outer_multiplier) {
  const MinifloatCoder e4m3(kE4m3, 448, false);
  const Floats wanted = hn::Mul(from_bits(peaks), splat(outer_multiplier * (1 / coding.largest)));
  const Floats scales = e4m3.nearest_value(wanted);
  const Floats multipliers = hn::Div(splat(1), hn::Mul(scales, splat(1 / outer_multiplier)));
  const Floats least = splat(std::numeric_limits<float>::denorm_min());
  return {clamp(multipliers, least, greatest_float()), scales, e4m3.nearest_code(wanted)};
}

HWY_INLINE LaneScales float_scales(const Coding& coding, Ints peaks) {
  const Floats floored = hn::Max(from_bits(peaks), splat(coding.format.amax_epsilon));
  Floats multipliers = hn::Div(splat(coding.largest), floored);
  multipliers = clamp(multipliers, splat(std::numeric_limits<float>::min()), greatest_float());
  if (coding.format.scale_type == ScaleType::power_of_two)
    multipliers = hn::And(multipliers, splat(kInfinity));
  multipliers = hn::IfThenElse(hn::Eq(floored, splat(0)), splat(1), multipliers);
  return {multipliers, hn::Div(splat(1), multipliers), ints(0)};
}

HWY_INLINE LaneScales integer_scales(const Coding& coding, Ints peaks) {
  const Floats least = splat(std::max(coding.format.min_scale, std::numeric_limits<float>::min()));
  const Floats scales = hn::Max(hn::Div(from_bits(peaks), splat(coding.largest)), least);
  return {hn::Div(splat(1), scales), scales, ints(0)};
}

HWY_INLINE LaneScales shared_exponents(Ints peaks) {
  const Floats exponents = from_bits(hn::And(peaks, ints(kExponentMask)));
  return {exponents, exponents, hn::ShiftRight<23>(peaks)};
}

HWY_INLINE LaneScales scales_for(const Coding& coding, Ints peaks, float outer_multiplier) {
  const ScaleType type = coding.format.scale_type;
  if (type == ScaleType::e8m0) return e8m0_scales(coding, peaks);
  if (type == ScaleType::e4m3) return e4m3_scales(coding, peaks, outer_multiplier);
  if (type == ScaleType::shared_exponent) return shared_exponents(peaks);
  return coding.format.element.is_float() ? float_scales(coding, peaks) : integer_scales(coding, peaks);
}

[[gnu::flatten]] bool choose_scales(const Coding& coding, const Chunk& chunk, float outer_multiplier,
                                    ChunkScales& scales) {
  const ScaleType type = coding.format.scale_type;
  const Index blocks = coding.blocks_in(chunk.columns);
  for (Index first = 0; first < blocks; first += kLanes) {
    const Ints peaks = block_peaks(chunk, first, coding.format.block);
    if (type != ScaleType::shared_exponent && !hn::AllTrue(kInts, hn::Lt(peaks, ints(kExponentMask))))
      return false;
    const LaneScales chosen = scales_for(coding, peaks, outer_multiplier);
    store(chosen.multipliers, scales.multipliers + first);
    store(chosen.scales, scales.scales + first);
    store(chosen.bytes, scales.bytes + first);
  }
  return true;
}

[[gnu::flatten]] void decode_scales(const Coding& coding, const std::uint8_t* bytes, Index blocks,
                                    ChunkScales& scales) {
  const ScaleType type = coding.format.scale_type;
  const MinifloatDecoder e4m3(kE4m3, 448);
  for_each_vector(blocks, [&](Index i, auto count) HWY_ATTR {
    const Ints codes = load(bytes + i, count);
    Floats values = type == ScaleType::e4m3 ? e4m3.value(codes) : from_bits(hn::ShiftLeft<23>(codes));
    if (type == ScaleType::e8m0) {
      values = from_bits(
          hn::IfThenElse(hn::Eq(codes, ints(255)), ints(kQuietNanBits), bits_of(e8m0_value(codes))));
    }
    store(values, scales.scales + i);
  });
}

// The elements.

template <class Body>
HWY_INLINE void with_coder(const Coding& coding, const Body& body) {
  if (coding.format.element.is_float()) return body(minifloat_coder(coding));
  if (coding.format.element.is_integer()) return body(IntegerCoder(coding));
  body(BlockFloatCoder(coding.format));
}

// `random_byte` / 256 for the columns from `first`.
HWY_INLINE Floats random_fractions(std::uint32_t key, Index first) {
  const Words steps = hn::Mul(hn::Iota(kWords, 0), hn::Set(kWords, kRandomStep));
  Words bits = hn::Add(steps, hn::Set(kWords, key + static_cast<std::uint32_t>(first) * kRandomStep));
  bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<16>(bits)), hn::Set(kWords, kRandomFirstFactor));
  bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<15>(bits)), hn::Set(kWords, kRandomSecondFactor));
  return hn::Mul(to_floats(hn::BitCast(kInts, hn::ShiftRight<24>(bits))), splat(1.0F / 256));
}

// Returns how many of the values it has encoded.
HWY_INLINE Index encode_minifloats_in_fours([[maybe_unused]] const Coding& coding,
                                            [[maybe_unused]] const float* x,
                                            [[maybe_unused]] const ChunkScales& scales,
                                            [[maybe_unused]] std::uint8_t* codes, [[maybe_unused]] Index n) {
  Index done = 0;
#if HWY_TARGET <= HWY_AVX2
  const PackingMinifloatCoder coder(coding);
  const int shift = coding.block_shift;
  for (; done + 4 * kLanes <= n; done += 4 * kLanes) {
#pragma GCC unroll 4
    for (Index line = 0; line < 4 * kLanes; line += 16) prefetch_ahead(x + done + line);
    const float* const multipliers = scales.multipliers + (done >> shift);
    const auto multiplier = [&](Index k)
                                HWY_ATTR { return splat(multipliers[k * kLanes / 16 * 16 >> shift]); };
    hn::StoreU(coder.encode(x + done, multiplier), kBytes, codes + done);
  }
#endif
  return done;
}

[[gnu::flatten]] void encode(const Coding& coding, const float* x, const ChunkScales& scales,
                             std::uint32_t random_key, std::uint8_t* codes, Index n) {
  const int shift = coding.block_shift;
  if (coding.format.element.bits == 16) {
    const IntegerCoder coder(coding);
    return for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
      store_halves(hn::DemoteTo(kHalves, coder.encode(load(x + i, count), {scales, i >> shift})),
                   codes + 2 * i, count);
    });
  }
  if (coding.format.rounding == CodeRounding::stochastic) {
    const MinifloatCoder coder = minifloat_coder(coding);
    return store_codes(n, codes, [&](Index i, auto count) HWY_ATTR {
      return coder.random_code(coder.scale(load(x + i, count), {scales, i >> shift}),
                               random_fractions(random_key, i));
    });
  }
  const Index done =
      coding.format.element.is_float() ? encode_minifloats_in_fours(coding, x, scales, codes, n) : 0;
  if (done == n) return;
  with_coder(coding, [&](const auto& coder) HWY_ATTR {
    store_codes(n - done, codes + done, [&](Index i, auto count) HWY_ATTR {
      prefetch_ahead(x + i);
      return coder.encode(load(x + done + i, count), {scales, (done + i) >> shift});
    });
  });
}

[[gnu::flatten]] void decode(const Coding& coding, const std::uint8_t* codes, const ChunkScales& scales,
                             float* y, Index n) {
  const Element& element = coding.format.element;
  const int shift = coding.block_shift;
  if (element.bits == 16) {
    const IntegerCoder coder(coding);
    return for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
      store(coder.decode(hn::PromoteTo(kInts, load_halves(codes + 2 * i, count)), {scales, i >> shift}),
            y + i, count);
    });
  }
  const auto run = [&](const auto& decoder) HWY_ATTR {
    for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
      store(decoder.decode(load(codes + i, count), {scales, i >> shift}), y + i, count);
    });
  };
  if (element.is_float()) return run(MinifloatDecoder(element.minifloat, coding.largest));
  if (element.is_integer()) return run(IntegerCoder(coding));
  run(BlockFloatCoder(coding.format));
}

[[gnu::flatten]] void round(const Coding& coding, const float* x, const ChunkScales& scales, float* y,
                            Index n) {
  const int shift = coding.block_shift;
  with_coder(coding, [&](const auto& coder) HWY_ATTR {
    for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
      store(coder.round(load(x + i, count), {scales, i >> shift}), y + i, count);
    });
  });
}

// Packing. Eight codes of any width fill whole bytes, and fit in a 64-bit word.

// In each field of `width` bits, the lowest `kept`.
constexpr std::uint64_t low_bits_of_fields(int width, int kept) {
  const std::uint64_t ones = width == 64 ? 1 : ~std::uint64_t{0} / ((std::uint64_t{1} << width) - 1);
  return ones * ((std::uint64_t{1} << kept) - 1);
}

constexpr hn::ScalableTag<std::uint64_t> kLongs;
constexpr auto kLongCodes = static_cast<Index>(8 * hn::MaxLanes(kLongs));
using Longs = hn::Vec<decltype(kLongs)>;

// Closes the gap between the two halves of each field of `kWidth` bits, whose low `used` bits are in use.
template <int kWidth>
HWY_INLINE Longs close_gaps(Longs words, int used) {
  const Longs low = hn::Set(kLongs, low_bits_of_fields(kWidth, kWidth / 2));
  return hn::Or(hn::And(low, words), hn::AndNot(low, words) >> hn::Set(kLongs, kWidth / 2 - used));
}

template <int kWidth>
HWY_INLINE Longs open_gaps(Longs words, int used) {
  const Longs low = hn::Set(kLongs, low_bits_of_fields(kWidth, used));
  return hn::Or(hn::And(low, words), hn::AndNot(low, words) << hn::Set(kLongs, kWidth / 2 - used));
}

// Changes the words that hold the codes from `begin` to `end`, and perhaps a few more.
template <class Change>
HWY_INLINE void change_words(std::uint8_t* codes, Index begin, Index end, const Change& change) {
  for (Index i = begin; i < end; i += kLongCodes) {
    auto* const words = reinterpret_cast<std::uint64_t*>(codes + i);
    hn::StoreU(change(hn::LoadU(kLongs, words)), kLongs, words);
  }
}

// Copies a whole word where that stays within the `room` bytes that are left.
HWY_INLINE void copy_word(void* to, const void* from, Index room) {
  if (room >= 8) {
    std::memcpy(to, from, 8);
  } else {
    std::memcpy(to, from, room);
  }
}

constexpr hn::ScalableTag<std::int16_t> kPairs;
constexpr hn::Rebind<std::uint8_t, hn::ScalableTag<std::int16_t>> kPackedPairs;
constexpr auto kPairCodes = static_cast<Index>(2 * hn::MaxLanes(kPairs));

[[gnu::flatten]] void pack(std::uint8_t* codes, int bits, std::uint8_t* packed, Index n) {
  std::fill(codes + n, codes + round_up(n, kLongCodes), 0);
  const bool is_vectorized = bits == 4 && kPairCodes >= 8;
  Index i = 0;
  for (; is_vectorized && i + kPairCodes <= n; i += kPairCodes) {
    const auto pairs = hn::LoadU(kPairs, reinterpret_cast<const std::int16_t*>(codes + i));
    const auto joined = hn::And(hn::Or(pairs, hn::ShiftRight<4>(pairs)), hn::Set(kPairs, 0xFF));
    hn::StoreU(hn::DemoteTo(kPackedPairs, joined), kPackedPairs, packed + i / 2);
  }
  change_words(codes, i, n, [&](Longs words) HWY_ATTR {
    return close_gaps<64>(close_gaps<32>(close_gaps<16>(words, bits), 2 * bits), 4 * bits);
  });
  const Index bytes = ceil_div(n * bits, 8);
  for (Index place = i / 8 * bits; i < n; i += 8, place += bits)
    copy_word(packed + place, codes + i, bytes - place);
}

[[gnu::flatten]] void unpack(const std::uint8_t* packed, int bits, std::uint8_t* codes, Index n) {
  const bool is_vectorized = bits == 4 && kPairCodes >= 8;
  Index i = 0;
  for (; is_vectorized && i + kPairCodes <= n; i += kPairCodes) {
    const auto joined = hn::PromoteTo(kPairs, hn::LoadU(kPackedPairs, packed + i / 2));
    const auto pairs = hn::And(hn::Or(joined, hn::ShiftLeft<4>(joined)), hn::Set(kPairs, 0x0F0F));
    hn::StoreU(pairs, kPairs, reinterpret_cast<std::int16_t*>(codes + i));
  }
  const Index begin = i;
  const Index bytes = ceil_div(n * bits, 8);
  for (Index place = i / 8 * bits; i < n; i += 8, place += bits)
    copy_word(codes + i, packed + place, bytes - place);
  change_words(codes, begin, n, [&](Longs words) HWY_ATTR {
    const Longs used = hn::And(words, hn::Set(kLongs, low_bits_of_fields(64, 8 * bits)));
    return open_gaps<16>(open_gaps<32>(open_gaps<64>(used, 4 * bits), 2 * bits), bits);
  });
}

constexpr ChunkKernels kKernels = {
    peak,   widen,  narrow, rotate, round_mantissa, pack_first_stage, choose_scales, decode_scales,
    encode, decode, round,  pack,   unpack};

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitwright {

Coding::Coding(const Format& source)
    : format(source),
      largest(largest_element(source)),
      block_shift(std::countr_zero(static_cast<std::uint64_t>(source.has_blocks() ? source.block : kChunk))),
      codes(source.element.is_integer() ? code_range(source) : CodeRange{}),
      unit(source.element.is_integer() ? integer_unit(source) : 1) {}

bool Coding::serves(const Format& format) {
  const Element& element = format.element;
  if (!format.is_scaled()) return false;
  if (format.has_blocks() && (format.block < kLeastTunedBlock || kChunk % format.block != 0)) return false;
  if (element.is_float())
    return element.bits <= 8 && element.minifloat.specials != SpecialValues::nan_at_minus_zero;
  return (element.bits <= 8 || element.bits == 16) && format.rounding == CodeRounding::nearest;
}

const ChunkKernels& chunk_kernels(Isa isa) { return BITWRIGHT_COPY_FOR(isa, kKernels); }

}  // namespace bitwright
#endif
