#include "kernels/conv/winograd_transforms.h"

#include <algorithm>
#include <array>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv/winograd_transforms.cc"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

// Each of these transforms one line: `in(i)` gives a vector, and `out(i, vector)` takes one.

struct SideOfTwo {
  static constexpr int kSide = 2;

  template <class In, class Out>
  static HWY_INLINE void to_points(const In& in, const Out& out) {
    const auto second = in(1);
    const auto third = in(2);
    out(0, hn::Sub(in(0), third));
    out(1, hn::Add(second, third));
    out(2, hn::Sub(third, second));
    out(3, hn::Sub(second, in(3)));
  }

  template <class In, class Out>
  static HWY_INLINE void to_pixels(const In& in, const Out& out) {
    const auto second = in(1);
    const auto third = in(2);
    out(0, hn::Add(hn::Add(in(0), second), third));
    out(1, hn::Sub(hn::Sub(second, third), in(3)));
  }

  static HWY_INLINE Floats unscaled(Floats sums) { return hn::Mul(sums, splat(0.25F)); }
  static HWY_INLINE Ints unscaled(Ints sums) { return hn::ShiftRight<2>(sums); }
};

// The points are 0, 1, -1, 2, -2 and infinity. Each pass makes codes at most 10 times as large, so int16
// holds them.
struct SideOfFour {
  static constexpr int kSide = 4;

  template <class In, class Out>
  static HWY_INLINE void to_points(const In& in, const Out& out) {
    const auto x1 = in(1);
    const auto x2 = in(2);
    const auto x3 = in(3);
    const auto x4 = in(4);
    const auto even_at_one = hn::Sub(x4, hn::ShiftLeft<2>(x2));
    const auto odd_at_one = hn::Sub(x3, hn::ShiftLeft<2>(x1));
    const auto even_at_two = hn::Sub(x4, x2);
    const auto odd_at_two = twice(hn::Sub(x3, x1));
    out(0, hn::Add(hn::ShiftLeft<2>(hn::Sub(in(0), x2)), even_at_two));
    out(1, hn::Add(even_at_one, odd_at_one));
    out(2, hn::Sub(even_at_one, odd_at_one));
    out(3, hn::Add(even_at_two, odd_at_two));
    out(4, hn::Sub(even_at_two, odd_at_two));
    out(5, hn::Sub(hn::Sub(in(5), x3), twice(odd_at_two)));
  }

  // The last point counts twice, since its weights would not fit in int16 with their whole factor of 24.
  template <class In, class Out>
  static HWY_INLINE void to_pixels(const In& in, const Out& out) {
    const Ints even_at_one = hn::Add(in(1), in(2));
    const Ints odd_at_one = hn::Sub(in(1), in(2));
    const Ints even_at_two = hn::Add(in(3), in(4));
    const Ints odd_at_two = hn::Sub(in(3), in(4));
    out(0, hn::Add(hn::Add(in(0), even_at_one), even_at_two));
    out(1, hn::Add(odd_at_one, twice(odd_at_two)));
    out(2, hn::Add(even_at_one, hn::ShiftLeft<2>(even_at_two)));
    out(3, hn::Add(odd_at_one, twice(hn::Add(hn::ShiftLeft<2>(odd_at_two), in(5)))));
  }

  static HWY_INLINE Ints unscaled(Ints sums) {
    constexpr std::int32_t kInverseOfNine = 954437177;  // 9 times this is 2 * 2^32 + 1
    return hn::ShiftRight<6>(hn::Mul(sums, hn::Set(kInts, kInverseOfNine)));
  }

  template <class V>
  static HWY_INLINE V twice(V values) {
    return hn::Add(values, values);
  }
};

// Along the lines, and then down the columns.
template <class Form, class Pixel, class Put>
HWY_INLINE void pixels_to_points(const Pixel& pixel, const Put& put) {
  constexpr int kSize = Form::kSide + 2;
  decltype(pixel(0)) across[kSize][kSize];
#pragma GCC unroll 6
  for (int y = 0; y < kSize; ++y) {
    Form::to_points([&](int x) HWY_ATTR { return pixel(y * kSize + x); },
                    [&](int x, auto values) HWY_ATTR { across[y][x] = values; });
  }
#pragma GCC unroll 6
  for (int x = 0; x < kSize; ++x) {
    Form::to_points([&](int y) HWY_ATTR { return across[y][x]; },
                    [&](int y, auto values) HWY_ATTR { put(y * kSize + x, values); });
  }
}

