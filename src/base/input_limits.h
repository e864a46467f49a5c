// The limits on what a file may hold or ask for. Each lies well above real use, and is there so that a small
// file cannot take the stack, all memory or hours before it is refused. docs/limits.md states them.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/shape.h"

namespace bitwright {

// Tensors, wherever they come from.
inline constexpr Index kMostRank = 64;                  // as in NumPy
inline constexpr Index kMostElements = Index{1} << 48;  // leaves room to count the bits of any element type

// Models.
inline constexpr Index kMostNodes = 1'000'000;     // also once inlined
inline constexpr Index kMostAddedNodes = 250'000;  // by expanding operators: some 10,000 attentions
inline constexpr Index kMostGraphDepth = 32;       // real models reach 3 or 4
inline constexpr Index kMostCallDepth = 100;
inline constexpr Index kMostInlinedBytes = Index{1} << 29;  // of names and attributes
inline constexpr Index kMostWindowSize = Index{1} << 20;    // of a kernel, stride, dilation or pad

// Data.
inline constexpr Index kMostNpyHeaderBytes = 65'535;
inline constexpr Index kMostSafetensorsHeaderBytes = 100'000'000;  // as in the format's own reader
inline constexpr Index kMostArchiveMembers = 65'535;
inline constexpr Index kMostFreelyUnpackedBytes = Index{1} << 31;  // a larger member is held to the ratio
inline constexpr Index kMostUnpackingRatio = 100;
inline constexpr Index kMostEmptySamples = 65'536;
inline constexpr Index kMostImageSide = 65'535;
inline constexpr Index kMostImagePixels = Index{1} << 28;

// Plans, and other text.
inline constexpr Index kMostTomlBytes = Index{1} << 24;
inline constexpr Index kMostTextDepth = 32;  // of brackets in TOML or JSON, and of the parts of a dotted key
inline constexpr Index kMostIncludeDepth = 32;
inline constexpr Index kMostIncludes = 1'000;

[[noreturn]] void fail_past_limit(std::string_view what, Index limit);

/// Throws "`what` is over the limit of `limit`" if `count` is.
inline void require_within_limit(std::uint64_t count, Index limit, std::string_view what) {
  if (count > static_cast<std::uint64_t>(limit)) fail_past_limit(what, limit);
}

inline void require_rank_within_limit(std::size_t rank) { require_within_limit(rank, kMostRank, "the rank"); }

/// Throws unless a tensor could have this shape.
void require_possible_shape(const Shape& shape);

/// Throws if TOML or JSON is nested past `kMostTextDepth`. It need not be valid.
void require_shallow_text(std::string_view text);

}  // namespace bitwright
