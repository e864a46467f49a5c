// What this machine offers: instruction sets, caches and cores.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace bitwright {

/// The instruction sets form a tree, in which each includes those to its left:
///
///   portable - neon - neon_dotprod - neon_i8mm
///            - avx2 - avx_vnni
///                   - avx512 - avx512_vnni - avx512_bf16
///
/// `avx2` has FMA, F16C and BMI2; `avx512` is F, BW, DQ and VL. Of two that a CPU has, the later is faster.
enum class Isa : std::uint8_t {
  portable,
  neon,
  neon_dotprod,
  neon_i8mm,
  avx2,
  avx_vnni,
  avx512,
  avx512_vnni,
  avx512_bf16
};

/// Whether every CPU that has `isa` can run code for `part`.
constexpr bool includes(Isa isa, Isa part) {
  while (isa != part && isa != Isa::portable) {
    isa = isa == Isa::avx2     ? Isa::portable
          : isa == Isa::avx512 ? Isa::avx2
                               : static_cast<Isa>(static_cast<int>(isa) - 1);
  }
  return isa == part;
}

/// Whether one instruction adds four products of bytes to a 32-bit sum, without saturating.
constexpr bool has_byte_dot(Isa isa) {
  return includes(isa, Isa::neon_dotprod) || includes(isa, Isa::avx_vnni) || includes(isa, Isa::avx512_vnni);
}

std::string_view isa_name(Isa isa);

/// Those that the CPU has, slowest first. If the environment variable BITWRIGHT_ISA names one, only those
/// that it includes.
std::vector<Isa> usable_isas();

/// The fastest of them. Read once.
Isa active_isa();

/// Bytes. Where the cores differ, these are the smaller ones'.
struct CacheSizes {
  std::size_t l1;  ///< for each core
  std::size_t l2;  ///< for each core: its share, where several have one between them
  std::size_t l3;  ///< for all the cores that share it; 0 if there is none
};
CacheSizes cache_sizes();

/// The cores that this process can keep busy, given its affinity and its cgroups' quotas.
int available_cores();

}  // namespace bitwright
