#include "base/cpu.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>

#include "base/error.h"
#include "base/shape.h"

namespace bitwright {
namespace {

constexpr std::array<std::string_view, 5> kIsaNames = {"portable", "avx2", "avx512", "avx512-vnni",
                                                       "avx512-bf16"};

Isa detect_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("f16c") ||
      !__builtin_cpu_supports("bmi2")) {
    return Isa::portable;
  }
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return Isa::avx2;
  }
  if (!__builtin_cpu_supports("avx512vnni")) return Isa::avx512;
  return __builtin_cpu_supports("avx512bf16") ? Isa::avx512_bf16 : Isa::avx512_vnni;
#else
  return Isa::portable;
#endif
}

Isa choose_isa() {
  const char* const wanted = std::getenv("BITWRIGHT_ISA");
  if (wanted == nullptr || *wanted == '\0') return detect_isa();
  const auto* const found = std::ranges::find(kIsaNames, wanted);
  if (found == kIsaNames.end()) {
    fail("BITWRIGHT_ISA is \"{}\"; use one of {}", wanted, join({kIsaNames.begin(), kIsaNames.end()}));
  }
  return std::min(detect_isa(), static_cast<Isa>(found - kIsaNames.begin()));
}

// Some systems report 0.
std::size_t cache_size(int name, std::size_t otherwise) {
  const long size = sysconf(name);
  return size > 0 ? static_cast<std::size_t>(size) : otherwise;
}

}  // namespace

std::string_view isa_name(Isa isa) { return kIsaNames.at(static_cast<std::size_t>(isa)); }

Isa active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

std::vector<Isa> usable_isas() {
  std::vector<Isa> isas;
  for (int level = 0; level <= static_cast<int>(active_isa()); ++level)
    isas.push_back(static_cast<Isa>(level));
  return isas;
}

CacheSizes cache_sizes() {
  static const CacheSizes sizes{cache_size(_SC_LEVEL1_DCACHE_SIZE, std::size_t{32} << 10),
                                cache_size(_SC_LEVEL2_CACHE_SIZE, std::size_t{512} << 10)};
  return sizes;
}

int available_cores() {
  cpu_set_t allowed;
  Index cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                    : sysconf(_SC_NPROCESSORS_ONLN);
  std::ifstream limit("/sys/fs/cgroup/cpu.max");  // "QUOTA PERIOD", or "max PERIOD" for no limit
  Index quota = 0;
  Index period = 0;
  if (limit >> quota >> period && period > 0) cores = std::min(cores, ceil_div(quota, period));
  return static_cast<int>(std::max<Index>(cores, 1));
}

}  // namespace bitwright
