#pragma once

#include <cstdint>

namespace bitwright {

/// Into the second-level cache. The address need not be that of anything.
[[gnu::always_inline]] inline void prefetch_at(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace bitwright
