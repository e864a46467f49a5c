#include "kernels/gemm/weights.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/memory.h"
#include "kernels/gemm/convert.h"
#include "kernels/gemm/zero_points.h"
#include "kernels/lines.h"

namespace bitwright {
namespace {

// 256 products of an int16 and an int8 stay within 2^30.
constexpr Index kWordSteps = 128;
constexpr Index kColumnsAtOnce = 16;  // fill a cache line of each step

// Floats between made columns, with room for one value past the depth.
Index made_stride(Index depth) { return odd_lines((depth + 1) * kFloatBytes) / kFloatBytes; }

// Whether trimming beats widening to 16 bits, in instructions for a column and a vector of rows. A few
// columns stand for all.
bool trimming_pays(const QuantizedWeights& weights, const RemainderKernel& kernel) {
  constexpr double kSavedForEachWeight = (4 - 2.5) / 4;
  constexpr double kForEachBundle = 10;
  constexpr double kForEachSum = 12;  // to clear the remainders' sums and transpose them
  const Index columns = std::min<Index>(weights.columns, 16);
  const Index depth = std::min({weights.depth, weights.block, kSafeDepth});
  Trimmer trimmer(kernel);
  std::vector<RemainderBundle> bundles;
  for (Index i = 0; i < columns; ++i) {
    const auto first = weights.codes.begin() + i * weights.columns / columns * weights.depth;
    std::vector<std::int8_t> codes(first, first + depth);
    trimmer.trim(codes, 0, bundles);
  }
  return bundles.empty() ||
         static_cast<double>(bundles.size()) * kForEachBundle <
             static_cast<double>(columns) * (static_cast<double>(depth) * kSavedForEachWeight - kForEachSum);
}

template <Index kGroup>
void interleave(const QuantizedWeights& weights, Index width, Index panel_bytes, std::byte* panels) {
  for (Index column = 0; column < weights.columns; ++column) {
    const std::int8_t* const source = weights.codes.data() + column * weights.depth;
    std::byte* const target = panels + column / width * panel_bytes + column % width * kGroup;
    Index k = 0;
    for (; k + kGroup <= weights.depth; k += kGroup) std::memcpy(target + k * width, source + k, kGroup);
    if (k < weights.depth) std::memcpy(target + k * width, source + k, weights.depth - k);
  }
}

}  // namespace

void pack_float_panel(const GemmKernel& kernel, RightMatrix<float> source, Index columns, Index depth,
                      float* panel) {
  const Index width = kernel.panel_width;
  if (source.column_stride == 1 && source.depth_stride != 1) {
    return convert_kernels(kernel.isa)
        .copy_panel(source.data, source.depth_stride, columns, panel, width, depth);
  }
  if (columns < width) std::fill_n(panel, depth * width, 0.0F);
  if (source.depth_stride == 1) {
    vector_kernels(kernel.isa).transpose(source.data, source.column_stride, panel, width, columns, depth);
  } else {
    for (Index k = 0; k < depth; ++k) {
      for (Index column = 0; column < columns; ++column) {
        panel[k * width + column] = source.data[column * source.column_stride + k * source.depth_stride];
      }
    }
  }
}

Index chunk_steps(const GemmKernel& kernel) {
  // Shorter chunks would spend over 2% of their time loading and storing sums, so wide panels stream from the
  // second-level cache instead.
  constexpr Index kLeastSteps = 256;
  const auto fitting = static_cast<Index>(cache_sizes().l1 / 2) / (kernel.panel_width * kLaneBytes);
  return std::max(static_cast<Index>(std::bit_floor<std::uint64_t>(fitting)), kLeastSteps);
}

PackedWeights::PackedWeights(const GemmKernel& kernel, Index columns, Index depth, Index value_bytes,
                             Recycler* recycler)
    : kernel_(&kernel),
      columns_(columns),
      depth_(depth),
      steps_(ceil_div(depth, values_per_step(kernel.lane))),
      padded_columns_(round_up(columns, kernel.panel_width)),
      value_bytes_(value_bytes),
      step_bytes_(kernel.panel_width * values_per_step(kernel.lane) * value_bytes),
      steps_per_chunk_(chunk_steps(kernel)),
      chunks_per_sum_(std::max<Index>(ceil_div(steps_, steps_per_chunk_), 1)) {
  const Index bytes = padded_columns_ / kernel.panel_width * panel_bytes();
  panels_ = recycler != nullptr ? recycler->take(bytes) : allocate(bytes);
}

PackedWeights::PackedWeights(RightMatrix<float> source, Index columns, Index depth, const GemmKernel& kernel)
    : PackedWeights(kernel, columns, depth, sizeof(float)) {
  for (Index first = 0; first < columns && depth > 0; first += kernel.panel_width) {
    pack_float_panel(kernel, source.from_column(first), std::min(kernel.panel_width, columns - first), depth,
                     reinterpret_cast<float*>(panels_.get() + first / kernel.panel_width * panel_bytes()));
  }
}

PackedWeights::PackedWeights(const MadeWeights& weights, const GemmKernel& kernel, ThreadPool& pool,
                             Recycler* recycler)
    : PackedWeights(kernel, weights.columns, weights.depth, weights.is_bf16 ? 2 : 4, recycler) {
  if (kernel.lane == Lane::bf16x2 && !weights.is_bf16)
    fail("a bf16 kernel needs weights that are exact in bf16");
  column_scales_.resize(columns_);
  const Index buffer_floats = (kColumnsAtOnce + 1) * made_stride(depth_);
  const std::shared_ptr<std::byte> buffers = allocate(pool.threads() * buffer_floats * sizeof(float));
  pool.run(padded_columns_ / kernel.panel_width, [&](Index panel, int thread) {
    make_panel(weights, panel, reinterpret_cast<float*>(buffers.get()) + thread * buffer_floats);
  });
  if (std::ranges::count(column_scales_, 1.0F) == columns_) column_scales_ = {};
}

// A few columns at a time become runs of lanes in `buffer`, and are transposed into the panel.
void PackedWeights::make_panel(const MadeWeights& weights, Index panel, float* buffer) {
  const Index width = kernel_->panel_width;
  const Index columns = std::min(width, columns_ - panel * width);
  const Index stride = made_stride(depth_);
  float* const spare = buffer + kColumnsAtOnce * stride;
  auto* const target = reinterpret_cast<float*>(panels_.get() + panel * panel_bytes());
  if (columns < width) std::memset(target, 0, panel_bytes());
  for (Index first = 0; first < columns; first += kColumnsAtOnce) {
    const Index count = std::min(kColumnsAtOnce, columns - first);
    for (Index i = 0; i < count; ++i) {
      const Index column = panel * width + first + i;
      column_scales_[column] = weights.make_column(column, weights.is_bf16 ? spare : buffer + i * stride);
      if (!weights.is_bf16) continue;
      spare[depth_] = 0;
      convert_kernels(kernel_->isa)
          .narrow_to_bf16(spare, reinterpret_cast<std::uint16_t*>(buffer + i * stride), round_up(depth_, 2));
    }
    vector_kernels(kernel_->isa)
        .transpose(buffer, stride, target + first, width, count,
                   weights.is_bf16 ? ceil_div(depth_, 2) : depth_);
  }
}

PackedWeights::PackedWeights(QuantizedWeights weights, const GemmKernel& kernel, LeftType left)
    : PackedWeights(kernel, weights.columns, weights.depth, kernel.nibbles != nullptr ? 0 : 1) {
  if (kernel.nibbles != nullptr) {
    left_type_ = left;
    nibbles_ = std::make_shared<NibbleWeights>(weights, kernel);
    return;
  }
  choose_sums(weights, left);
  add_band(std::move(weights), 0);
}

PackedWeights PackedWeights::in_bands(MakeBand make_band, Index columns, Index band_columns, LeftType left) {
  Index whole_panels = 1;  // of whichever kernel is chosen
  for (const GemmKernel* kernel : gemm_kernels()) whole_panels = std::lcm(whole_panels, kernel->panel_width);
  band_columns = round_up(band_columns, whole_panels);
  QuantizedWeights band = make_band(0, std::min(band_columns, columns));
  PackedWeights packed(choose_kernel(band, left), columns, band.depth, 1);
  packed.choose_sums(band, left);
  packed.add_band(std::move(band), 0);
  for (Index first = band_columns; first < columns; first += band_columns)
    packed.add_band(make_band(first, std::min(band_columns, columns - first)), first);
  return packed;
}

void PackedWeights::choose_sums(const QuantizedWeights& weights, LeftType left) {
  left_type_ = left;
  if (left == LeftType::words) {
    chunks_per_word_sum_ = UINT16_MAX;
    steps_per_chunk_ = kWordSteps;
    chunks_per_sum_ = std::max<Index>(ceil_div(steps_, kWordSteps), 1);
  }
  const Index group = values_per_step(kernel_->lane);
  block_ = block_count(weights) > 1 ? weights.block : std::max<Index>(depth_, 1);
  if (kernel_->lane != Lane::f32 && (block_ < depth_ || depth_ > kSafeDepth)) {
    if (!suits_integer_kernels(weights)) fail("these weights cannot be multiplied as integers");
    block_ = std::min(block_, kSafeDepth);
    steps_per_chunk_ = std::gcd(steps_per_chunk_, block_ / group);
    chunks_per_sum_ = block_ / group / steps_per_chunk_;
  }
}

void PackedWeights::add_band(QuantizedWeights band, Index first_column) {
  fold_zero_points(band);
  record_terms(band, first_column);
  if (left_type_ == LeftType::words) choose_word_sums(band);
  if (kernel_->trims_pairs()) trim(band);
  arrange(band, first_column);
  if (!kernel_->trims_pairs() || first_column + band.columns < columns_) return;
  remainder_starts_.push_back(remainders_.size());
  remainders_.shrink_to_fit();
}

void PackedWeights::arrange(const QuantizedWeights& band, Index first_column) {
  const Index width = kernel_->panel_width;
  const Index group = values_per_step(kernel_->lane);
  const Index panels = ceil_div(band.columns, width);
  std::byte* const first_panel = panels_.get() + first_column / width * panel_bytes();
  if (group != kLaneBytes || depth_ % group != 0) {
    std::memset(first_panel, 0, panels * panel_bytes());
    const auto move = group == 1 ? interleave<1> : group == 2 ? interleave<2> : interleave<4>;
    return move(band, width, panel_bytes(), first_panel);
  }
  for (Index panel = 0; panel < panels; ++panel) {
    std::byte* const target = first_panel + panel * panel_bytes();
    const Index columns = std::min(width, band.columns - panel * width);
    if (columns < width || steps_ % 2 != 0) std::memset(target, 0, panel_bytes());
    vector_kernels(kernel_->isa)
        .transpose(reinterpret_cast<const float*>(band.codes.data() + panel * width * depth_), steps_,
                   reinterpret_cast<float*>(target), width, columns, steps_);
  }
}

// No sum of int16 rows overflows while its weights' magnitudes add up to less than 2^16.
void PackedWeights::choose_word_sums(const QuantizedWeights& band) {
  const Index chunk = steps_per_chunk_ * values_per_step(Lane::i16x2);
  std::uint32_t largest = 1;
  for (Index column = 0; column < band.columns; ++column) {
    for (Index first = 0; first < depth_; first += chunk) {
      const std::int8_t* const codes = band.codes.data() + column * depth_ + first;
      largest = std::max(
          largest, convert_kernels(kernel_->isa).sum_magnitudes(codes, std::min(chunk, depth_ - first)));
    }
  }
  chunks_per_word_sum_ = std::min<Index>(chunks_per_word_sum_, UINT16_MAX / largest);
}

bool PackedWeights::suits_integer_kernels(const QuantizedWeights& weights) {
  if (block_count(weights) == 1) return weights.depth <= kSafeDepth || zero_points_fold(weights);
  return weights.block % 4 == 0 && weights.block <= kSafeDepth && zero_points_fold(weights);
}

const GemmKernel& PackedWeights::choose_kernel(const QuantizedWeights& weights, LeftType left) {
  if (!is_coded(left)) return float_kernel();
  if (left == LeftType::codes && NibbleWeights::can_hold(weights)) return *nibble_kernels().front();
  const std::vector<const GemmKernel*> kernels = gemm_kernels();
  return **std::ranges::find_if(kernels, [&](const GemmKernel* kernel) {
    if (left == LeftType::words) return kernel->lane == Lane::i16x2;
    return has_integer_sums(kernel->lane) &&
           (!kernel->trims_pairs() || trimming_pays(weights, *kernel->remainders));
  });
}

void PackedWeights::record_terms(const QuantizedWeights& band, Index first_column) {
  const Index blocks = std::max<Index>(ceil_div(depth_, block_), 1);
  const Index source_blocks = block_count(band);
  scales_.resize(std::max<Index>(blocks * padded_columns_, 1));
  sums_.resize(scales_.size());
  if (std::ranges::any_of(band.scalings, &Scaling::zero_point)) zero_points_.resize(scales_.size());
  for (Index column = 0; column < band.columns; ++column) {
    const std::int8_t* const codes = band.codes.data() + column * depth_;
    for (Index block = 0; block < blocks; ++block) {
      const Scaling scaling = band.scalings[column * source_blocks + std::min(block, source_blocks - 1)];
      const Index i = block * padded_columns_ + first_column + column;
      scales_[i] = scaling.scale;
      sums_[i] = convert_kernels(kernel_->isa)
                     .sum_signed(codes + block * block_, std::min(block_, depth_ - block * block_));
      if (has_zero_points()) zero_points_[i] = scaling.zero_point;
    }
  }
}

void PackedWeights::trim(QuantizedWeights& band) {
  Trimmer trimmer(*kernel_->remainders);
  for (Index first = 0; first < std::max<Index>(depth_, 1); first += block_) {
    for (Index column = 0; column < band.columns; ++column) {
      if (column % kernel_->panel_width == 0) remainder_starts_.push_back(remainders_.size());
      trimmer.trim(std::span(band.codes).subspan(column * depth_ + first, std::min(block_, depth_ - first)),
                   column % kernel_->panel_width, remainders_);
    }
  }
}

std::span<const RemainderBundle> PackedWeights::remainders(Index sum, Index panel) const {
  const std::size_t* const start = &remainder_starts_[sum * padded_columns_ / kernel_->panel_width + panel];
  return std::span(remainders_).subspan(start[0], start[1] - start[0]);
}

ColumnTerms PackedWeights::column_terms(Index sum) const {
  const Index first = sum * padded_columns_;
  return {&scales_[first], &sums_[first], has_zero_points() ? &zero_points_[first] : nullptr};
}

std::span<const std::byte> PackedWeights::stored(Index panel, Index chunk) const {
  const Index first = chunk * steps_per_chunk_;
  const Index steps = std::min(steps_per_chunk_, steps_ - first);
  return {panels_.get() + panel * panel_bytes() + first * step_bytes_,
          static_cast<std::size_t>(steps * step_bytes_)};
}

const std::byte* PackedWeights::lanes(Index panel, Index chunk, std::byte* buffer) const {
  const std::span<const std::byte> bytes = stored(panel, chunk);
  if (value_bytes_ * values_per_step(kernel_->lane) == kLaneBytes) return bytes.data();
  const ConvertKernels& convert = convert_kernels(kernel_->isa);
  if (value_bytes_ == 2) {
    convert.widen_bf16_panel(reinterpret_cast<const std::int32_t*>(bytes.data()),
                             reinterpret_cast<float*>(buffer), kernel_->panel_width,
                             ceil_div(std::ssize(bytes), 2 * step_bytes_));
    return buffer;
  }
  const auto* const codes = reinterpret_cast<const std::int8_t*>(bytes.data());
  if (kernel_->lane == Lane::i16x2) {
    convert.widen_signed(codes, reinterpret_cast<std::int16_t*>(buffer), std::ssize(bytes));
    return buffer;
  }
  const Index width = kernel_->panel_width;
  const Index first = chunk * steps_per_chunk_;
  const Index end = std::min(first + steps_per_chunk_, steps_);
  for (Index k = first; k < end;) {
    const Index run = std::min(end, (k / block_ + 1) * block_) - k;
    const Index terms = k / block_ * padded_columns_ + panel * width;
    convert.decode_panel(codes + (k - first) * width, &scales_[terms],
                         has_zero_points() ? &zero_points_[terms] : nullptr,
                         reinterpret_cast<float*>(buffer) + (k - first) * width, width, run);
    k += run;
  }
  return buffer;
}

}  // namespace bitwright
