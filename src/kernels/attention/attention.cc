#include "kernels/attention/attention.h"

#include <algorithm>
#include <cmath>

#include "base/memory.h"

namespace bitwright {
namespace {

constexpr Index kFloatBytes = sizeof(float);
constexpr Index kLineFloats = kCacheLine / sizeof(float);

void pack_panels(const GemmKernel& kernel, RightMatrix<float> source, Index columns, Index depth,
                 float* panels) {
  for (Index first = 0; first < columns; first += kernel.panel_width) {
    pack_float_panel(kernel, source.from_column(first), std::min(kernel.panel_width, columns - first), depth,
                     panels + first * depth);
  }
}

void multiply(const GemmKernel& kernel, RowsOf<const float> left, Index rows, const float* panels,
              Index columns, Index depth, RowsOf<float> sums) {
  const Index width = kernel.panel_width;
  const Index chunk = chunk_steps(kernel);
  for (Index k = 0; k == 0 || k < depth; k += chunk) {
    for (Index first = 0; first < columns; first += width) {
      kernel.multiply({reinterpret_cast<const std::byte*>(left.data + k), left.stride * kFloatBytes, rows,
                       reinterpret_cast<const std::byte*>(panels + first * depth + k * width),
                       std::min(width, columns - first), std::min(chunk, depth - k),
                       reinterpret_cast<std::byte*>(sums.data + first), sums.stride * kFloatBytes, k > 0});
    }
  }
}

// As many queries as keep their scores in half the first-level cache; with long rows, enough to pay for
// streaming K and V through it.
Index count_blocks(const GemmKernel& kernel, const AttentionSize& size, Index scores_stride, int threads) {
  const Index fitting = static_cast<Index>(cache_sizes().l1 / 2) / (scores_stride * kFloatBytes);
  const Index rows = std::clamp<Index>(fitting / kernel.tile_rows, 4, 8) * kernel.tile_rows;
  const Index to_share = size.heads > 0 && size.heads < threads ? ceil_div(threads, size.heads) : 1;
  return std::max(ceil_div(size.queries, rows), std::min(to_share, size.queries));
}

}  // namespace

struct Attention::Workspace {
  Index* packed_head;
  float* keys;
  float* values;
  float* scores;
  float* results;
  float* inverse_sums;
};

Attention::Attention(const GemmKernel& kernel, AttentionSize size, int threads)
    : kernel_(&kernel),
      size_(size),
      threads_(threads),
      padded_keys_(round_up(size.keys, std::max(kernel.panel_width, kLineFloats))),
      padded_values_(round_up(size.value_size, std::max(kernel.panel_width, kLineFloats))),
      scores_stride_(padded_keys_ + kLineFloats),
      blocks_(count_blocks(kernel, size, scores_stride_, threads)),
      block_rows_(round_up(ceil_div(size.queries, std::max<Index>(blocks_, 1)), kernel.tile_rows)),
      thread_bytes_(kFloatBytes *
                    (kLineFloats + padded_keys_ * size.key_size + padded_values_ * size.keys +
                     block_rows_ * (scores_stride_ + padded_values_) + round_up(block_rows_, kLineFloats))) {}

Attention::Workspace Attention::workspace(std::byte* scratch, int thread) const {
  Workspace space{reinterpret_cast<Index*>(scratch + thread * thread_bytes_)};
  space.keys = reinterpret_cast<float*>(space.packed_head) + kLineFloats;
  space.values = space.keys + padded_keys_ * size_.key_size;
  space.scores = space.values + padded_values_ * size_.keys;
  space.results = space.scores + block_rows_ * scores_stride_;
  space.inverse_sums = space.results + block_rows_ * padded_values_;
  return space;
}

void Attention::run(FunctionRef<AttentionHead(Index)> head_at, AttentionOptions options, ThreadPool& pool,
                    std::byte* scratch) const {
  for (int thread = 0; thread < threads_; ++thread) *workspace(scratch, thread).packed_head = -1;
  pool.run(size_.heads * blocks_, [&](Index task, int thread) {
    const Index first = task % blocks_ * block_rows_;
    if (first >= size_.queries) return;
    const Workspace space = workspace(scratch, thread);
    const AttentionHead head = head_at(task / blocks_);
    if (std::exchange(*space.packed_head, task / blocks_) != task / blocks_) pack(head, space);
    attend(head, first, std::min(block_rows_, size_.queries - first), options, space);
  });
}

void Attention::pack(const AttentionHead& head, const Workspace& space) const {
  pack_panels(*kernel_, head.keys, size_.keys, size_.key_size, space.keys);
  pack_panels(*kernel_, head.values, size_.value_size, size_.keys, space.values);
}

// Probabilities are left unnormalized, and each row of the result is divided instead: it is the shorter.
void Attention::attend(const AttentionHead& head, Index first, Index rows, AttentionOptions options,
                       const Workspace& space) const {
  const VectorKernels& vector = vector_kernels(kernel_->isa);
  multiply(*kernel_, {head.queries.data + first * head.queries.stride, head.queries.stride}, rows, space.keys,
           size_.keys, size_.key_size, {space.scores, scores_stride_});
  for (Index row = 0; row < rows; ++row) {
    float* const scores = space.scores + row * scores_stride_;
    const float* const mask =
        head.mask.data != nullptr ? head.mask.data + (first + row) * head.mask.stride : nullptr;
    const float sum = vector.shifted_exp(scores, options.scale, mask, scores, size_.keys);
    const bool is_blank = size_.keys == 0 || (options.zero_nan_rows && std::isnan(sum));
    if (is_blank) std::fill_n(scores, size_.keys, 0.0F);
    space.inverse_sums[row] = is_blank ? 1 : 1 / sum;
  }
  multiply(*kernel_, {space.scores, scores_stride_}, rows, space.values, size_.value_size, size_.keys,
           {space.results, padded_values_});
  for (Index row = 0; row < rows; ++row) {
    vector.combine(Operation::multiply, space.results + row * padded_values_, 1, space.inverse_sums + row, 0,
                   head.output.data + (first + row) * head.output.stride, size_.value_size);
  }
}

}  // namespace bitwright
