// An instruction sums 16 products in two groups of 8, each rounded under its group's greatest exponent, and
// adds both groups to the accumulator. There are two ways to a group's sum:
//
// - The general one follows the reference in 32-bit integers, and takes any operands.
// - The fast one adds the products onto a large constant built from the greatest exponent, so that the FMA
// does
//   the rounding. It needs operands whose exponents are far from float32's limits, and is chosen for each K
//   tile.
#include "kernels/gemm/engine_instructions.h"

#include <bit>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/engine_instructions.cc"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

constexpr int kGroupSize = 8;
constexpr std::array<int, 4> kPhaseOffsets = {0, 5, 7, 12};
constexpr std::uint32_t kSignBit = 0x80000000;
constexpr std::uint32_t kInfinityBits = 0x7F800000;
constexpr std::uint32_t kNanBits = 0x7FC00000;

// The exponent fields that the fast path takes, beside zero. They keep a group's exponent within a byte, and
// from 24 to 223 in every phase, so that no step underflows or overflows.
constexpr int kLeastActivationExponent = 67;
constexpr int kLeastWeightExponent = 96;
constexpr int kGreatestExponent = 175;

HWY_INLINE Ints ints(std::int64_t value) { return hn::Set(kInts, static_cast<std::int32_t>(value)); }
HWY_INLINE Ints bits_of(Floats values) { return hn::BitCast(kInts, values); }
HWY_INLINE Floats from_bits(Ints bits) { return hn::BitCast(kFloats, bits); }
HWY_INLINE Ints keep(Ints bits, std::uint32_t mask) { return hn::And(bits, ints(mask)); }
HWY_INLINE Ints exponent_of(Ints bits) { return keep(hn::ShiftRight<23>(bits), 255); }
HWY_INLINE auto is_zero(Ints values) { return hn::Eq(values, ints(0)); }

// With its hidden bit; 0 for a zero or a denormal.
HWY_INLINE Ints significand_of(Ints bits) {
  return hn::IfThenZeroElse(is_zero(exponent_of(bits)), hn::Or(keep(bits, 0x7FFFFF), ints(0x800000)));
}

HWY_INLINE Ints with_sign_of(Ints bits, Ints magnitude) {
  const Ints sign = hn::ShiftRight<31>(bits);
  return hn::Sub(hn::Xor(magnitude, sign), sign);
}

// By any amount. x86's vector shifts need no help with those beyond 31.
HWY_INLINE Ints shift_right(Ints values, Ints shift) {
  return hn::Shr(values, kIsa == Isa::portable ? hn::Min(shift, ints(31)) : shift);
}

// value / 2^shift with ties upwards, given twice the value.
HWY_INLINE Ints shift_rounding(Ints doubled, Ints shift) {
  return hn::ShiftRight<1>(hn::Add(shift_right(doubled, shift), ints(1)));
}

// A sum of products, which stands for doubled * 2^(exponent - 151).
struct Group {
  Ints doubled;
  Ints exponent;
};

// The nearest float with ties away from zero, for integers below 2^30. Both halves convert exactly, and a
// nudge of less than a half breaks the tie of their sum.
HWY_INLINE Floats to_floats_away(Ints values) {
  const Floats high = to_floats(keep(values, ~63U));
  return hn::Add(high, hn::MulAdd(high, splat(0x1p-31F), to_floats(keep(values, 63))));
}

// The bits of value * 2^(exponent - 150), with the engine's overflow and underflow.
HWY_INLINE Ints scale_anything(Floats value, Ints exponent) {
  const Ints bits = bits_of(value);
  const Ints shift = hn::Sub(exponent, ints(150));
  const Ints field = hn::Add(exponent_of(bits), shift);
  const Ints scaled =
      hn::IfThenElse(hn::Gt(field, ints(254)), hn::Or(keep(bits, kSignBit), ints(kInfinityBits)),
                     hn::Add(bits, hn::ShiftLeft<23>(shift)));
  return hn::IfThenZeroElse(hn::Or(hn::Lt(field, ints(1)), is_zero(bits)), scaled);
}

