#include "kernels/vector/vector.h"

#include <algorithm>
#include <cmath>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/vector.cc"
#include <hwy/foreach_target.h>

#include "kernels/vector/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

// `flatten` inlines the lambdas, so that their vectors stay in registers.

[[gnu::flatten]] void activate(const Activation& activation, const float* x, float* y, Index n) {
  with_activation(activation, [&](const auto& f) HWY_ATTR {
    for_each_vector(n, [&](Index i, auto count) HWY_ATTR { store(f(load(x + i, count)), y + i, count); });
  });
}

[[gnu::flatten]] void combine(Operation op, const float* a, Index a_step, const float* b, Index b_step,
                              float* y, Index n) {
  if (n == 0) return;
  const Floats first_a = splat(*a);
  const Floats first_b = splat(*b);
  const auto run = [&](const auto& f) HWY_ATTR {
    for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
      store(f(a_step != 0 ? load(a + i, count) : first_a, b_step != 0 ? load(b + i, count) : first_b), y + i,
            count);
    });
  };
  switch (op) {
    case Operation::add:
      return run([](Floats p, Floats q) HWY_ATTR { return hn::Add(p, q); });
    case Operation::subtract:
      return run([](Floats p, Floats q) HWY_ATTR { return hn::Sub(p, q); });
    case Operation::multiply:
      return run([](Floats p, Floats q) HWY_ATTR { return hn::Mul(p, q); });
    case Operation::divide:
      return run([](Floats p, Floats q) HWY_ATTR { return hn::Div(p, q); });
  }
}

// A NaN may be missed here; it reaches the sum anyway.
HWY_INLINE Floats greatest_of(const float* x, Index n) {
  const auto step = [&](Index i, auto count, Floats& greatest) HWY_ATTR {
    greatest = hn::Max(greatest, pad(load(x + i, count), splat(-kInfinity), count));
  };
  const auto merge = [](Floats a, Floats b) HWY_ATTR { return hn::Max(a, b); };
  return hn::MaxOfLanes(kFloats, reduce_vectors(n, splat(-kInfinity), step, merge));
}

[[gnu::flatten]] float shifted_exp(const float* x, float* y, Index n) {
  const Floats greatest = greatest_of(x, n);
  return sum_vectors(n, [&](Index i, auto count, Floats& sum) HWY_ATTR {
    const Floats value = exp_of_negative(hn::Sub(load(x + i, count), greatest));
    store(value, y + i, count);
    sum = hn::Add(sum, pad(value, splat(0), count));
  });
}

// The variance is summed about the mean, in a second pass, so a large mean costs it no digits.
[[gnu::flatten]] Moments normalize(const float* x, const float* gamma, const float* beta, float epsilon,
                                   bool centred, float* y, Index n) {
  const auto add = [&](Index i, auto count, Floats& sum) HWY_ATTR { sum = hn::Add(sum, load(x + i, count)); };
  const float mean = centred ? sum_vectors(n, add) / static_cast<float>(n) : 0;
  const float squares = sum_vectors(n, [&](Index i, auto count, Floats& sum) HWY_ATTR {
    const Floats difference = pad(hn::Sub(load(x + i, count), splat(mean)), splat(0), count);
    sum = hn::MulAdd(difference, difference, sum);
  });
  const float inverse_deviation = 1 / std::sqrt(squares / static_cast<float>(n) + epsilon);
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    const Floats value = hn::Mul(hn::Sub(load(x + i, count), splat(mean)), splat(inverse_deviation));
    store(hn::MulAdd(value, gamma != nullptr ? load(gamma + i, count) : splat(1),
                     beta != nullptr ? load(beta + i, count) : splat(0)),
          y + i, count);
  });
  return {mean, inverse_deviation};
}

// As integers, positive floats keep their order and negative ones, taken unsigned, reverse it and exceed
// every positive one. NaNs lie beyond the infinities in both orders, so two integer maxima find all three.
[[gnu::flatten]] Range range(const float* x, Index n) {
  const hn::ScalableTag<std::uint32_t> unsigned_tag;
  struct Extremes {
    Ints highest;
    decltype(hn::Zero(unsigned_tag)) lowest;
  };
  const auto merge = [](Extremes a, Extremes b) HWY_ATTR {
    return Extremes{hn::Max(a.highest, b.highest), hn::Max(a.lowest, b.lowest)};
  };
  const auto step = [&](Index i, auto count, Extremes& so_far) HWY_ATTR {
    const Floats value = load(x + i, count);
    so_far = merge(so_far, {hn::BitCast(kInts, value), hn::BitCast(unsigned_tag, value)});
  };
  const Extremes zeros{hn::Zero(kInts), hn::BitCast(unsigned_tag, splat(-0.0F))};
  const Extremes found = reduce_vectors(n, zeros, step, merge);
  const float low = hn::GetLane(hn::BitCast(kFloats, hn::MaxOfLanes(unsigned_tag, found.lowest)));
  const float high = hn::GetLane(hn::BitCast(kFloats, hn::MaxOfLanes(kInts, found.highest)));
  return std::isnan(low) || std::isnan(high) ? Range{low + high, low + high} : Range{low + 0.0F, high};
}

