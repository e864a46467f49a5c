// VNNI's byte product, for the Highway targets of x86. They do not promise it, so it is spelled out.
#if defined(BITWRIGHT_BYTE_DOT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BITWRIGHT_BYTE_DOT_INL
#undef BITWRIGHT_BYTE_DOT_INL
#else
#define BITWRIGHT_BYTE_DOT_INL
#endif

#include "kernels/vector/lanes-inl.h"

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {

/// Adds to each lane the products of four uint8 codes and four int8 weights. It is volatile, or GCC would
/// reorder a step until it runs out of registers.
template <class Sums>
HWY_INLINE void add_dot(Sums& sums, Ints codes, Ints weights) {
#if HWY_TARGET == HWY_AVX3
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes.raw), "v"(weights.raw));
#else
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes.raw), "x"(weights.raw));
#endif
}

HWY_INLINE Ints broadcast_lane(const std::byte* source) {
  std::int32_t lane = 0;
  std::memcpy(&lane, source, sizeof lane);
  return hn::Set(kInts, lane);
}

}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
#endif
