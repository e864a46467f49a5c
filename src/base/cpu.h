// What this machine offers: instruction sets, caches and cores.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace bitwright {

/// Each level includes those before it. `avx512` is F, BW, DQ and VL; `avx2` includes FMA and F16C.
enum class Isa : std::uint8_t { portable, avx2, avx512, avx512_vnni, avx512_bf16 };

std::string_view isa_name(Isa isa);

/// The CPU's best level, unless the environment variable BITWRIGHT_ISA names a lower one. Read once.
Isa active_isa();

/// Every level up to the active one.
std::vector<Isa> usable_isas();

/// Bytes for each core.
struct CacheSizes {
  std::size_t l1;
  std::size_t l2;
};
CacheSizes cache_sizes();

/// The cores that this process can keep busy, given its affinity and its cgroup's quota.
int available_cores();

}  // namespace bitwright
