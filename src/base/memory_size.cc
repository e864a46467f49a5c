#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <string>

#include "base/error.h"
#include "base/memory_limit.h"
#include "bitwright/detail/arguments.h"

namespace bitwright {

std::uint64_t detail::parse_memory_size(std::string_view size) {
  double number = 0;
  const char* const end = size.data() + size.size();
  const char* const rest =
      std::from_chars(size.data(), size.data() + size.size(), number, std::chars_format::fixed).ptr;
  std::string unit(rest + (rest != end && *rest == ' ' ? 1 : 0), end);
  std::ranges::transform(unit, unit.begin(), [](unsigned char letter) { return std::toupper(letter); });
  const std::size_t prefix = unit.empty() ? std::string_view::npos : std::string_view("KMGT").find(unit[0]);
  if (prefix != std::string_view::npos) {
    number = std::ldexp(number, 10 * static_cast<int>(prefix + 1));
    unit.erase(0, unit.substr(1) == "IB" ? 2 : 1);
  }
  if ((!unit.empty() && unit != "B") || !(number >= 1 && number < 0x1p62))
    fail("\"{}\" is not a size of memory; write it as 128M, 1.5G or a number of bytes", size);
  return static_cast<std::uint64_t>(number);
}

std::string memory_size_text(std::uint64_t bytes) {
  constexpr std::uint64_t kKibibyte = 1024;
  if (bytes >= kKibibyte * kKibibyte) return text("{}M", ((bytes - 1) >> 20) + 1);
  return bytes >= kKibibyte ? text("{}K", (bytes - 1) / kKibibyte + 1) : text("{} bytes", bytes);
}

// The process's size varies a little from one start to the next, and the figure must work the next time.
void refuse_memory_limit(std::uint64_t limit, std::uint64_t needed, std::string_view reason) {
  fail("the memory limit is too small: the least that would do is {}, not {} ({})",
       memory_size_text(needed + needed / 32 + kMemoryHeadroom), memory_size_text(limit), reason);
}

}  // namespace bitwright