[[gnu::flatten]] void read_floats(const std::byte* const* pixels, std::byte* points, Index stride,
                                  Index channels) {
  for_each_vector(channels, [&](Index c, auto count) HWY_ATTR {
    pixels_to_points<SideOfTwo>(
        [&](Index i) HWY_ATTR { return load(reinterpret_cast<const float*>(pixels[i]) + c, count); },
        [&](Index i, Floats values)
            HWY_ATTR { store(values, reinterpret_cast<float*>(points + i * stride) + c); });
  });
}

// The last vector moves back to overlap the one before it. Fewer channels than a vector take narrower ones.
template <class Form, std::size_t kMostLanes = 32>
[[gnu::flatten, gnu::noinline]] void read_codes(const std::byte* const* pixels, std::byte* points,
                                                Index stride, Index channels) {
  constexpr hn::CappedTag<std::int16_t, kMostLanes> kWords;
  constexpr hn::Rebind<std::uint8_t, std::remove_const_t<decltype(kWords)>> kBytes;
  constexpr auto kWidth = static_cast<Index>(hn::MaxLanes(kWords));
  if constexpr (kWidth > kFewestWinogradCodes) {
    if (channels < kWidth) return read_codes<Form, kWidth / 2>(pixels, points, stride, channels);
  }
  for (Index next = 0; next < channels; next += kWidth) {
    const Index c = std::min(next, channels - kWidth);
    pixels_to_points<Form>(
        [&](Index i) HWY_ATTR {
          return hn::PromoteTo(kWords,
                               hn::LoadU(kBytes, reinterpret_cast<const std::uint8_t*>(pixels[i]) + c));
        },
        [&](Index i, auto values) HWY_ATTR {
          hn::StoreU(values, kWords, reinterpret_cast<std::int16_t*>(points + i * stride) + c);
        });
  }
}

template <class Form, class Sum>
[[gnu::flatten]] void points_to_pixels(const std::byte* points, Index stride, std::byte* pixels,
                                       Index pixel_stride, Index line_stride, Index channels) {
  constexpr int kSize = Form::kSide + 2;
  for (Index c = 0; c < channels; c += kLanes) {
    hn::Vec<hn::ScalableTag<Sum>> across[kSize][Form::kSide];
    const std::byte* line = points + c * sizeof(Sum);
#pragma GCC unroll 6
    for (int y = 0; y < kSize; ++y, line += kSize * stride) {
      Form::to_pixels([&](int x) HWY_ATTR { return load(reinterpret_cast<const Sum*>(line + x * stride)); },
                      [&](int x, auto sums) HWY_ATTR { across[y][x] = sums; });
    }
    Sum* column = reinterpret_cast<Sum*>(pixels) + c;
#pragma GCC unroll 4
    for (int x = 0; x < Form::kSide; ++x, column += pixel_stride) {
      Form::to_pixels([&](int y) HWY_ATTR { return across[y][x]; },
                      [&](int y, auto sums)
                          HWY_ATTR { store(Form::unscaled(sums), column + y * line_stride); });
    }
  }
}

constexpr WinogradTransforms kFloatsByTwo = {2, read_floats, points_to_pixels<SideOfTwo, float>};
constexpr WinogradTransforms kCodesByTwo = {2, read_codes<SideOfTwo>,
                                            points_to_pixels<SideOfTwo, std::int32_t>};
constexpr WinogradTransforms kCodesByFour = {4, read_codes<SideOfFour>,
                                             points_to_pixels<SideOfFour, std::int32_t>};

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitwright {

const WinogradTransforms& float_winograd_transforms(Isa isa) { return BITWRIGHT_COPY_FOR(isa, kFloatsByTwo); }

const WinogradTransforms& integer_winograd_transforms(Isa isa, Index side) {
  return side == 2 ? BITWRIGHT_COPY_FOR(isa, kCodesByTwo) : BITWRIGHT_COPY_FOR(isa, kCodesByFour);
}

}  // namespace bitwright
#endif
