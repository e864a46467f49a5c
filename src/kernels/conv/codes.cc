#include "kernels/conv/codes.h"

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv/codes.cc"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

// Fills `y` with the codes of `values(i, count)`.
template <class Values>
HWY_INLINE void quantize_values(Scaling scaling, std::uint8_t* y, Index n, const Values& values) {
  const Encoder encoder({1, scaling.zero_point});
  const Floats scale = splat(scaling.scale);
  store_codes(n, y,
              [&](Index i, auto count) HWY_ATTR { return encoder.encode(hn::Div(values(i, count), scale)); });
}

[[gnu::flatten]] void quantize_floats(const float* x, Scaling scaling, std::uint8_t* y, Index n) {
  quantize_values(scaling, y, n, [&](Index i, auto count) HWY_ATTR { return load(x + i, count); });
}

[[gnu::flatten]] void dequantize_codes(const std::uint8_t* x, Scaling scaling, float* y, Index n) {
  const Encoder decoder(scaling);
  for_each_vector(
      n, [&](Index i, auto count) HWY_ATTR { store(decoder.decode(load(x + i, count)), y + i, count); });
}

template <class T>
struct Operand {
  HWY_INLINE Operand(const std::byte* data, const std::optional<Scaling>& scaling)
      : values(reinterpret_cast<const T*>(data)), decoder(scaling.value_or(Scaling{})) {}

  template <class Count>
  HWY_INLINE Floats at(Index i, Count count) const {
    if constexpr (std::is_same_v<T, float>) {
      return load(values + i, count);
    } else {
      return decoder.decode(load(values + i, count));
    }
  }

  const T* values;
  Encoder decoder;
};

// The division hides the choice of operation.
template <class A, class B>
[[gnu::flatten, gnu::noinline]] void blend_as(const Blend& blend, const Operand<A> a, const Operand<B> b,
                                              std::uint8_t* y, Index n) {
  const bool adds = blend.operation == Operation::add;
  const Range bounds = blend.bounds.value_or(Range{-kInfinity, kInfinity});
  quantize_values(blend.result, y, n, [&](Index i, auto count) HWY_ATTR {
    const Floats first = a.at(i, count);
    const Floats second = b.at(i, count);
    return clamp(adds ? hn::Add(first, second) : hn::Mul(first, second), splat(bounds.low),
                 splat(bounds.high));
  });
}

// Both operations commute, so a float operand can always come first.
void blend_runs(const Blend& blend, const std::byte* a, const std::byte* b, std::uint8_t* y, Index n) {
  using Code = std::uint8_t;
  if (blend.a && blend.b) return blend_as<Code, Code>(blend, {a, blend.a}, {b, blend.b}, y, n);
  if (blend.a) return blend_as<float, Code>(blend, {b, blend.b}, {a, blend.a}, y, n);
  if (blend.b) return blend_as<float, Code>(blend, {a, blend.a}, {b, blend.b}, y, n);
  blend_as<float, float>(blend, {a, blend.a}, {b, blend.b}, y, n);
}

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
constexpr hn::ScalableTag<std::uint8_t> kBytes;
using Bytes = hn::Vec<hn::ScalableTag<std::uint8_t>>;

// A shuffle looks up the low four bits of each code in 16 entries, and each higher bit chooses a half.
template <int kEntries>
HWY_INLINE Bytes look_up_among(const std::uint8_t* table, Bytes codes, Bytes low_bits) {
  if constexpr (kEntries == 16) {
    return hn::TableLookupBytes(hn::LoadDup128(kBytes, table), low_bits);
  } else {
    return hn::IfThenElse(hn::TestBit(codes, hn::Set(kBytes, kEntries / 2)),
                          look_up_among<kEntries / 2>(table + kEntries / 2, codes, low_bits),
                          look_up_among<kEntries / 2>(table, codes, low_bits));
  }
}
#endif

[[gnu::flatten]] void look_up_run(const std::uint8_t* x, const std::uint8_t* table, std::uint8_t* y,
                                  Index n) {
  Index i = 0;
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
    const Bytes codes = hn::LoadU(kBytes, x + i);
    hn::StoreU(look_up_among<256>(table, codes, hn::And(codes, hn::Set(kBytes, 15))), kBytes, y + i);
  }
#endif
  for (; i < n; ++i) y[i] = table[x[i]];
}

constexpr CodeKernels kKernels = {quantize_floats, dequantize_codes, blend_runs, look_up_run};

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const bitwright::CodeKernels& bitwright::code_kernels(Isa isa) { return BITWRIGHT_COPY_FOR(isa, kKernels); }
#endif
