#include "kernels/gemm/convert.h"

#include <algorithm>

#include "kernels/gemm/kernel.h"
#include "kernels/prefetch.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/convert.cc"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

// Weights that are decoded come from memory, and nothing else would hide the wait when there are few rows.
HWY_INLINE void fetch_ahead(const void* weights) {
  prefetch_at(reinterpret_cast<std::uintptr_t>(weights) + kLookAhead);
}

template <class Code>
void widen(const Code* codes, std::int16_t* wide, Index n) {
  const hn::ScalableTag<std::int16_t> words;
  const hn::Rebind<Code, decltype(words)> bytes;
  constexpr auto kWords = static_cast<Index>(hn::MaxLanes(words));
  if (n < kWords) return void(std::copy_n(codes, n, wide));
  const auto last = hn::LoadU(bytes, codes + n - kWords);  // may overlap the vector before it
  for (Index i = 0; i + kWords < n; i += kWords) {
    if constexpr (std::is_signed_v<Code>) fetch_ahead(codes + i);
    hn::StoreU(hn::PromoteTo(words, hn::LoadU(bytes, codes + i)), words, wide + i);
  }
  hn::StoreU(hn::PromoteTo(words, last), words, wide + n - kWords);
}

[[gnu::flatten]] void widen_rows(const std::uint8_t* codes, Index stride, std::int16_t* wide,
                                 Index wide_stride, Index rows, Index n) {
  for (Index row = 0; row < rows; ++row) widen(codes + row * stride, wide + row * wide_stride, n);
}

// Of f(code), which is an unsigned byte. One instruction adds eight of those.
template <class Code, class Function>
HWY_INLINE std::uint32_t sum_of(const Code* codes, Index n, Code padding, const Function& f) {
  const hn::ScalableTag<Code> bytes;
  const hn::ScalableTag<std::uint8_t> unsigned_bytes;
  const hn::ScalableTag<std::uint64_t> longs;
  constexpr auto kBytes = static_cast<Index>(hn::MaxLanes(bytes));
  auto totals = hn::Zero(longs);
  const auto add = [&](const Code* source) HWY_ATTR {
    totals = hn::Add(totals, hn::SumsOf8(hn::BitCast(unsigned_bytes, f(hn::LoadU(bytes, source)))));
  };
  for (; n >= kBytes; n -= kBytes, codes += kBytes) add(codes);
  if (n > 0) {
    Code padded[kBytes];
    std::fill(std::copy_n(codes, n, padded), padded + kBytes, padding);
    add(padded);
  }
  return static_cast<std::uint32_t>(hn::GetLane(hn::SumOfLanes(longs, totals)));
}

std::uint32_t sum(const std::uint8_t* codes, Index n) {
  return sum_of<std::uint8_t>(codes, n, 0, [](auto bytes) HWY_ATTR { return bytes; });
}

std::int32_t sum_signed(const std::int8_t* codes, Index n) {
  const auto raise = [](auto bytes)
                         HWY_ATTR { return hn::Xor(bytes, hn::Set(hn::ScalableTag<std::int8_t>(), -128)); };
  return static_cast<std::int32_t>(sum_of<std::int8_t>(codes, n, -128, raise) - 128 * n);
}

std::uint32_t sum_magnitudes(const std::int8_t* codes, Index n) {
  return sum_of<std::int8_t>(codes, n, 0, [](auto bytes) HWY_ATTR { return hn::Abs(bytes); });
}

void decode_panel(const std::int8_t* codes, const float* scales, const std::int32_t* zero_points,
                  float* values, Index width, Index steps) {
  for (; steps > 0; --steps, codes += width, values += width) {
    fetch_ahead(codes);
    for (Index i = 0; i < width; i += kLanes) {
      const Ints centred =
          zero_points != nullptr ? hn::Sub(load(codes + i), load(zero_points + i)) : load(codes + i);
      store(hn::Mul(to_floats(centred), load(scales + i)), values + i);
    }
  }
}

void copy_panel(const float* source, Index stride, Index columns, float* panel, Index width, Index steps) {
  for (Index step = 0; step < steps; ++step, source += stride, panel += width) {
    for_each_vector(columns,
                    [&](Index i, auto count) HWY_ATTR { store(load(source + i, count), panel + i); });
    for (Index i = round_up(columns, kLanes); i < width; i += kLanes) store(splat(0), panel + i);
  }
}

void quantize_words(const float* x, Scaling scaling, std::int32_t lowest, std::int16_t* codes, Index n) {
  const Encoder encoder(scaling, {-kInfinity, kInfinity}, {lowest, INT16_MAX});
  for_each_vector(
      n, [&](Index i, auto count) HWY_ATTR { store(encoder.encode(load(x + i, count)), codes + i, count); });
}

void add_to_doubles(const std::int32_t* sums, double* totals, Index n, bool is_first) {
  if (is_first) {
    std::copy_n(sums, n, totals);
  } else {
    for (Index i = 0; i < n; ++i) totals[i] += sums[i];
  }
}

void scale_long_sums(const double* sums, const RowTerms& row, const ColumnTerms& columns,
                     const std::int32_t* bias, float* values, Index n) {
  const double zero_point = row.scaling.zero_point;
  const double row_sum = row.centred_sum;
  const float scale = row.scaling.scale;
  const auto [scales, column_sums, zero_points] = columns;
  const auto scale_all = [&](const auto& offset) HWY_ATTR {
    for (Index i = 0; i < n; ++i)
      values[i] = static_cast<float>(sums[i] - zero_point * column_sums[i] + offset(i)) * (scale * scales[i]);
  };
  // The usual case has a loop of its own, without branches, which the compiler vectorizes.
  if (zero_points == nullptr && bias == nullptr) return scale_all([](Index) HWY_ATTR { return 0.0; });
  scale_all([&](Index i) HWY_ATTR {
    return (bias != nullptr ? bias[i] : 0) - (zero_points != nullptr ? row_sum * zero_points[i] : 0);
  });
}

void narrow_to_bf16(const float* values, std::uint16_t* halves, Index n) {
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    const Ints upper = hn::ShiftRight<16>(hn::BitCast(kInts, load(values + i, count)));
    store(upper, reinterpret_cast<std::int16_t*>(halves) + i, count);
  });
}

void widen_bf16_panel(const std::int32_t* lanes, float* values, Index width, Index pairs) {
  for (Index pair = 0; pair < pairs; ++pair, lanes += width, values += 2 * width) {
    for (Index i = 0; i < width; i += kLanes) {
      fetch_ahead(lanes + i);
      const Ints both = load(lanes + i);
      store(hn::BitCast(kFloats, hn::ShiftLeft<16>(both)), values + i);
      store(hn::BitCast(kFloats, hn::And(both, hn::Set(kInts, ~0xffff))), values + width + i);
    }
  }
}

void scale_sums(float* sums, float row_scale, const float* column_scales, Index n) {
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    const Floats column_scale = column_scales != nullptr ? load(column_scales + i, count) : splat(1);
    store(hn::Mul(hn::Mul(load(sums + i, count), splat(row_scale)), column_scale), sums + i, count);
  });
}

constexpr ConvertKernels kKernels = {widen_rows,      widen<std::int8_t>, sum,
                                     sum_signed,      sum_magnitudes,     decode_panel,
                                     copy_panel,      quantize_words,     add_to_doubles,
                                     scale_long_sums, narrow_to_bf16,     widen_bf16_panel,
                                     scale_sums};

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const bitwright::ConvertKernels& bitwright::convert_kernels(Isa isa) {
  return BITWRIGHT_COPY_FOR(isa, kKernels);
}
#endif
