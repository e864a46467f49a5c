// Ties Highway's targets to our instruction sets. Include it before any Highway header.
//
// A file of vector code is compiled once for each target, through <hwy/foreach_target.h>, into a namespace of
// that target's name. We pick among the copies ourselves, since Highway's own dispatch needs its shared
// library.
#pragma once

#include <type_traits>

#include "base/cpu.h"

// The portable target is then one lane wide with every compiler, as it is with GCC 12. The emulated vectors
// differ at the edges: the greatest of lanes that are all -infinity is finite.
#define HWY_BROKEN_EMU128 1

#ifdef __x86_64__
#define HWY_DISABLE_PCLMUL_AES
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SCALAR))
#else
#define HWY_COMPILE_ONLY_STATIC
#endif

namespace bitwright {

/// A copy that was not compiled is null.
template <class T>
const T& copy_for(Isa isa, const T* fallback, std::type_identity_t<const T*> avx2,
                  std::type_identity_t<const T*> avx512) {
  if (includes(isa, Isa::avx512) && avx512 != nullptr) return *avx512;
  return includes(isa, Isa::avx2) && avx2 != nullptr ? *avx2 : *fallback;
}

}  // namespace bitwright

/// The copy of the constant `name` that was compiled for `isa`.
#define BITWRIGHT_COPY_FOR(isa, name) \
  copy_for(isa, &HWY_STATIC_DISPATCH(name), HWY_CHOOSE_AVX2(name), HWY_CHOOSE_AVX3(name))
