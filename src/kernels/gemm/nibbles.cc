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

// Each half of a lane gains two products in a step. 255 * 8 * 16 and 255 * 15 * 8 both fit in int16.
Index longest_group(const NibbleKernel& kernel, bool has_zero_points) {
  if (!kernel.has_short_sums) return 128;
  return has_zero_points ? 16 : 32;
}

// From the order of a file, 0 1 2 3 4 5 6 7, to 0 4 1 5 2 6 3 7.
std::uint32_t interleave_halves(std::uint32_t codes) {
  const auto exchange = [&](std::uint32_t mask, int distance) {
    const std::uint32_t differences = (codes ^ codes >> distance) & mask;
    codes ^= differences ^ differences << distance;
  };
  exchange(0x0000ff00, 8);
  exchange(0x00f000f0, 4);
  return codes;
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

// Calls `visit(number of the block, position of its first code, its codes, its lowest code)`, for as long as
// the blocks fit. Returns whether all did.
template <class Visit>
bool for_each_narrow_block(const QuantizedWeights& weights, const Visit& visit) {
  if (!NibbleMatrix::suits(weights.depth, weights.block)) return false;
  Index block = 0;
  for (Index start = 0; start < weights.columns * weights.depth; start += weights.depth) {
    for (Index k = 0; k < weights.depth; k += weights.block, ++block) {
      const auto codes =
          std::span(weights.codes).subspan(start + k, std::min(weights.block, weights.depth - k));
      const std::optional<int> lowest = lowest_code(codes, weights.scalings[block].zero_point);
      if (!lowest) return false;
      visit(block, start + k, codes, *lowest);
    }
  }
  return true;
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

bool NibbleMatrix::suits(Index depth, Index block) {
  return block > 0 && block < depth && block % kNibblesPerLane == 0 && depth % kNibblesPerLane == 0;
}

bool NibbleMatrix::can_narrow(const QuantizedWeights& weights) {
  return for_each_narrow_block(weights, [](auto... /*block*/) {});
}

NibbleMatrix NibbleMatrix::narrow(const QuantizedWeights& weights) {
  const Shape blocks = {weights.columns, ceil_div(weights.depth, std::max<Index>(weights.block, 1))};
  NibbleMatrix matrix{Tensor(DType::u4, {weights.columns, weights.depth}), Tensor(DType::f32, blocks),
                      Tensor(DType::u8, blocks), weights.block};
  auto* const bytes = reinterpret_cast<std::uint8_t*>(matrix.codes.bytes());
  const std::span<float> scales = matrix.scales.values<float>();
  const std::span<std::uint8_t> zero_points = matrix.zero_points.values<std::uint8_t>();
  const auto store = [&](Index block, Index first, std::span<const std::int8_t> codes, int lowest) {
    scales[block] = weights.scalings[block].scale;
    zero_points[block] = weights.scalings[block].zero_point - lowest;
    for (Index i = 0; i < std::ssize(codes) / 2; ++i)
      bytes[first / 2 + i] = (codes[2 * i] - lowest) | (codes[2 * i + 1] - lowest) << 4;
  };
  if (!for_each_narrow_block(weights, store)) fail("these weights do not fit in four bits");
  return matrix;
}

NibbleWeights::NibbleWeights(const NibbleMatrix& matrix, const GemmKernel& kernel)
    : kernel_(&kernel),
      depth_(matrix.codes.shape()[1]),
      block_(matrix.block),
      blocks_(ceil_div(depth_, block_)),
      lines_(blocks_ + depth_ / kNibblesPerLane) {
  const Index columns = matrix.codes.shape()[0];
  const Index width = kernel.panel_width;
  const Index panels = ceil_div(columns, width);
  const std::span<const std::uint8_t> zero_points = matrix.zero_points.values<std::uint8_t>();
  if (std::ranges::count(zero_points, kMiddleNibble) != std::ssize(zero_points))
    zero_points_.resize(panels * blocks_ * width);
  group_ = std::gcd(std::gcd(block_, depth_), longest_group(*kernel.nibbles, !zero_points_.empty()));
  offsets_.resize(panels * width);
  panels_ = allocate(panels * panel_bytes());

  std::vector<std::uint32_t> lanes(width * lines_);  // a panel, column by column
  for (Index panel = 0; panel < panels; ++panel) {
    const Index count = std::min(width, columns - panel * width);
    for (Index i = 0; i < count; ++i) pack_column(matrix, panel * width + i, &lanes[i * lines_]);
    std::fill(lanes.begin() + count * lines_, lanes.end(), 0);
    vector_kernels(kernel.isa)
        .transpose(reinterpret_cast<const float*>(lanes.data()), lines_,
                   reinterpret_cast<float*>(panels_.get() + panel * panel_bytes()), width, width, lines_);
  }
}

void NibbleWeights::pack_column(const NibbleMatrix& matrix, Index column, std::uint32_t* lanes) {
  const Index width = kernel_->panel_width;
  const std::uint32_t to_unsigned = matrix.codes.dtype() == DType::i4 ? 0x88888888 : 0;
  const std::byte* source = matrix.codes.bytes() + column * depth_ / 2;
  const float* const scales = &matrix.scales.values<float>()[column * blocks_];
  const std::uint8_t* const zero_points = &matrix.zero_points.values<std::uint8_t>()[column * blocks_];
  double offset = 0;
  for (Index block = 0; block < blocks_; ++block) {
    const Index length = std::min(block_, depth_ - block * block_);
    const Index count = length / kNibblesPerLane;
    *lanes++ = std::bit_cast<std::uint32_t>(scales[block]);
    std::uint32_t sum = 0;
    for (Index i = 0; i < count; ++i, source += kLaneBytes) {
      std::uint32_t codes = 0;
      std::memcpy(&codes, source, sizeof codes);
      sum += sum_of_nibbles(codes ^ to_unsigned);
      *lanes++ = interleave_halves(codes ^ to_unsigned);
    }
    offset += static_cast<double>(sum - length * zero_points[block]) * scales[block];
    if (!zero_points_.empty())
      zero_points_[(column / width * blocks_ + block) * width + column % width] = zero_points[block];
  }
  offsets_[column] = static_cast<float>(offset);
}

Index NibbleWeights::bytes() const {
  return std::ssize(offsets_) * (lines_ + 1) * kLaneBytes + std::ssize(zero_points_);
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
    job.results += width;
  }
}

}  // namespace bitwright
