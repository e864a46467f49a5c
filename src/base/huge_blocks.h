// Blocks of memory that are mapped from the system directly, in huge pages.
#pragma once

#include <cstddef>
#include <memory>

namespace bitwright {

inline constexpr std::size_t kHugePage = std::size_t{2} << 20;

/// Null if there is no memory. It goes back to the system on release, which malloc's heap may not.
std::shared_ptr<std::byte> allocate_huge_block(std::size_t bytes);

/// While one lives and there is no memory limit, released blocks are handed out again. It is for work that
/// packs layers of the same sizes over and over, where fresh pages cost as much as the packing. All blocks
/// together stay within a few of the most that were in use at once.
class HugeBlockReuse {
 public:
  HugeBlockReuse();
  HugeBlockReuse(const HugeBlockReuse&) = delete;
  HugeBlockReuse& operator=(const HugeBlockReuse&) = delete;
  ~HugeBlockReuse();
};

}  // namespace bitwright
