// The loops of `ChunkKernels` that pack codes narrower than a byte. Eight codes of any width fill whole
// bytes, and fit in a 64-bit word.
#if defined(BITWRIGHT_PACKING_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BITWRIGHT_PACKING_INL
#undef BITWRIGHT_PACKING_INL
#else
#define BITWRIGHT_PACKING_INL
#endif

#include "kernels/encode/bits-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {

// In each field of `width` bits, the lowest `kept`.
constexpr std::uint64_t low_bits_of_fields(int width, int kept) {
  const std::uint64_t ones = width == 64 ? 1 : ~std::uint64_t{0} / ((std::uint64_t{1} << width) - 1);
  return ones * ((std::uint64_t{1} << kept) - 1);
}

inline constexpr auto kLongCodes = static_cast<Index>(8 * hn::MaxLanes(kLongs));

// Closes the gap between the two halves of each field of `kWidth` bits, whose low `used` bits are in use.
template <int kWidth>
HWY_INLINE Longs close_gaps(Longs words, int used) {
  const Longs low = hn::Set(kLongs, low_bits_of_fields(kWidth, kWidth / 2));
  return hn::Or(hn::And(low, words), hn::AndNot(low, words) >> hn::Set(kLongs, kWidth / 2 - used));
}

template <int kWidth>
HWY_INLINE Longs open_gaps(Longs words, int used) {
  const Longs low = hn::Set(kLongs, low_bits_of_fields(kWidth, used));
  return hn::Or(hn::And(low, words), hn::AndNot(low, words) << hn::Set(kLongs, kWidth / 2 - used));
}

// Changes the words that hold the codes from `begin` to `end`, and perhaps a few more.
template <class Change>
HWY_INLINE void change_words(std::uint8_t* codes, Index begin, Index end, const Change& change) {
  for (Index i = begin; i < end; i += kLongCodes) {
    auto* const words = reinterpret_cast<std::uint64_t*>(codes + i);
    hn::StoreU(change(hn::LoadU(kLongs, words)), kLongs, words);
  }
}

// Copies a whole word where that stays within the `room` bytes that are left.
HWY_INLINE void copy_word(void* to, const void* from, Index room) {
  if (room >= 8) {
    std::memcpy(to, from, 8);
  } else {
    std::memcpy(to, from, room);
  }
}

inline constexpr hn::ScalableTag<std::int16_t> kPairs;
inline constexpr hn::Rebind<std::uint8_t, hn::ScalableTag<std::int16_t>> kPackedPairs;
inline constexpr auto kPairCodes = static_cast<Index>(2 * hn::MaxLanes(kPairs));

[[gnu::flatten]] inline void pack(std::uint8_t* codes, int bits, std::uint8_t* packed, Index n) {
  std::fill(codes + n, codes + round_up(n, kLongCodes), 0);
  const bool is_vectorized = bits == 4 && kPairCodes >= 8;
  Index i = 0;
  for (; is_vectorized && i + kPairCodes <= n; i += kPairCodes) {
    prefetch_output(packed + i / 2);
    const auto pairs = hn::LoadU(kPairs, reinterpret_cast<const std::int16_t*>(codes + i));
    const auto joined = hn::And(hn::Or(pairs, hn::ShiftRight<4>(pairs)), hn::Set(kPairs, 0xFF));
    hn::StoreU(hn::DemoteTo(kPackedPairs, joined), kPackedPairs, packed + i / 2);
  }
  change_words(codes, i, n, [&](Longs words) HWY_ATTR {
    return close_gaps<64>(close_gaps<32>(close_gaps<16>(words, bits), 2 * bits), 4 * bits);
  });
  const Index bytes = ceil_div(n * bits, 8);
  for (Index place = i / 8 * bits; i < n; i += 8, place += bits)
    copy_word(packed + place, codes + i, bytes - place);
}

[[gnu::flatten]] inline void unpack(const std::uint8_t* packed, int bits, std::uint8_t* codes, Index n) {
  const bool is_vectorized = bits == 4 && kPairCodes >= 8;
  Index i = 0;
  for (; is_vectorized && i + kPairCodes <= n; i += kPairCodes) {
    const auto joined = hn::PromoteTo(kPairs, hn::LoadU(kPackedPairs, packed + i / 2));
    const auto pairs = hn::And(hn::Or(joined, hn::ShiftLeft<4>(joined)), hn::Set(kPairs, 0x0F0F));
    hn::StoreU(pairs, kPairs, reinterpret_cast<std::int16_t*>(codes + i));
  }
  const Index begin = i;
  const Index bytes = ceil_div(n * bits, 8);
  for (Index place = i / 8 * bits; i < n; i += 8, place += bits)
    copy_word(codes + i, packed + place, bytes - place);
  change_words(codes, begin, n, [&](Longs words) HWY_ATTR {
    const Longs used = hn::And(words, hn::Set(kLongs, low_bits_of_fields(64, 8 * bits)));
    return open_gaps<16>(open_gaps<32>(open_gaps<64>(used, 4 * bits), 2 * bits), bits);
  });
}

}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
