#include "kernels/attention/softmax.h"

#include <algorithm>

#include "kernels/prefetch.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/attention/softmax.cc"
#include <hwy/foreach_target.h>

#include "kernels/vector/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

// e^(x - greatest), within 3e-7. Below 2^-100 it is zero: smaller probabilities would make denormal products,
// which are slow.
HWY_INLINE Floats probability(Floats x, Floats greatest) {
  const Floats power = hn::Mul(hn::Sub(x, greatest), splat(std::numbers::log2e_v<float>));
#if HWY_TARGET == HWY_AVX3
  // One instruction takes the fraction above the floor, and one multiplies by 2 to the floor.
  const Floats fraction{_mm512_maskz_reduce_ps(0xffff, power.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
  const Floats factor =
      polynomial(fraction, 1.0F, 0.693151312F, 0.240164450F, 0.0557999131F, 0.00901703032F, 0.00186713007F);
  const __mmask16 counts = _mm512_cmp_ps_mask(power.raw, splat(-100).raw, _CMP_NLE_UQ);
  return Floats{_mm512_maskz_scalef_ps(counts, factor.raw, power.raw)};
#else
  return hn::IfThenZeroElse(hn::Le(power, splat(-100)), exp2_in_range(power));
#endif
}

template <bool kHasAddends>
HWY_INLINE Floats scale_scores(float* scores, float scale, const float* addends, Index n, Floats so_far) {
  const auto step = [&](Index i, auto count, Floats& greatest) HWY_ATTR {
    Floats score = load(scores + i);
    score = kHasAddends ? hn::MulAdd(score, splat(scale), load(addends + i, count))
                        : hn::Mul(score, splat(scale));
    score = pad(score, splat(-kInfinity), count);
    store(score, scores + i);
    greatest = hn::Max(score, greatest);  // a NaN may be missed here; it reaches the sum anyway
  };
  return reduce_vectors(n, so_far, step, [](Floats a, Floats b) HWY_ATTR { return hn::Max(a, b); });
}

[[gnu::flatten]] void find_greatest(float* scores, float scale, const float* addends, Index n,
                                    RunningSoftmax& row) {
  Floats greatest = load(row.lane_maxima);
  if (n > 0) {
    greatest = addends != nullptr ? scale_scores<true>(scores, scale, addends, n, greatest)
                                  : scale_scores<false>(scores, scale, addends, n, greatest);
    store(greatest, row.lane_maxima);
  }
  row.previous = row.greatest;
  // The portable tiles fill several lanes, even where these vectors have one.
  row.greatest =
      kLanes == 1 ? std::ranges::max(row.lane_maxima) : hn::GetLane(hn::MaxOfLanes(kFloats, greatest));
}

// One chain of additions, so that hidden keys at the end of a row cannot change the bits of its sum.
[[gnu::flatten]] void exponentiate(float* scores, Index n, Index end, RunningSoftmax& row, float* results,
                                   Index width) {
  const Floats greatest = splat(row.greatest);
  Floats sums = load(row.sums);
  if (width > 0 && row.greatest != row.previous) {
    const Floats factor = probability(splat(row.previous), greatest);
    sums = hn::Mul(sums, factor);
    for (Index i = 0; i < width; i += kLanes) store(hn::Mul(load(results + i), factor), results + i);
  }
  Index i = 0;
#pragma GCC unroll 2
  for (; i < n; i += kLanes) {
    const Floats weights = probability(load(scores + i), greatest);
    store(weights, scores + i);
    sums = hn::Add(sums, weights);
  }
  for (; i < end; i += kLanes) store(splat(0), scores + i);
  store(sums, row.sums);
}

[[gnu::flatten]] float normalize(const RunningSoftmax& row, const float* results, float* target,
                                 Index width) {
  const float sum = hn::GetLane(hn::SumOfLanes(kFloats, load(row.sums)));
  const Floats inverse = splat(1 / sum);
  for_each_vector(width, [&](Index i, auto count)
                             HWY_ATTR { store(hn::Mul(load(results + i), inverse), target + i, count); });
  return sum;
}

[[gnu::flatten]] void select(const std::uint8_t* flags, bool keeps_where_true, float fill, float scale,
                             const float* addends, float* scores, Index n) {
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    const auto is_false = hn::RebindMask(kFloats, hn::Eq(load(flags + i, count), hn::Zero(kInts)));
    const Floats score =
        hn::MulAdd(load(scores + i), splat(scale), addends != nullptr ? load(addends + i, count) : splat(0));
    store(keeps_where_true ? hn::IfThenElse(is_false, splat(fill), score)
                           : hn::IfThenElse(is_false, score, splat(fill)),
          scores + i);
  });
}

