#include "base/cpu.h"

#include <sys/auxv.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "base/machine.h"

namespace bitwright {
namespace {

constexpr std::array<std::string_view, 9> kIsaNames = {"portable",  "neon",        "neon-dotprod",
                                                       "neon-i8mm", "avx2",        "avx-vnni",
                                                       "avx512",    "avx512-vnni", "avx512-bf16"};

// Whether the CPU has what `isa` adds to the sets that it includes.
bool has_additions_of(Isa isa) {
  switch (isa) {
    case Isa::portable:
      return true;
#ifdef __x86_64__
    case Isa::avx2:
      return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
             __builtin_cpu_supports("f16c") && __builtin_cpu_supports("bmi2");
    case Isa::avx_vnni: {  // not every compiler knows it by name
      std::array<unsigned, 4> words{};
      return __get_cpuid_count(7, 1, words.data(), &words[1], &words[2], &words[3]) != 0 &&
             (words[0] & bit_AVXVNNI) != 0;
    }
    case Isa::avx512:
      return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
             __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    case Isa::avx512_vnni:
      return __builtin_cpu_supports("avx512vnni");
    case Isa::avx512_bf16:
      return __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__)
    case Isa::neon:
      return true;
    case Isa::neon_dotprod:
      return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
    case Isa::neon_i8mm:
      return (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
#endif
    default:
      return false;
  }
}

bool cpu_has(Isa isa) {
  for (std::size_t i = 0; i < kIsaNames.size(); ++i) {
    if (includes(isa, static_cast<Isa>(i)) && !has_additions_of(static_cast<Isa>(i))) return false;
  }
  return true;
}

std::optional<Isa> requested_isa() {
  const char* const wanted = std::getenv("BITWRIGHT_ISA");
  if (wanted == nullptr || *wanted == '\0') return std::nullopt;
  const auto* const found = std::ranges::find(kIsaNames, wanted);
  if (found == kIsaNames.end()) {
    fail("BITWRIGHT_ISA is \"{}\"; use one of {}", wanted, join({kIsaNames.begin(), kIsaNames.end()}));
  }
  return static_cast<Isa>(found - kIsaNames.begin());
}

// The kernel's description comes first, as the C library knows nothing of sharing, and gives 0 on Arm.
CacheSizes caches_of(int cpu) {
  const auto choose = [](std::size_t described, int name, std::size_t otherwise) {
    if (described > 0) return described;
    const long size = sysconf(name);
    return size > 0 ? static_cast<std::size_t>(size) : otherwise;
  };
  const CacheSizes described = described_caches(cpu);
  return {choose(described.l1, _SC_LEVEL1_DCACHE_SIZE, std::size_t{32} << 10),
          choose(described.l2, _SC_LEVEL2_CACHE_SIZE, std::size_t{512} << 10),
          choose(described.l3, _SC_LEVEL3_CACHE_SIZE, 0)};
}

}  // namespace

std::string_view isa_name(Isa isa) { return kIsaNames.at(static_cast<std::size_t>(isa)); }

std::vector<Isa> usable_isas() {
  const std::optional<Isa> limit = requested_isa();
  std::vector<Isa> isas;
  for (std::size_t i = 0; i < kIsaNames.size(); ++i) {
    const auto isa = static_cast<Isa>(i);
    if (includes(limit.value_or(isa), isa) && cpu_has(isa)) isas.push_back(isa);
  }
  return isas;
}

Isa active_isa() {
  static const Isa isa = usable_isas().back();
  return isa;
}

// A CPU with two kinds of core numbers one kind first and the other last.
CacheSizes cache_sizes() {
  static const CacheSizes sizes = [] {
    const std::vector<int> cpus = allowed_cpus();
    const CacheSizes first = caches_of(cpus.front());
    const CacheSizes last = caches_of(cpus.back());
    return CacheSizes{std::min(first.l1, last.l1), std::min(first.l2, last.l2), std::min(first.l3, last.l3)};
  }();
  return sizes;
}

int available_cores() {
  const auto cores = static_cast<double>(allowed_cpus().size());
  return static_cast<int>(std::min(cores, std::ceil(cpu_quota().value_or(cores))));
}

}  // namespace bitwright
