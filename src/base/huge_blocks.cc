#include "base/huge_blocks.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "base/fork.h"
#include "base/memory_limit.h"

namespace bitwright {
namespace {

std::shared_ptr<std::byte> map_huge_pages(std::size_t bytes) {
  const std::size_t length = bytes + kHugePage;
  void* const base = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return nullptr;
  void* start = base;
  std::size_t room = length;
  std::align(kHugePage, bytes, start, room);
  madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(start), [base, length](std::byte*) { munmap(base, length); }};
}

class BlockShelf {
 public:
  /// Never destroyed, as a block may be released during the program's exit.
  static BlockShelf& get() {
    static auto* const shelf = new BlockShelf;
    return *shelf;
  }

  bool is_open() const { return users_ > 0 && memory_limit() == 0; }
  void open() { ++users_; }
  void close() {
    const std::scoped_lock lock(mutex_);
    if (--users_ > 0) return;
    idle_.clear();
    idle_bytes_ = 0;
    most_lent_ = lent_;
  }

  std::shared_ptr<std::byte> lend(std::size_t bytes) {
    std::list<Block> loan = take(bytes);
    std::byte* const start = loan.front().memory.get();
    if (start == nullptr) return nullptr;
    return {start, [this, loan = std::move(loan)](std::byte*) mutable { take_back(loan); }};
  }

 private:
  static constexpr std::size_t kSlack = 32 << 20;

  struct Block {
    std::shared_ptr<std::byte> memory;
    std::size_t bytes;
  };

  BlockShelf() { lock_during_forks(mutex_); }

  // A block travels in a list of its own, so that giving it back allocates nothing.
  std::list<Block> take(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(
        idle_, [&](const Block& block) { return block.bytes >= bytes && block.bytes <= bytes + bytes / 8; });
    std::list<Block> loan;
    if (found != idle_.end()) {
      idle_bytes_ -= found->bytes;
      loan.splice(loan.end(), idle_, found);
    } else if (!loan.emplace_back(Block{map_huge_pages(bytes), bytes}).memory) {
      return loan;
    }
    lent_ += loan.front().bytes;
    most_lent_ = std::max(most_lent_, lent_);
    for (; lent_ + idle_bytes_ > most_lent_ + kSlack; idle_.pop_back()) idle_bytes_ -= idle_.back().bytes;
    return loan;
  }

  void take_back(std::list<Block>& loan) {
    const std::scoped_lock lock(mutex_);
    lent_ -= loan.front().bytes;
    if (!is_open()) return loan.clear();
    idle_bytes_ += loan.front().bytes;
    idle_.splice(idle_.begin(), loan);
  }

  std::atomic<int> users_ = 0;
  std::mutex mutex_;
  std::list<Block> idle_;  // the latest first
  std::size_t idle_bytes_ = 0;
  std::size_t lent_ = 0;
  std::size_t most_lent_ = 0;
};

}  // namespace

std::shared_ptr<std::byte> allocate_huge_block(std::size_t bytes) {
  BlockShelf& shelf = BlockShelf::get();
  return shelf.is_open() ? shelf.lend(bytes) : map_huge_pages(bytes);
}

HugeBlockReuse::HugeBlockReuse() { BlockShelf::get().open(); }

HugeBlockReuse::~HugeBlockReuse() { BlockShelf::get().close(); }

}  // namespace bitwright