[[gnu::flatten]] void widen(const std::uint16_t* halves, float* values, Index n) {
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    store(hn::BitCast(kFloats, hn::ShiftLeft<16>(load(halves + i, count))), values + i, count);
  });
}

Index end_above(const float* values, float bound, Index n) {
  while (n >= kLanes && hn::AllTrue(kFloats, hn::Le(load(values + n - kLanes), splat(bound)))) n -= kLanes;
  while (n > 0 && values[n - 1] <= bound) --n;
  return n;
}

// A long cache comes from memory, in runs that are too short for the CPU to fetch them in time.
HWY_INLINE void fetch_later_row(const float* place, Index stride) {
  constexpr Index kRowsAhead = 16;
  prefetch_at(reinterpret_cast<std::uintptr_t>(place) + kRowsAhead * stride * sizeof(float));
}

// The sums of each pair of neighbouring lanes: those of `a`, and then those of `b`.
HWY_INLINE Floats add_neighbours(Floats a, Floats b) {
#if HWY_TARGET == HWY_SCALAR
  return hn::Add(a, b);
#else
  return hn::Add(hn::ConcatEven(kFloats, b, a), hn::ConcatOdd(kFloats, b, a));
#endif
}

// The partial sums of `kKeys` keys, each in its own run of lanes. Keys past `count` repeat the last.
template <Index kKeys>
HWY_INLINE Floats sum_keys(const float* query, const float* keys, Index stride, Index first, Index count,
                           Index size) {
  if constexpr (kKeys > 1) {
    const Floats earlier = sum_keys<kKeys / 2>(query, keys, stride, first, count, size);
    return add_neighbours(earlier, sum_keys<kKeys / 2>(query, keys, stride, first + kKeys / 2, count, size));
  }
  const float* const key = keys + (first < count ? first : count - 1) * stride;
  Floats sums = splat(0);
  for_each_vector(size, [&](Index i, auto lanes) HWY_ATTR {
    fetch_later_row(key + i, stride);
    sums = hn::MulAdd(load(query + i, lanes), load(key + i, lanes), sums);
  });
  return sums;
}

[[gnu::flatten]] void score_keys(const float* query, const float* keys, Index stride, Index count, Index size,
                                 float* scores) {
  for (Index key = 0; key < count; key += kLanes)
    store(sum_keys<kLanes>(query, keys, stride, key, count, size), scores + key);
}

// The results stay in registers, four vectors at a time.
[[gnu::flatten]] void add_values(const float* weights, const float* values, Index stride, Index count,
                                 Index size, float* results) {
  for (; size >= 4 * kLanes; size -= 4 * kLanes, values += 4 * kLanes, results += 4 * kLanes) {
    Floats sums[4];
#pragma GCC unroll 4
    for (Index v = 0; v < 4; ++v) sums[v] = load(results + v * kLanes);
    for (Index row = 0; row < count; ++row) {
#pragma GCC unroll 4
      for (Index v = 0; v < 4; ++v) {
        fetch_later_row(values + row * stride + v * kLanes, stride);
        sums[v] = hn::MulAdd(splat(weights[row]), load(values + row * stride + v * kLanes), sums[v]);
      }
    }
#pragma GCC unroll 4
    for (Index v = 0; v < 4; ++v) store(sums[v], results + v * kLanes);
  }
  const auto add_rows = [&](Index first, Index rows) HWY_ATTR {
    for_each_vector(size, [&](Index i, auto lanes) HWY_ATTR {
      Floats sums = load(results + i);
      for (Index row = first; row < first + rows; ++row)
        sums = hn::MulAdd(splat(weights[row]), load(values + row * stride + i, lanes), sums);
      store(sums, results + i);
    });
  };
  for (Index first = 0; size > 0 && first < count; first += 4)
    add_rows(first, std::min<Index>(count - first, 4));
}

constexpr SoftmaxKernels kKernels = {find_greatest, exponentiate, normalize,  select,
                                     widen,         end_above,    score_keys, add_values};

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const bitwright::SoftmaxKernels& bitwright::softmax_kernels(Isa isa) {
  return BITWRIGHT_COPY_FOR(isa, kKernels);
}
#endif
