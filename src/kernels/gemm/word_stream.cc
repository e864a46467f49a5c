#include "kernels/gemm/word_stream.h"

#include <algorithm>

#include "kernels/prefetch.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/word_stream.cc"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

// One step: two int16 on the left, by two int8 for each lane.
HWY_INLINE Ints multiply_pairs(const std::byte* left, const std::byte* weights) {
  std::int32_t pair = 0;
  std::memcpy(&pair, left, sizeof pair);
#if HWY_TARGET == HWY_AVX3
  const __m512i wide = _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(weights)));
  return Ints{_mm512_madd_epi16(_mm512_set1_epi32(pair), wide)};
#elif HWY_TARGET == HWY_AVX2
  const __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(weights)));
  return Ints{_mm256_madd_epi16(_mm256_set1_epi32(pair), wide)};
#else
  const Ints both = load(reinterpret_cast<const std::int16_t*>(weights));
  const Ints first = hn::ShiftRight<24>(hn::ShiftLeft<24>(both));
  return hn::Add(hn::Mul(first, hn::Set(kInts, static_cast<std::int16_t>(pair))),
                 hn::Mul(hn::ShiftRight<8>(both), hn::Set(kInts, pair >> 16)));
#endif
}

template <Index kSteps>
HWY_INLINE void add_steps(const std::byte* left, const std::byte* weights, Index width, std::int32_t* sums) {
  const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(weights) + kLookAhead;
  for (Index i = 0; i < 2 * width * kSteps; i += kCacheLine) prefetch_at(ahead + i);
  for (Index column = 0; column < width; column += kLanes) {
    Ints total = load(sums + column);
#pragma GCC unroll 4
    for (Index step = 0; step < kSteps; ++step)
      total = hn::Add(total, multiply_pairs(left + step * kLaneBytes, weights + 2 * (step * width + column)));
    store(total, sums + column);
  }
}

[[gnu::flatten]] void sum_panel(const std::byte* left, const std::byte* weights, Index width, Index steps,
                                std::int32_t* sums) {
  std::fill_n(sums, width, 0);
  Index step = 0;
  for (; step + 4 <= steps; step += 4)
    add_steps<4>(left + step * kLaneBytes, weights + 2 * step * width, width, sums);
  for (; step < steps; ++step)
    add_steps<1>(left + step * kLaneBytes, weights + 2 * step * width, width, sums);
}

constexpr auto kSumPanel = &sum_panel;

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void bitwright::stream_words(const RowBlock& left, const PackedWeights& weights, Index first, Index end,
                             const SumBlock& sums) {
  const auto sum_panel = BITWRIGHT_COPY_FOR(weights.kernel().isa, kSumPanel);
  const Index width = weights.kernel().panel_width;
  const Index first_step = first * weights.steps_per_chunk();
  const Index steps = std::min(end * weights.steps_per_chunk(), ceil_div(weights.depth(), 2)) - first_step;
  for (Index done = 0; done < sums.columns; done += width) {
    const std::byte* const panel = weights.stored((sums.first_column + done) / width, first).data();
    for (Index row = 0; row < sums.rows; ++row) {
      sum_panel(left.data + row * left.stride + first_step * kLaneBytes, panel, width, steps,
                reinterpret_cast<std::int32_t*>(sums.sums) + row * sums.stride + done);
    }
  }
}
#endif
