#include "kernels/gemm/nibbles.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <optional>

#include "base/error.h"
#include "base/memory.h"
#include "kernels/gemm/weights.h"

namespace bitwright {

extern const GemmKernel kPortableInt4, kAvx2Int4, kAvxVnniInt4, kAvx512Int4, kVnniInt4;
extern const GemmKernel kNeonDotprodInt4, kNeonI8mmInt4;

namespace {

constexpr int kLargestNibble = 15;
constexpr Index kLongestShortGroup = 32;
constexpr Index kLongestGroup = 128;

bool has_nibble_sizes(const QuantizedWeights& weights) {
  return weights.block > 0 && weights.block < weights.depth && weights.block % kNibblesPerLane == 0 &&
         weights.depth % kNibblesPerLane == 0;
}

std::span<const std::int8_t> block_of(const QuantizedWeights& weights, Index column, Index block) {
  const Index first = block * weights.block;
  return std::span(weights.codes)
      .subspan(column * weights.depth + first, std::min(weights.block, weights.depth - first));
}

// Eight codes, less `lowest`, in the order of a line.
std::uint32_t pack_lane(const std::int8_t* codes, int lowest) {
  constexpr std::uint64_t kEachByte = 0x0101010101010101;
  std::uint64_t bytes = 0;
  std::memcpy(&bytes, codes, sizeof bytes);
  bytes = (bytes ^ 128 * kEachByte) - static_cast<std::uint64_t>(lowest + 128) * kEachByte;
  return static_cast<std::uint32_t>(bytes | bytes >> 28);
}

std::uint32_t sum_of_nibbles(std::uint32_t codes) {
  return ((codes & 0x0f0f0f0f) + (codes >> 4 & 0x0f0f0f0f)) * 0x01010101 >> 24;
}

// The code that is to be stored as 0. Where it can, it makes the zero point the middle code.
std::optional<int> lowest_code(std::span<const std::int8_t> codes, int zero_point) {
  std::int8_t least = INT8_MAX;
  std::int8_t most = INT8_MIN;
  for (const std::int8_t code : codes) {
    least = std::min(least, code);
    most = std::max(most, code);
  }
  const int low = std::min<int>(least, zero_point);
  const int high = std::max<int>(most, zero_point);
  if (high - low > kLargestNibble) return std::nullopt;
  return std::clamp(zero_point - kMiddleNibble, high - kLargestNibble, low);
}

}  // namespace

std::vector<const GemmKernel*> nibble_kernels(Isa isa) {
  std::vector<const GemmKernel*> kernels = {
#ifdef __x86_64__
      &kVnniInt4,     &kAvx512Int4, &kAvxVnniInt4, &kAvx2Int4,
#elif defined(__aarch64__)
      &kNeonI8mmInt4,
      &kNeonDotprodInt4,
#endif
      &kPortableInt4,
  };
  std::erase_if(kernels, [isa](const GemmKernel* kernel) { return !includes(isa, kernel->isa); });
  return kernels;
}

bool NibbleWeights::can_hold(const QuantizedWeights& weights) {
  if (!has_nibble_sizes(weights)) return false;
  const Index blocks = ceil_div(weights.depth, weights.block);
  for (Index column = 0; column < weights.columns; ++column) {
    for (Index block = 0; block < blocks; ++block) {
      if (!lowest_code(block_of(weights, column, block),
                       weights.scalings[column * blocks + block].zero_point))
        return false;
    }
  }
  return true;
}

NibbleWeights::NibbleWeights(const QuantizedWeights& weights, const GemmKernel& kernel)
    : kernel_(&kernel),
      depth_(weights.depth),
      block_(weights.block),
      blocks_(ceil_div(depth_, std::max<Index>(block_, 1))),
      lines_(blocks_ + depth_ / kNibblesPerLane),
      group_(std::gcd(std::gcd(block_, depth_),
                      kernel.nibbles->has_short_sums ? kLongestShortGroup : kLongestGroup)) {
  if (!has_nibble_sizes(weights)) fail("these weights' blocks do not suit a kernel for four bits");
  const Index width = kernel.panel_width;
  const Index panels = ceil_div(weights.columns, width);
  zero_points_.assign(panels * blocks_ * width, kMiddleNibble);
  offsets_.resize(panels * width);
  lifts_.resize(panels * width);
  panels_ = allocate(panels * panel_bytes());

  std::vector<std::uint32_t> lanes(width * lines_);  // a panel, column by column
  for (Index panel = 0; panel < panels; ++panel) {
    const Index count = std::min(width, weights.columns - panel * width);
    for (Index i = 0; i < count; ++i) pack_column(weights, panel * width + i, &lanes[i * lines_]);
    std::fill(lanes.begin() + count * lines_, lanes.end(), 0);
    vector_kernels(kernel.isa)
        .transpose(reinterpret_cast<const float*>(lanes.data()), lines_,
                   reinterpret_cast<float*>(panels_.get() + panel * panel_bytes()), width, width, lines_);
  }
  if (std::ranges::count(zero_points_, kMiddleNibble) == std::ssize(zero_points_))
    zero_points_ = std::vector<std::uint8_t>();
}

void NibbleWeights::pack_column(const QuantizedWeights& weights, Index column, std::uint32_t* lanes) {
  const Index width = kernel_->panel_width;
  double offset = 0;
  double lift = 0;
  for (Index block = 0; block < blocks_; ++block) {
    const std::span<const std::int8_t> codes = block_of(weights, column, block);
    const Scaling scaling = weights.scalings[column * blocks_ + block];
    const std::optional<int> lowest = lowest_code(codes, scaling.zero_point);
    if (!lowest) fail("these weights do not fit in four bits");
    const int zero_point = scaling.zero_point - *lowest;
    zero_points_[(column / width * blocks_ + block) * width + column % width] = zero_point;
    *lanes++ = std::bit_cast<std::uint32_t>(scaling.scale);
    Index sum = -std::ssize(codes) * zero_point;
    for (Index i = 0; i < std::ssize(codes); i += kNibblesPerLane) {
      *lanes = pack_lane(&codes[i], *lowest);
      sum += sum_of_nibbles(*lanes++);
    }
    const Index halves = 2 * (std::ssize(codes) / group_);
    offset += static_cast<double>(sum) * scaling.scale;
    lift += static_cast<double>(halves * kShortSumLift * (zero_point - kMiddleNibble)) * scaling.scale;
  }
  offsets_[column] = static_cast<float>(offset);
  lifts_[column] = static_cast<float>(lift);
}

Index NibbleWeights::bytes() const {
  return std::ssize(offsets_) * (lines_ + 2) * kLaneBytes + std::ssize(zero_points_);
}

void NibbleWeights::multiply(const std::byte* left, Index left_stride, const RowTerms* row_terms,
                             const SumBlock& sums) const {
  const Index width = kernel_->panel_width;
  NibbleProduct job{
      .left = left,
      .left_stride = left_stride,
      .row_terms = row_terms,
      .rows = sums.rows,
      .panel = panels_.get() + sums.first_column / width * panel_bytes(),
      .zero_points = zero_points_.empty() ? nullptr : &zero_points_[sums.first_column * blocks_],
      .offsets = &offsets_[sums.first_column],
      .lifts = &lifts_[sums.first_column],
      .groups = depth_ / group_,
      .lines_per_group = group_ / kNibblesPerLane,
      .groups_per_block = block_ / group_,
      .results = reinterpret_cast<float*>(sums.sums),
      .results_stride = sums.stride};
  for (Index done = 0; done < sums.columns; done += width) {
    kernel_->nibbles->multiply(job);
    job.panel += panel_bytes();
    if (job.zero_points != nullptr) job.zero_points += width * blocks_;
    job.offsets += width;
    job.lifts += width;
    job.results += width;
  }
}

}  // namespace bitwright
