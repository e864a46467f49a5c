#include "kernels/conv/planes.h"

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv/planes.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

void interleave(const std::uint8_t* first_plane, Index plane_stride, Index planes, Index count,
                std::uint8_t* pixels) {
  constexpr hn::CappedTag<std::uint8_t, 32> kTag;
  constexpr auto kWidth = static_cast<Index>(hn::MaxLanes(kTag));
  Index i = 0;
  const auto plane = [&](Index k) HWY_ATTR { return hn::LoadU(kTag, first_plane + k * plane_stride + i); };
  for (; i + kWidth <= count; i += kWidth) {
    if (planes == 2) hn::StoreInterleaved2(plane(0), plane(1), kTag, pixels + 2 * i);
    if (planes == 3) hn::StoreInterleaved3(plane(0), plane(1), plane(2), kTag, pixels + 3 * i);
    if (planes == 4) hn::StoreInterleaved4(plane(0), plane(1), plane(2), plane(3), kTag, pixels + 4 * i);
  }
  for (; i < count; ++i) {
    for (Index k = 0; k < planes; ++k) pixels[i * planes + k] = first_plane[k * plane_stride + i];
  }
}

constexpr auto kInterleave = interleave;

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void bitwright::interleave_planes(const std::uint8_t* first_plane, Index plane_stride, Index planes,
                                  Index count, std::uint8_t* pixels) {
  BITWRIGHT_COPY_FOR(active_isa(), kInterleave)(first_plane, plane_stride, planes, count, pixels);
}
#endif
