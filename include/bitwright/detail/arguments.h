// Not for users: from what a user typed to what it means.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace bitwright {
struct PlanInfo;
}  // namespace bitwright

namespace bitwright::detail {

/// The bytes in a size such as "128M", "1.5G" or "65536". K, M, G and T are powers of 1024, with or without a
/// "B" or an "iB" after them. Throws on anything else, and on a size of 0.
std::uint64_t parse_memory_size(std::string_view size);

/// One built-in plan. The error for an unknown name suggests the nearest.
PlanInfo plan_named(const std::string& name);

}  // namespace bitwright::detail
