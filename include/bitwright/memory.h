#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace bitwright {

/// The bytes in a size such as "128M", "1.5G" or "65536". K, M, G and T are powers of 1024, with or without a
/// "B" or an "iB" after them. Throws on anything else, and on a size of 0.
std::uint64_t parse_memory_size(std::string_view size);

/// The process's memory, and what one session has done to stay within its limit.
struct MemoryStats {
  std::uint64_t resident_bytes = 0;  ///< of the whole process, mapped pages included
  std::uint64_t peak_bytes = 0;      ///< the most since the process began
  std::optional<std::uint64_t> limit_bytes;
  std::optional<std::uint64_t> free_bytes;  ///< under the limit
  std::int64_t evictions = 0;               ///< how often a layer's weights were dropped
  std::int64_t reloads = 0;                 ///< how often they were made again
};

}  // namespace bitwright
