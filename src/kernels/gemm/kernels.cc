// Each instruction set's file ends with the table of its kernels, fastest first. Tests and benchmarks walk
// those, so a new row brings both.
#include <algorithm>

#include "kernels/gemm/kernel.h"

namespace bitwright {

extern const std::span<const GemmKernel> kPortableKernels, kNeonKernels, kNeonDotprodKernels,
    kNeonI8mmKernels;
extern const std::span<const GemmKernel> kAvx2Kernels, kAvxVnniKernels, kAvx512Kernels, kAvx512VnniKernels,
    kAvx512Bf16Kernels;

std::vector<const GemmKernel*> gemm_kernels(Isa isa) {
  const std::initializer_list<std::span<const GemmKernel>> tables = {
#ifdef __x86_64__
      kAvx512Bf16Kernels, kAvx512VnniKernels, kAvx512Kernels, kAvxVnniKernels, kAvx2Kernels,
#elif defined(__aarch64__)
      kNeonI8mmKernels,
      kNeonDotprodKernels,
      kNeonKernels,
#endif
      kPortableKernels,
  };
  std::vector<const GemmKernel*> kernels;
  for (const std::span<const GemmKernel> table : tables) {
    for (const GemmKernel& kernel : table) {
      if (includes(isa, kernel.isa)) kernels.push_back(&kernel);
    }
  }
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
