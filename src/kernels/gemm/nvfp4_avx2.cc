#ifdef __x86_64__

#include <hwy/base.h>
#include <immintrin.h>

#include "kernels/gemm/nvfp4.h"

HWY_PUSH_ATTRIBUTES("avx2,fma")
#include "kernels/gemm/nvfp4_tile.h"

namespace bitwright {
namespace {

struct Ops {
  static constexpr int kLanes = 8;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 1;
  using Floats = Lanes<float, kLanes>;
  using Words = Lanes<std::int16_t, 2 * kLanes>;

  static Words multiply_bytes(Floats right, Floats left) {
    return reinterpret_cast<Words>(
        _mm256_maddubs_epi16(_mm256_castps_si256(right), _mm256_castps_si256(left)));
  }
  static Floats add_pairs(Words sums) {
    const __m256i whole = _mm256_madd_epi16(reinterpret_cast<__m256i>(sums), _mm256_set1_epi16(1));
    return __builtin_convertvector(reinterpret_cast<Lanes<std::int32_t, kLanes>>(whole), Floats);
  }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
};

}  // namespace

extern constexpr GemmKernel kAvx2Nvfp4 = Nvfp4Tiles<Ops>::kernel("avx2 nvfp4", Isa::avx2);

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
