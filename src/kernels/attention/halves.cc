#include "kernels/attention/halves.h"

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/attention/halves.cc"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

[[gnu::flatten]] void to_bf16(const float* x, std::int16_t* halves, Index n) {
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    store(hn::ShiftRight<16>(hn::BitCast(kInts, nearest_bf16(load(x + i, count)))), halves + i);
  });
}

#if HWY_TARGET == HWY_AVX3
// AVX-512 BF16 rounds two vectors in one instruction, which Highway's target does not promise. It takes
// denormals as zero, as that CPU's product would.
[[gnu::flatten]] void to_bf16_in_hardware(const float* x, std::int16_t* halves, Index n) {
  Index i = 0;
  for (; i + 2 * kLanes <= n; i += 2 * kLanes) {
    __m512i both;
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(both) : "v"(load(x + i + kLanes).raw), "v"(load(x + i).raw));
    _mm512_storeu_si512(halves + i, both);
  }
  to_bf16(x + i, halves + i, n - i);
}
#else
constexpr auto to_bf16_in_hardware = to_bf16;
#endif

void round_in_place(float* x, Index n) {
  for (Index i = 0; i < n; i += kLanes) store(nearest_bf16(load(x + i)), x + i);
}

[[gnu::flatten]] void to_codes(const float* x, float scale, CodeRange range, std::int16_t* codes, Index n) {
  const Encoder encoder({scale, 0}, {-kInfinity, kInfinity}, range);
  for_each_vector(
      n, [&](Index i, auto count) HWY_ATTR { store(encoder.encode(load(x + i, count)), codes + i); });
}

void interleave(const std::int16_t* low, const std::int16_t* high, std::int32_t* lanes, Index n) {
  for (Index i = 0; i < n; i += kLanes) {
    const Ints both =
        hn::Or(hn::And(load(low + i), hn::Set(kInts, 0xffff)), hn::ShiftLeft<16>(load(high + i)));
    store(hn::IfThenElseZero(hn::FirstN(kInts, std::min(n - i, kLanes)), both), lanes + i);
  }
}

HWY_INLINE Floats load_integers(const float* sums) { return to_floats(hn::BitCast(kInts, load(sums))); }

[[gnu::flatten]] void scale_scores(float* scores, float row_scale, const float* key_scales, Index n) {
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    store(hn::Mul(load_integers(scores + i), hn::Mul(splat(row_scale), load(key_scales + i, count))),
          scores + i);
  });
}

// As integers, floats without a sign keep their order, and NaN lies above them all.
[[gnu::flatten]] float weigh(float* probabilities, const float* scales, Index n) {
  Ints largest = hn::Zero(kInts);
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    const Floats weighed = hn::Mul(load(probabilities + i, count), load(scales + i, count));
    store(weighed, probabilities + i);
    largest = hn::Max(largest, hn::BitCast(kInts, hn::Abs(weighed)));
  });
  return hn::GetLane(hn::BitCast(kFloats, hn::MaxOfLanes(kInts, largest)));
}

void add_sums(const float* sums, float scale, bool accumulate, float* results, Index n) {
  for (Index i = 0; i < n; i += kLanes) {
    const Floats values = hn::Mul(load_integers(sums + i), splat(scale));
    store(accumulate ? hn::Add(load(results + i), values) : values, results + i);
  }
}

constexpr HalfKernels kKernels = {to_bf16,      round_in_place, to_codes, interleave,
                                  scale_scores, weigh,          add_sums};
constexpr HalfKernels kBf16Kernels = {to_bf16_in_hardware, round_in_place, to_codes, interleave,
                                      scale_scores,        weigh,          add_sums};

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const bitwright::HalfKernels& bitwright::half_kernels(Isa isa) {
  return includes(isa, Isa::avx512_bf16) ? BITWRIGHT_COPY_FOR(isa, kBf16Kernels)
                                         : BITWRIGHT_COPY_FOR(isa, kKernels);
}
#endif
