#ifdef __x86_64__

#include <hwy/base.h>
#include <immintrin.h>

#include "kernels/gemm/nvfp4.h"

HWY_PUSH_ATTRIBUTES("avx512f,avx512bw")
#include "kernels/gemm/nvfp4_tile.h"

namespace bitwright {
namespace {

struct Ops {
  static constexpr int kLanes = 16;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 2;
  using Floats = Lanes<float, kLanes>;
  using Words = Lanes<std::int16_t, 2 * kLanes>;

  static Words multiply_bytes(Floats right, Floats left) {
    return reinterpret_cast<Words>(
        _mm512_maddubs_epi16(_mm512_castps_si512(right), _mm512_castps_si512(left)));
  }
  static Floats add_pairs(Words sums) {
    const __m512i whole = _mm512_madd_epi16(reinterpret_cast<__m512i>(sums), _mm512_set1_epi16(1));
    return __builtin_convertvector(reinterpret_cast<Lanes<std::int32_t, kLanes>>(whole), Floats);
  }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
};

}  // namespace

extern constexpr GemmKernel kAvx512Nvfp4 = Nvfp4Tiles<Ops>::kernel("avx512 nvfp4", Isa::avx512);

}  // namespace bitwright
HWY_POP_ATTRIBUTES

#endif
