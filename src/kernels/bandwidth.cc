#include "kernels/bandwidth.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/bandwidth.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

// Four streams at once keep more of a core's fetches in flight than one does.
std::uint32_t read_words(const std::uint32_t* words, std::size_t count) {
  namespace hn = hwy::HWY_NAMESPACE;
  const hn::ScalableTag<std::uint32_t> tag;
  const std::size_t lanes = hn::Lanes(tag);
  const std::size_t stream = count / (4 * lanes) * lanes;
  auto first = hn::Zero(tag);
  auto second = hn::Zero(tag);
  for (std::size_t i = 0; i < stream; i += lanes) {
    first = hn::Or(first, hn::Or(hn::LoadU(tag, words + i), hn::LoadU(tag, words + stream + i)));
    second = hn::Or(second,
                    hn::Or(hn::LoadU(tag, words + 2 * stream + i), hn::LoadU(tag, words + 3 * stream + i)));
  }
  return hn::GetLane(hn::Or(first, second));
}

constexpr auto kReadWords = &read_words;

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitwright {

std::size_t bytes_beyond_caches(int threads) {
  // A virtual machine may report a whole socket's cache, or none.
  constexpr std::size_t kLeast = std::size_t{32} << 20;
  constexpr std::size_t kMost = std::size_t{256} << 20;
  const CacheSizes caches = cache_sizes();
  return std::clamp(2 * (caches.l3 + threads * caches.l2), kLeast, kMost);
}

MemoryReader::MemoryReader(std::size_t bytes, ThreadPool& pool)
    : bytes_(bytes), pool_(pool), memory_(allocate(std::max(bytes, kCacheLine))) {
  std::memset(memory_.get(), 1, bytes);  // untouched pages would all be one page of zeros
}

void MemoryReader::read(std::size_t bytes, Index times) const {
  const auto read_words = BITWRIGHT_COPY_FOR(active_isa(), kReadWords);
  const std::size_t share = std::min(bytes, bytes_) / pool_.threads() / kCacheLine * kCacheLine;
  pool_.run(pool_.threads(), [&](Index task, int) {
    const auto* const words = reinterpret_cast<const std::uint32_t*>(memory_.get() + task * share);
    [[maybe_unused]] volatile std::uint32_t kept = 0;  // so that the reading is not optimized away
    for (Index i = 0; i < times; ++i) kept = read_words(words, share / sizeof(std::uint32_t));
  });
}

double MemoryReader::measure_rate(std::size_t bytes) const {
  constexpr std::size_t kLeastRead = std::size_t{8} << 20;  // in one trial, to outlast the pool's start
  constexpr int kTrials = 6;
  bytes = std::clamp(bytes, std::min(bytes_, pool_.threads() * kCacheLine * 64), bytes_);
  const auto times = static_cast<Index>(std::max<std::size_t>(kLeastRead / bytes, 1));
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    read(bytes, times);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(bytes * times) / time.count());
  }
  return best;
}

}  // namespace bitwright
#endif
