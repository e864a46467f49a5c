// What the encoders' loops share: a float's bits, and prefetching.
#if defined(BITWRIGHT_BITS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BITWRIGHT_BITS_INL
#undef BITWRIGHT_BITS_INL
#else
#define BITWRIGHT_BITS_INL
#endif

#include <algorithm>
#include <bit>

#include "kernels/encode/chunks.h"
#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {

inline constexpr hn::ScalableTag<std::uint32_t> kWords;
inline constexpr hn::ScalableTag<std::uint64_t> kLongs;
using Longs = hn::Vec<hn::ScalableTag<std::uint64_t>>;
using Words = hn::Vec<hn::ScalableTag<std::uint32_t>>;

// The parts of a float32.
inline constexpr std::int32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr std::int32_t kExponentMask = 0x7F800000;
inline constexpr std::int32_t kFractionMask = 0x007FFFFF;
inline constexpr std::int32_t kQuietNanBits = 0x7FC00000;

HWY_INLINE Ints ints(std::int32_t value) { return hn::Set(kInts, value); }
HWY_INLINE Ints bits_of(Floats values) { return hn::BitCast(kInts, values); }
HWY_INLINE Floats from_bits(Ints bits) { return hn::BitCast(kFloats, bits); }
/// As integers, magnitudes keep their order, and NaN comes after infinity.
HWY_INLINE Ints magnitude_bits(Floats values) { return hn::And(bits_of(values), ints(kMagnitudeMask)); }
HWY_INLINE Ints sign_bits(Ints bits) { return hn::AndNot(ints(kMagnitudeMask), bits); }
/// Shifts zeros in. A vector of counts costs x86 half of what one count for all lanes does.
HWY_INLINE Ints shift_right(Ints bits, Ints counts) {
  return hn::BitCast(kInts, hn::BitCast(kWords, bits) >> hn::BitCast(kWords, counts));
}

// The CPU's own prefetcher stops at each page, and rests while we compute on what is in the cache. So while
// one chunk is encoded we ask for the next, at an even pace: 5 lines in 16 as the block scales are chosen,
// and the rest as the codes are written.
inline constexpr Index kLineValues = 16;
inline constexpr Index kEarlyLines = 5;
HWY_INLINE void prefetch_ahead(const float* x) { __builtin_prefetch(x + kChunk, 0, 2); }
HWY_INLINE void prefetch_output(const std::uint8_t* codes) { __builtin_prefetch(codes + kChunk / 2, 1); }

}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
