#include "kernels/conv/depthwise_tiles.h"

#include <algorithm>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv/depthwise_tiles.cc"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

// Sums that are held in registers at once, beside three weights and an input.
constexpr int kMostPixels = HWY_TARGET == HWY_AVX2 ? 12 : 14;
// 256 products of a code and a centred weight stay below 2^24, where floats hold every integer.
constexpr Index kExactTaps = 256;

// Highway's conversion spends three more instructions on values out of range, of which there are none here.
HWY_INLINE Ints to_whole_numbers(Floats values) {
#if HWY_TARGET == HWY_AVX3
  return Ints{_mm512_maskz_cvtps_epi32(0xffff, values.raw)};
#elif HWY_TARGET == HWY_AVX2
  return Ints{_mm256_cvtps_epi32(values.raw)};
#else
  return hn::ConvertTo(kInts, values);
#endif
}

template <class Input, class Count>
HWY_INLINE void fill_with(const TileFill& job, Count count) {
  // Copies, which the stores cannot change.
  const std::byte* const* const pixels = job.pixels;
  const Index channel = job.first_channel;
  const Index size = job.count;
  float* const tile = job.tile;
  const auto pixel = [&](Index i) HWY_ATTR {
    const auto values = load(reinterpret_cast<const Input*>(pixels[i]) + channel, count);
    if constexpr (std::is_same_v<Input, float>) {
      return values;
    } else {
      return to_floats(values);
    }
  };
#pragma GCC unroll 4
  for (Index i = 0; i < size; ++i) store(pixel(i), tile + i * kLanes);
  if (job.sources == nullptr) return;
  // The first plane holds the channels as they came, so it is made last.
  for (Index plane = job.planes - 1; plane >= 0; --plane) {
    const auto order = hn::SetTableIndices(kFloats, job.sources + plane * kLanes);
    float* const target = tile + plane * size * kLanes;
#pragma GCC unroll 4
    for (Index i = 0; i < size * kLanes; i += kLanes)
      store(hn::TableLookupLanes(load(tile + i), order), target + i);
  }
}

template <class Input>
[[gnu::flatten]] void fill_tile(const TileFill& job) {
  if (job.channels >= kLanes) return fill_with<Input>(job, Whole());
  fill_with<Input>(job, job.channels);
}

// kTaps taps that read neighbouring vectors, so that each load serves them all.
template <int kTaps, int kPixels>
HWY_INLINE void add_taps(const float* inputs, const float* weights, Floats (&sums)[kPixels]) {
  Floats factors[kTaps];
#pragma GCC unroll 3
  for (int tap = 0; tap < kTaps; ++tap) factors[tap] = load(weights + tap * kLanes);
#pragma GCC unroll 16
  for (int i = 0; i < kPixels + kTaps - 1; ++i) {
    Floats input = load(inputs + i * kLanes);
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
    if constexpr (kTaps > 1) asm("" : "+v"(input.raw));  // or GCC would load it again for each tap
#endif
#pragma GCC unroll 3
    for (int tap = 0; tap < kTaps; ++tap) {
      if (i >= tap && i - tap < kPixels) sums[i - tap] = hn::MulAdd(input, factors[tap], sums[i - tap]);
    }
  }
}

// kPixels pixels from `x` on, in every line. Each sum takes its taps in order.
template <class Sum, int kPixels>
[[gnu::flatten, gnu::noinline]] void sum_strip(const TileSums& job, Index x) {
  const Index* const offsets = job.offsets;
  const Index stride = job.pixel_stride;
  const Index most_taps = std::is_same_v<Sum, float> ? job.taps : kExactTaps;
  for (Index first = 0; first < job.taps; first += most_taps) {
    const Index end = std::min(first + most_taps, job.taps);
    for (Index line = 0; line < job.lines; ++line) {
      const float* const tile = job.tile + line * job.line_stride + x * kLanes;
      Floats sums[kPixels];
#pragma GCC unroll 14
      for (Floats& sum : sums) sum = splat(0);
      for (Index tap = first; tap < end;) {
        const bool is_three = job.joined[tap] != 0 && tap + 3 <= end;
        if (is_three) {
          add_taps<3>(tile + offsets[tap], job.weights + tap * kLanes, sums);
        } else {
          add_taps<1>(tile + offsets[tap], job.weights + tap * kLanes, sums);
        }
        tap += is_three ? 3 : 1;
      }
      Sum* const place = reinterpret_cast<Sum*>(job.sums) + (line * job.width + x) * stride;
      if constexpr (std::is_same_v<Sum, float>) {
#pragma GCC unroll 14
        for (int i = 0; i < kPixels; ++i) store(sums[i], place + i * stride);
      } else if (first == 0) {
#pragma GCC unroll 14
        for (int i = 0; i < kPixels; ++i) store(to_whole_numbers(sums[i]), place + i * stride);
      } else {
#pragma GCC unroll 14
        for (int i = 0; i < kPixels; ++i)
          store(hn::Add(to_whole_numbers(sums[i]), load(place + i * stride)), place + i * stride);
      }
    }
  }
}

template <class Sum, int kPixels = kMostPixels>
HWY_INLINE void sum_strip_of(Index pixels, const TileSums& job, Index x) {
  if (pixels == kPixels) return sum_strip<Sum, kPixels>(job, x);
  if constexpr (kPixels > 1) sum_strip_of<Sum, kPixels - 1>(pixels, job, x);
}

template <class Sum>
void sum_tile(const TileSums& job) {
  for (Index x = 0; x < job.width;) {
    // A few sums would wait on their own additions, so the last two strips share what is left.
    const Index left = job.width - x;
    const Index pixels = left >= Index{2} * kMostPixels ? kMostPixels : left > kMostPixels ? left / 2 : left;
    sum_strip_of<Sum>(pixels, job, x);
    x += pixels;
  }
}

constexpr DepthwiseKernels kOnFloats = {kLanes, fill_tile<float>, sum_tile<float>};
constexpr DepthwiseKernels kOnCodes = {kLanes, fill_tile<std::uint8_t>, sum_tile<std::int32_t>};

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitwright {

const DepthwiseKernels& depthwise_kernels(bool on_codes) {
  return on_codes ? BITWRIGHT_COPY_FOR(active_isa(), kOnCodes) : BITWRIGHT_COPY_FOR(active_isa(), kOnFloats);
}

}  // namespace bitwright
#endif
