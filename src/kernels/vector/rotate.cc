#include "kernels/vector/rotate.h"

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/rotate.cc"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

HWY_INLINE void rotate_halves(const float* x, const float* cos, const float* sin, float* y, Index half) {
  for_each_vector(half, [&](Index i, auto count) HWY_ATTR {
    const Index j = half + i;
    const Floats a = load(x + i, count);
    const Floats b = load(x + j, count);
    store(hn::Sub(hn::Mul(a, load(cos + i, count)), hn::Mul(b, load(sin + i, count))), y + i, count);
    store(hn::Add(hn::Mul(b, load(cos + j, count)), hn::Mul(a, load(sin + j, count))), y + j, count);
  });
}

HWY_INLINE void rotate_neighbours(const float* x, const float* cos, const float* sin, float* y, Index width) {
#if HWY_TARGET == HWY_SCALAR
  for (Index i = 0; i < width; i += 2) rotate_halves(x + i, cos + i, sin + i, y + i, 1);
#else
  for_each_vector(width, [&](Index i, auto count) HWY_ATTR {
    const Floats values = load(x + i, count);
    const Floats swapped = hn::Reverse2(kFloats, values);
    const Floats turned = hn::OddEven(swapped, hn::Neg(swapped));
    store(hn::Add(hn::Mul(values, load(cos + i, count)), hn::Mul(turned, load(sin + i, count))), y + i,
          count);
  });
#endif
}

[[gnu::flatten]] void rotate(Pairing pairing, const float* x, const float* cos, const float* sin, float* y,
                             Index width) {
  if (pairing == Pairing::halves) return rotate_halves(x, cos, sin, y, width / 2);
  rotate_neighbours(x, cos, sin, y, width);
}

constexpr Rotate kRotate = rotate;

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
bitwright::Rotate bitwright::rotate_kernel(Isa isa) { return BITWRIGHT_COPY_FOR(isa, kRotate); }
#endif
