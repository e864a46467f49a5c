#include "kernels/gemm/nvfp4.h"

#ifdef __x86_64__

#include <immintrin.h>

#include <cstring>

#include "formats/minifloat.h"

namespace bitwright {

extern const GemmKernel kAvx2Nvfp4, kAvx512Nvfp4;

namespace {

constexpr int kOffset = 12;
constexpr Index kBlockBytes = kNvfp4Block / 2;

const std::array<float, 256>& e4m3_values() {
  static const auto values = [] {
    std::array<float, 256> table;
    for (std::uint32_t code = 0; code < table.size(); ++code) table[code] = decode_minifloat(kE4m3, code);
    return table;
  }();
  return values;
}

// The even elements come first, and then the odd ones. Any order will do that both sides share.
template <bool kIsLeft>
[[gnu::target("avx2")]] void make_block(std::uint64_t codes, float scale, float* lanes) {
  const __m128i doubled = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
  const __m128i nibbles =
      _mm_set_epi64x(static_cast<std::int64_t>(codes >> 4), static_cast<std::int64_t>(codes));
  const __m128i elements = _mm_shuffle_epi8(doubled, _mm_and_si128(nibbles, _mm_set1_epi8(15)));
  const __m128i raised = _mm_add_epi8(elements, _mm_set1_epi8(kOffset));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(lanes), kIsLeft ? elements : raised);
  float offset = 0;
  if constexpr (kIsLeft) {
    const __m128i halves = _mm_sad_epu8(raised, _mm_setzero_si128());
    const Index sum = _mm_cvtsi128_si32(halves) + _mm_extract_epi32(halves, 2) - kNvfp4Block * kOffset;
    scale /= 4;
    offset = static_cast<float>(-kOffset * sum) * scale;
  }
  _mm_storeu_ps(lanes + kNvfp4ScaleLane, _mm_setr_ps(scale, offset, 0, 0));
}

template <bool kIsLeft>
[[gnu::target("avx2")]] void make_row(const std::byte* codes, const std::uint8_t* scales, Index n,
                                      float* lanes) {
  const std::array<float, 256>& scale_values = e4m3_values();
  std::uint64_t block = 0;
  for (; n >= kNvfp4Block; n -= kNvfp4Block, codes += kBlockBytes, lanes += kNvfp4BlockLanes) {
    std::memcpy(&block, codes, kBlockBytes);
    make_block<kIsLeft>(block, scale_values[*scales++], lanes);
  }
  if (n == 0) return;
  std::uint64_t last = 0;
  std::memcpy(&last, codes, ceil_div(n, 2));
  make_block<kIsLeft>(last & ((std::uint64_t{1} << 4 * n) - 1), scale_values[*scales], lanes);
}

constexpr Nvfp4Kernel kAvx2Kernel = {&kAvx2Nvfp4, make_row<true>, make_row<false>};
constexpr Nvfp4Kernel kAvx512Kernel = {&kAvx512Nvfp4, make_row<true>, make_row<false>};

}  // namespace

const Nvfp4Kernel* nvfp4_kernel(Isa isa) {
  return includes(isa, Isa::avx512) ? &kAvx512Kernel : includes(isa, Isa::avx2) ? &kAvx2Kernel : nullptr;
}

}  // namespace bitwright

#else

const bitwright::Nvfp4Kernel* bitwright::nvfp4_kernel(Isa /*isa*/) { return nullptr; }

#endif
