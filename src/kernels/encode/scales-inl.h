// The loops of `ChunkKernels` that find maxima and choose scales. A lane holds one block. Each rule equals
// its namesake in formats/scales.cc.
#if defined(BITWRIGHT_SCALES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BITWRIGHT_SCALES_INL
#undef BITWRIGHT_SCALES_INL
#else
#define BITWRIGHT_SCALES_INL
#endif

#include "kernels/encode/coders-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {

// A long run is read at several places in turn, which keeps more requests to memory in flight.
[[gnu::flatten]] inline float peak(const float* x, Index n) {
  constexpr Index kStreams = 8;
  const Index stream = n < kChunk ? 0 : n / kStreams / kLineValues * kLineValues;
  Ints most = ints(0);
  for (Index i = 0; i < stream; i += kLanes) {
    Ints here = ints(0);
#pragma GCC unroll 8
    for (Index place = 0; place < kStreams; ++place) {
      here = hn::Max(here, magnitude_bits(load(x + place * stream + i)));
    }
    most = hn::Max(most, here);
  }
  const float* const rest = x + kStreams * stream;
  for_each_vector(n - kStreams * stream, [&](Index i, auto count) HWY_ATTR {
    most = hn::Max(most, magnitude_bits(load(rest + i, count)));
  });
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kInts, most)));
}

// Halves the lanes that each of two vectors takes, by maxima. Shuffles within 128-bit parts are the cheap
// ones, so the first two levels, which do most of the work, use those.
template <Index kCount, class V>
HWY_INLINE V fold_pair(V a, V b) {
  if constexpr (kCount == 2) {
    return hn::Max(InterleaveLower(kInts, a, b), InterleaveUpper(kInts, a, b));
  } else if constexpr (kCount == 4) {
    const auto wide_a = hn::BitCast(kLongs, a);
    const auto wide_b = hn::BitCast(kLongs, b);
    return hn::Max(hn::BitCast(kInts, InterleaveLower(kLongs, wide_a, wide_b)),
                   hn::BitCast(kInts, InterleaveUpper(kLongs, wide_a, wide_b)));
  } else {
#if HWY_TARGET == HWY_AVX3
    return hn::Max(V{_mm512_maskz_shuffle_i32x4(0xFFFF, a.raw, b.raw, 0x88)},
                   V{_mm512_maskz_shuffle_i32x4(0xFFFF, a.raw, b.raw, 0xDD)});
#else
    return hn::Max(ConcatLowerLower(kInts, b, a), ConcatUpperUpper(kInts, b, a));
#endif
  }
}

// For `kLanes` vectors, lane i of the result is the greatest lane of vector i.
template <Index kCount>
HWY_INLINE Ints fold_maxima(const Ints* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    return fold_pair<kCount>(fold_maxima<kCount / 2>(vectors), fold_maxima<kCount / 2>(vectors + kCount / 2));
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

// The peaks and the scales have a loop each, as either is a long chain of dependent instructions, and only
// short loops overlap their turns.
[[gnu::flatten]] inline bool choose_scales(const Coding& coding, const Chunk& chunk, float outer_multiplier,
                                           ChunkScales& __restrict scales) {
  const Index vectors = ceil_div(coding.blocks_in(chunk.columns), kLanes);
  const Index early_values = std::min(kLanes * coding.format.block, kChunk) / kLineValues * kEarlyLines;
  Ints peaks[kChunkBlocks / kLanes];
  Ints greatest = ints(0);
  for (Index v = 0; v < vectors; ++v) {
    for (Index i = 0; i < early_values; i += kLineValues) prefetch_ahead(chunk.values + v * early_values + i);
    peaks[v] = block_peaks(chunk, v * kLanes, coding.format.block);
    greatest = hn::Max(greatest, peaks[v]);
  }
  const auto store_all = [&](const auto& scales_for) HWY_ATTR {
    for (Index v = 0; v < vectors; ++v) {
      const LaneScales chosen = scales_for(peaks[v]);
      store(chosen.multipliers, scales.multipliers + v * kLanes);
      store(chosen.scales, scales.scales + v * kLanes);
      store(chosen.bytes, scales.bytes + v * kLanes);
    }
    return true;
  };
  const ScaleType type = coding.format.scale_type;
  if (type == ScaleType::shared_exponent)
    return store_all([](Ints each) HWY_ATTR { return shared_exponents(each); });
  if (!hn::AllTrue(kInts, hn::Lt(greatest, ints(kExponentMask)))) return false;
  if (type == ScaleType::e8m0)
    return store_all([&](Ints each) HWY_ATTR { return e8m0_scales(coding, each); });
  if (type == ScaleType::e4m3) {
    return store_all([&](Ints each) HWY_ATTR { return e4m3_scales(coding, each, outer_multiplier); });
  }
  if (coding.format.element.is_float()) {
    return store_all([&](Ints each) HWY_ATTR { return float_scales(coding, each); });
  }
  return store_all([&](Ints each) HWY_ATTR { return integer_scales(coding, each); });
}

[[gnu::flatten]] inline void decode_scales(const Coding& coding, const std::uint8_t* bytes, Index blocks,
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

}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