template <bool kIsF32>
class Accumulator {
 public:
  HWY_INLINE explicit Accumulator(const Arithmetic& arithmetic)
      : faulty_(ints(arithmetic.device == Arithmetic::Device::wormhole ? -1 : INT32_MIN)) {}

  /// The bits of `dst` plus both groups. `kIsOrdinary` promises groups from the fast path.
  template <bool kIsOrdinary>
  HWY_INLINE Ints add(Ints dst, Group a, Group b) const {
    const Ints dst_exponent = exponent_of(dst);
    const Ints exponent = hn::Max(hn::Max(a.exponent, b.exponent), dst_exponent);
    const Ints groups = hn::Add(align(a.doubled, hn::Sub(exponent, a.exponent)),
                                align(b.doubled, hn::Sub(exponent, b.exponent)));
    const Ints old = align(hn::ShiftLeft<1>(significand_of(dst)), hn::Sub(exponent, dst_exponent));
    const Floats sum = round(hn::Add(groups, with_sign_of(dst, old)));
    if constexpr (!kIsOrdinary) return scale_anything(sum, exponent);
    return bits_of(hn::Mul(hn::Mul(sum, splat(0x1p-23F)), from_bits(hn::ShiftLeft<23>(exponent))));
  }

 private:
  // A bf16 accumulator rounds a second time.
  HWY_INLINE static Ints align(Ints doubled, Ints shift) {
    if constexpr (kIsF32) return shift_rounding(doubled, shift);
    const Ints shifted = shift_right(doubled, shift);
    return keep(hn::ShiftRight<1>(hn::Add(shifted, ints(1 + (1 << 13)))), ~0x1FFFU);
  }

  HWY_INLINE Floats round(Ints sum) const {
    if constexpr (kIsF32) return to_floats_away(hn::IfThenElse(hn::Eq(sum, faulty_), ints(-(1 << 27)), sum));
    return from_bits(keep(hn::Add(bits_of(to_floats(sum)), ints(0x8000)), kBf16Bits));
  }

  Ints faulty_;  // the sum that Wormhole normalizes wrongly; on Blackhole, one that never occurs
};

// The general path.

// Zero's is so low that its products never count.
HWY_INLINE Ints product_exponent_of(Ints bits) {
  const Ints exponent = exponent_of(bits);
  return hn::IfThenElse(is_zero(exponent), ints(-1000), exponent);
}

HWY_INLINE Group sum_any_group(const float* left, const float* right, Index stride, int phase) {
  const auto activation = [&](int k) HWY_ATTR { return bits_of(splat(left[k])); };
  const auto weight = [&](int k) HWY_ATTR { return bits_of(load(right + k * stride)); };
  Ints exponents[kGroupSize];
  Ints greatest = ints(0);
  for (int k = 0; k < kGroupSize; ++k) {
    exponents[k] = hn::Add(product_exponent_of(activation(k)), product_exponent_of(weight(k)));
    greatest = hn::Max(greatest, exponents[k]);
  }
  Ints sum = ints(0);
  for (int k = 0; k < kGroupSize; ++k) {
    const Ints x = significand_of(activation(k));
    const Ints w = significand_of(weight(k));
    const Ints a = phase % 2 == 0 ? hn::ShiftRight<19>(w) : keep(hn::ShiftRight<14>(w), 31);
    const Ints b = phase < 2 ? hn::ShiftRight<17>(x) : keep(hn::ShiftRight<10>(x), 15 * 8);
    const Ints term = shift_rounding(hn::ShiftLeft<1>(hn::Mul(a, b)), hn::Sub(greatest, exponents[k]));
    sum = hn::Add(sum, with_sign_of(hn::Xor(activation(k), weight(k)), term));
  }
  const Ints exponent = hn::Max(hn::Sub(greatest, ints(127 + kPhaseOffsets[phase])), ints(0));
  return {hn::IfThenZeroElse(is_zero(exponent), hn::ShiftLeft<14>(sum)), exponent};
}

