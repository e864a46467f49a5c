#include "kernels/encode/chunks.h"

#include "kernels/targets.h"

#define HWY_IS_DEBUG_BUILD 0  // its checks of shuffles' indices would need Highway's shared library
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/encode/chunks.cc"
#include <hwy/foreach_target.h>

#include "kernels/encode/casts-inl.h"
#include "kernels/encode/coders-inl.h"
#include "kernels/encode/minifloat_x86-inl.h"
#include "kernels/encode/packing-inl.h"
#include "kernels/encode/scales-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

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
  Index done = 0;
#if HWY_TARGET <= HWY_AVX2
  if (coding.format.element.is_float()) done = encode_in_fours(coding, x, scales, codes, n);
#endif
  if (done == n) return;
  with_coder(coding, [&](const auto& coder) HWY_ATTR {
    store_codes(n - done, codes + done, [&](Index i, auto count) HWY_ATTR {
      prefetch_ahead(x + i);
      prefetch_output(codes + i);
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
