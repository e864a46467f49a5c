// The table of kernels. Tests and benchmarks walk it, so a new row brings both.
#include <algorithm>

#include "kernels/gemm/kernel.h"

namespace bitwright {

extern const GemmKernel kPortableF32, kPortableInt16;
extern const GemmKernel kAvx2F32, kAvx2Int16, kAvx2Int8;
extern const GemmKernel kAvx512F32, kAvx512Int16, kAvx512Int8;
extern const GemmKernel kAvxVnniInt16, kAvxVnniInt8;
extern const GemmKernel kAvx512VnniInt16, kAvx512VnniInt8, kAvx512Bf16;
extern const GemmKernel kNeonF32, kNeonInt16, kNeonDotprodInt8, kNeonI8mmInt8;

std::vector<const GemmKernel*> gemm_kernels(Isa isa) {
  std::vector<const GemmKernel*> kernels = {
#ifdef __x86_64__
      &kAvx512Bf16,  &kAvx512VnniInt8, &kAvx512VnniInt16, &kAvx512Int8, &kAvx512Int16, &kAvx512F32,
      &kAvxVnniInt8, &kAvxVnniInt16,   &kAvx2Int8,        &kAvx2Int16,  &kAvx2F32,
#elif defined(__aarch64__)
      &kNeonI8mmInt8, &kNeonDotprodInt8, &kNeonInt16, &kNeonF32,
#endif
      &kPortableF32, &kPortableInt16,
  };
  std::erase_if(kernels, [isa](const GemmKernel* kernel) { return !includes(isa, kernel->isa); });
  return kernels;
}

const GemmKernel& float_kernel() {
  static const GemmKernel* const kernel = [] {
    const std::vector<const GemmKernel*> kernels = gemm_kernels();
    return *std::ranges::find(kernels, Lane::f32, &GemmKernel::lane);
  }();
  return *kernel;
}

const GemmKernel& bf16_kernel() {
  static const GemmKernel* const kernel = [] {
    const std::vector<const GemmKernel*> kernels = gemm_kernels();
    return *std::ranges::find_if_not(kernels, has_integer_sums, &GemmKernel::lane);
  }();
  return *kernel;
}

}  // namespace bitwright