[[gnu::flatten]] void quantize(const float* x, Scaling scaling, std::uint8_t* codes, Index n) {
  const Encoder encoder(scaling);
  store_codes(n, codes, [&](Index i, auto count) HWY_ATTR { return encoder.encode(load(x + i, count)); });
}

[[gnu::flatten]] void split(const float* x, float* y, Index stride, Index n) {
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    const Floats value = load(x + i, count);
    const Floats high = nearest_bf16(value);
    store(high, y + i, count);
    store(high, y + stride + i, count);
    store(nearest_bf16(hn::Sub(value, high)), y + 2 * stride + i, count);
  });
}

HWY_INLINE void transpose_4x4(const float* x, Index x_stride, float* y, Index y_stride) {
  // NOLINTNEXTLINE(modernize-use-using): Clang would ignore the alignment of an alias
  typedef std::uint32_t Four __attribute__((vector_size(16), aligned(4), may_alias));
  const auto row = [&](Index i) HWY_ATTR { return *reinterpret_cast<const Four*>(x + i * x_stride); };
  const Four low01 = __builtin_shufflevector(row(0), row(1), 0, 4, 1, 5);
  const Four low23 = __builtin_shufflevector(row(2), row(3), 0, 4, 1, 5);
  const Four high01 = __builtin_shufflevector(row(0), row(1), 2, 6, 3, 7);
  const Four high23 = __builtin_shufflevector(row(2), row(3), 2, 6, 3, 7);
  *reinterpret_cast<Four*>(y) = __builtin_shufflevector(low01, low23, 0, 1, 4, 5);
  *reinterpret_cast<Four*>(y + y_stride) = __builtin_shufflevector(low01, low23, 2, 3, 6, 7);
  *reinterpret_cast<Four*>(y + 2 * y_stride) = __builtin_shufflevector(high01, high23, 0, 1, 4, 5);
  *reinterpret_cast<Four*>(y + 3 * y_stride) = __builtin_shufflevector(high01, high23, 2, 3, 6, 7);
}

// Two blocks of 4x4, one below the other. With AVX2, each goes through one half of the same vectors.
HWY_INLINE void transpose_8x4(const float* x, Index x_stride, float* y, Index y_stride) {
#if HWY_TARGET <= HWY_AVX2
  const auto rows = [&](Index i)
                        HWY_ATTR { return _mm256_loadu2_m128(x + (i + 4) * x_stride, x + i * x_stride); };
  const __m256 low01 = _mm256_unpacklo_ps(rows(0), rows(1));
  const __m256 low23 = _mm256_unpacklo_ps(rows(2), rows(3));
  const __m256 high01 = _mm256_unpackhi_ps(rows(0), rows(1));
  const __m256 high23 = _mm256_unpackhi_ps(rows(2), rows(3));
  _mm256_storeu_ps(y, _mm256_shuffle_ps(low01, low23, 0x44));
  _mm256_storeu_ps(y + y_stride, _mm256_shuffle_ps(low01, low23, 0xee));
  _mm256_storeu_ps(y + 2 * y_stride, _mm256_shuffle_ps(high01, high23, 0x44));
  _mm256_storeu_ps(y + 3 * y_stride, _mm256_shuffle_ps(high01, high23, 0xee));
#else
  transpose_4x4(x, x_stride, y, y_stride);
  transpose_4x4(x + 4 * x_stride, x_stride, y + 4, y_stride);
#endif
}

// Sixteen rows at a time, so that whole cache lines are written.
[[gnu::flatten]] void transpose(const float* x, Index x_stride, float* y, Index y_stride, Index rows,
                                Index columns) {
  const auto move = [&](Index row, Index column) {
    std::memcpy(y + column * y_stride + row, x + row * x_stride + column, sizeof(float));
  };
  const Index whole_rows = rows / 4 * 4;
  const Index whole_columns = columns / 4 * 4;
  for (Index band = 0; band < whole_rows; band += 16) {
    const Index band_end = std::min(band + 16, whole_rows);
    for (Index column = 0; column < whole_columns; column += 4) {
      Index row = band;
      for (; row + 8 <= band_end; row += 8)
        transpose_8x4(x + row * x_stride + column, x_stride, y + column * y_stride + row, y_stride);
      if (row < band_end)
        transpose_4x4(x + row * x_stride + column, x_stride, y + column * y_stride + row, y_stride);
    }
    for (Index column = whole_columns; column < columns; ++column) {
      for (Index row = band; row < band_end; ++row) move(row, column);
    }
  }
  for (Index row = whole_rows; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) move(row, column);
  }
}

constexpr VectorKernels kKernels = {activate, combine,  shifted_exp, normalize,
                                    range,    quantize, split,       transpose};

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const bitwright::VectorKernels& bitwright::vector_kernels(Isa isa) {
  return BITWRIGHT_COPY_FOR(isa, kKernels);
}
#endif