// One K tile of one row, by one vector of columns.
template <bool kIsF32>
[[gnu::noinline]] void multiply_any(const Arithmetic& arithmetic, const float* left, const float* right,
                                    Index stride, float* sums) {
  const Accumulator<kIsF32> accumulator(arithmetic);
  Ints dst = bits_of(load(sums));
  for (int phase = 0; phase < arithmetic.phases(); ++phase) {
    for (Index k = 0; k < kEngineTile; k += 2 * kGroupSize) {
      const Index next = k + kGroupSize;
      dst = accumulator.template add<false>(dst, sum_any_group(left + k, right + k * stride, stride, phase),
                                            sum_any_group(left + next, right + next * stride, stride, phase));
    }
  }
  store(from_bits(dst), sums);
}

// The fast path. A product's exponent is the saturating difference of two bytes, which is 0 if either operand
// is. Each 32-bit lane holds a byte for each of a K tile's four groups, so one pass finds all their greatest.

HWY_INLINE auto is_extreme(Ints exponent, int least) {
  return hn::AndNot(is_zero(exponent),
                    hn::Or(hn::Lt(exponent, ints(least)), hn::Gt(exponent, ints(kGreatestExponent))));
}

void slice(const float* tile, SlicedRow& sliced) {
  // Too little to move any product but a tie, which it sends away from zero.
  const Floats nudge = splat(1 + 0x1p-13F);
  std::array<std::int32_t, kEngineTile> bytes;
  sliced.is_ordinary = true;
  for (Index k = 0; k < kEngineTile; k += kLanes) {
    const Floats values = load(tile + k);
    const Floats leading = from_bits(keep(bits_of(values), kLeadingActivationBits));
    store(hn::Mul(leading, nudge), &sliced.slices[0][k]);
    store(hn::Mul(hn::Sub(values, leading), nudge), &sliced.slices[1][k]);
    const Ints exponent = exponent_of(bits_of(values));
    store(hn::IfThenElse(is_zero(exponent), ints(255), hn::Sub(ints(kGreatestExponent), exponent)),
          &bytes[k]);
    sliced.is_ordinary &= hn::AllFalse(kInts, is_extreme(exponent, kLeastActivationExponent));
  }
  for (int k = 0; k < kGroupSize; ++k)
    sliced.exponents[k] = bytes[k] | bytes[k + 8] << 8 | bytes[k + 16] << 16 | bytes[k + 24] << 24;
}

// One K tile of a vector of columns, laid out as SlicedRow is.
struct SlicedColumns {
  HWY_INLINE SlicedColumns(const float* right, Index stride) {
    auto extreme = hn::FirstN(kInts, 0);
    for (int k = 0; k < kGroupSize; ++k) {
      Ints bytes = ints(0);
      for (int step = k + 3 * kGroupSize; step >= 0; step -= kGroupSize) {
        const Floats values = load(right + step * stride);
        slices[0][step] = from_bits(keep(bits_of(values), kLeadingWeightBits));
        slices[1][step] = hn::Sub(values, slices[0][step]);
        const Ints exponent = exponent_of(bits_of(values));
        const Ints byte =
            hn::IfThenZeroElse(is_zero(exponent), hn::Add(exponent, ints(kGreatestExponent - 127)));
        bytes = hn::Or(hn::ShiftLeft<8>(bytes), byte);
        extreme = hn::Or(extreme, is_extreme(exponent, kLeastWeightExponent));
      }
      exponents[k] = bytes;
    }
    is_ordinary = hn::AllFalse(kInts, extreme);
  }

  Floats slices[2][kEngineTile];
  Ints exponents[kGroupSize];
  bool is_ordinary;
};

// The greater of `floor` and a - b, byte by byte, where a negative difference counts as 0.
HWY_INLINE Ints greatest_difference(Ints floor, Ints a, Ints b) {
#if HWY_TARGET == HWY_SCALAR
  std::uint32_t result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const auto byte = [shift](Ints word) { return (hn::GetLane(word) >> shift) & 255; };
    result |= static_cast<std::uint32_t>(std::max(byte(floor), byte(a) - byte(b))) << shift;
  }
  return ints(result);
#else
  const hn::ScalableTag<std::uint8_t> bytes;
  const auto difference = hn::SaturatedSub(hn::BitCast(bytes, a), hn::BitCast(bytes, b));
  return hn::BitCast(kInts, hn::Max(hn::BitCast(bytes, floor), difference));
#endif
}

// One instruction for each row, on the groups `first` and `first + 1`.
template <int kFirst, int kRows, bool kIsF32>
HWY_INLINE void add_ordinary_groups(const Accumulator<kIsF32>& accumulator, const SlicedRow* rows,
                                    const SlicedColumns& columns, int phase, const Ints (&greatest)[kRows],
                                    Ints (&dst)[kRows]) {
  Ints exponents[2 * kRows];
  Floats sums[2 * kRows];
#pragma GCC unroll 8
  for (int i = 0; i < 2 * kRows; ++i) {
    const Ints bytes = i % 2 == 0 ? hn::ShiftRight<8 * kFirst>(greatest[i / 2])
                                  : hn::ShiftRight<8 * kFirst + 8>(greatest[i / 2]);
    exponents[i] = keep(bytes, 255);
    // 1.5 * 2^(exponent - 114), whose last bit is the unit that products are rounded to.
    sums[i] = from_bits(hn::Add(hn::ShiftLeft<23>(exponents[i]), ints(13 << 23 | 1 << 22)));
  }
#pragma GCC unroll 8
  for (int k = 0; k < kGroupSize; ++k) {
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kRows; ++i) {
      const int step = (kFirst + i % 2) * kGroupSize + k;
      sums[i] =
          hn::MulAdd(splat(rows[i / 2].slices[phase / 2][step]), columns.slices[phase % 2][step], sums[i]);
    }
  }
  // Shifting drops the constant, and leaves the sum with its sign.
  const auto group = [&](int i) HWY_ATTR { return Group{hn::ShiftLeft<14>(bits_of(sums[i])), exponents[i]}; };
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row)
    dst[row] = accumulator.template add<true>(dst[row], group(2 * row), group(2 * row + 1));
}

template <int kRows, bool kIsF32>
[[gnu::noinline]] void multiply_ordinary(const Arithmetic& arithmetic, const SlicedRow* rows,
                                         const SlicedColumns& columns, float* sums, Index stride) {
  const Accumulator<kIsF32> accumulator(arithmetic);
  Ints dst[kRows];
  Ints first_phase[kRows];
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) {
    dst[row] = bits_of(load(sums + row * stride));
    first_phase[row] = ints(0);
#pragma GCC unroll 8
    for (int k = 0; k < kGroupSize; ++k)
      first_phase[row] =
          greatest_difference(first_phase[row], columns.exponents[k], ints(rows[row].exponents[k]));
  }
  for (int phase = 0; phase < arithmetic.phases(); ++phase) {
    Ints greatest[kRows];
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row)
      greatest[row] =
          greatest_difference(ints(0), first_phase[row], ints(kPhaseOffsets[phase] * 0x01010101LL));
    add_ordinary_groups<0>(accumulator, rows, columns, phase, greatest, dst);
    add_ordinary_groups<2>(accumulator, rows, columns, phase, greatest, dst);
  }
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) store(from_bits(dst[row]), sums + row * stride);
}

template <bool kIsF32>
void multiply_tile(const Arithmetic& arithmetic, const TileProduct& job, Index tile, Index column) {
  constexpr int kRows = 4;  // eight chains of FMAs hide their latency
  const float* const right = job.panel + tile * kEngineTile * job.width + column;
  const SlicedColumns columns(right, job.width);
  for (Index row = 0; row < job.rows;) {
    const SlicedRow* const rows = job.sliced + tile * job.rows + row;
    float* const sums = job.sums + row * job.sums_stride + column;
    Index ordinary = 0;
    while (columns.is_ordinary && ordinary < std::min<Index>(kRows, job.rows - row) &&
           rows[ordinary].is_ordinary)
      ++ordinary;
    if (ordinary == kRows) {
      multiply_ordinary<kRows, kIsF32>(arithmetic, rows, columns, sums, job.sums_stride);
    } else if (ordinary > 0) {
      multiply_ordinary<1, kIsF32>(arithmetic, rows, columns, sums, job.sums_stride);
    } else {
      multiply_any<kIsF32>(arithmetic, job.left + row * kEngineRowStride + tile * kEngineTile, right,
                           job.width, sums);
    }
    row += ordinary == kRows ? kRows : 1;
  }
}

void multiply(const Arithmetic& arithmetic, const TileProduct& job) {
  const auto multiply_one = arithmetic.has_f32_accumulator() ? multiply_tile<true> : multiply_tile<false>;
  for (Index tile = 0; tile < job.tiles; ++tile) {
    for (Index column = 0; column < job.columns; column += kLanes)
      multiply_one(arithmetic, job, tile, column);
  }
}

// Around the products.

HWY_INLINE Ints part_of(Ints bits, OperandPart part) {
  if (part == OperandPart::whole) return bits;
  const Ints high = hn::IfThenElse(hn::Eq(exponent_of(bits), ints(255)), bits, round_to_bf16(bits));
  if (part == OperandPart::high) return high;
  const Ints low = round_to_bf16(bits_of(hn::Sub(from_bits(bits), from_bits(high))));
  return hn::IfThenZeroElse(hn::Eq(exponent_of(high), ints(255)), low);
}

void unpack(const float* x, OperandPart part, std::uint32_t mask, float* y, Index n) {
  for_each_vector(n, [=](Index i, auto count) HWY_ATTR {
    const Ints bits = part_of(bits_of(load(x + i, count)), part);
    store(from_bits(hn::IfThenZeroElse(is_zero(keep(bits, kInfinityBits)), keep(bits, mask))), y + i, count);
  });
}

// Neither operand is ever denormal. A bf16 total that is NaN counts as a huge number, and so overflows.
void add_in_l1(const Arithmetic& arithmetic, const float* sums, float* totals, Index n) {
  const auto is_nan = [](Ints bits) HWY_ATTR { return hn::Gt(keep(bits, ~kSignBit), ints(kInfinityBits)); };
  const bool is_f32 = arithmetic.has_f32_accumulator();
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    const Floats total = load(totals + i, count);
    const Ints exact = bits_of(hn::Add(total, load(sums + i, count)));
    Ints sum = hn::IfThenElse(is_zero(exponent_of(exact)), keep(exact, kSignBit), exact);
    sum = hn::IfThenElse(is_nan(exact), ints(kNanBits), is_f32 ? sum : round_to_bf16(sum));
    if (!is_f32) sum = hn::IfThenElse(is_nan(bits_of(total)), ints(kInfinityBits), sum);
    store(from_bits(sum), totals + i, count);
  });
}

template <bool kIsF32>
void add_bias_to(const Arithmetic& arithmetic, const float* bias, float* sums, Index n) {
  const Accumulator<kIsF32> accumulator(arithmetic);
  const std::uint32_t mask = unpacked_bits(arithmetic);
  for_each_vector(n, [&](Index i, auto count) HWY_ATTR {
    const Ints a = keep(bits_of(load(sums + i, count)), mask);
    const Ints b = keep(bits_of(load(bias + i, count)), mask);
    const Ints exponent = hn::Max(exponent_of(a), exponent_of(b));
    const auto term = [&](Ints bits) HWY_ATTR {
      const Ints doubled = hn::ShiftRight<12>(significand_of(bits));
      return with_sign_of(bits, shift_rounding(doubled, hn::Sub(exponent, exponent_of(bits))));
    };
    const Group both{hn::ShiftLeft<14>(hn::Add(term(a), term(b))), exponent};
    store(from_bits(accumulator.template add<false>(ints(0), both, {ints(0), ints(0)})), sums + i, count);
  });
}

void add_bias(const Arithmetic& arithmetic, const float* bias, float* sums, Index n) {
  (arithmetic.has_f32_accumulator() ? add_bias_to<true> : add_bias_to<false>)(arithmetic, bias, sums, n);
}

constexpr EngineInstructions kInstructions = {unpack, slice, multiply, add_in_l1, add_bias};

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const bitwright::EngineInstructions& bitwright::engine_instructions(Isa isa) {
  return BITWRIGHT_COPY_FOR(isa, kInstructions);
}
#endif
