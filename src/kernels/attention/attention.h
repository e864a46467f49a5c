// softmax(scale * Q K^T + mask) V on the GEMM's tiles, in float32 or as narrow.h has it.
//
// A task is one head and one block of queries. It takes the keys a block at a time, and each block against a
// strip of its queries at a time, so that the strip's scores and probabilities stay in the cache.
// Each query keeps its greatest score so far, and rescales its sums when that grows. A thread packs a head's
// K and V once for all the tasks that share them, so memory beside the operands is linear in the length.
#pragma once

#include <limits>

#include "base/thread_pool.h"
#include "kernels/gemm/weights.h"

namespace bitwright {

struct Format;
class NarrowProducts;

struct AttentionSize {
  Index heads;  ///< of the whole batch
  Index queries;
  Index keys;
  Index key_size;
  Index value_size;
};

/// Rows, `stride` elements apart.
template <class T>
struct RowsOf {
  T* data = nullptr;
  Index stride = 0;

  T* row(Index i) const { return data + i * stride; }
};

/// A matrix of [queries, keys], which is absent if it has no data. A stride of 0 broadcasts.
struct MaskRows {
  const std::byte* data = nullptr;
  DType dtype = DType::f32;
  Index query_stride = 0;  ///< elements
  Index key_stride = 1;

  const std::byte* at(Index query, Index key) const {
    const Index bytes = dtype == DType::f32 ? 4 : dtype == DType::bf16 ? 2 : 1;
    return data + (query * query_stride + key * key_stride) * bytes;
  }
};

/// One head's operands, where they lie.
struct AttentionHead {
  RowsOf<const float> queries;
  RightMatrix<float> keys;    ///< a column is a key
  RightMatrix<float> values;  ///< the depth runs over the keys
  MaskRows mask;              ///< float32 or bfloat16, added to the scores
  MaskRows selection;         ///< booleans that choose between a score and `fill`
  RowsOf<std::byte> output;   ///< its stride is in bytes
  bool starts_rows = false;   ///< whether it is the first of the heads that share a split operand's rows
};

struct AttentionSettings {
  float scale = 1;
  bool zero_masked_rows = false;  ///< a query that sees no key gives zeros, and not NaN
  bool zero_nan_rows = false;     ///< so does any other whose softmax is NaN
  /// Query i sees the keys up to i + this.
  std::optional<Index> causal_offset;

  bool keeps_where_true = true;
  bool selects_first = false;  ///< whether the selection comes before the mask is added
  float fill = -std::numeric_limits<float>::infinity();

  // The output is float32, unless one of these makes it the next linear layer's operand.
  std::optional<Scaling> code_scaling;  ///< uint8 codes
  Index split_depth = 0;                ///< the split operand of rows of this many values
};

/// Writes one query's `n` results in the form that the options ask for.
void write_attention_row(const AttentionHead& head, const AttentionSettings& options, Index query,
                         const float* results, Index n);

class Attention {
 public:
  /// With `narrow`, which must outlive this, the operands are rounded through that format for a 16-bit
  /// kernel. A float32 kernel takes bf16 operands that are rounded already, and rounds only the
  /// probabilities.
  Attention(const GemmKernel& kernel, AttentionSize size, int threads, const Format* narrow = nullptr);

  std::size_t scratch_bytes() const { return thread_bytes_ * threads_; }
  void run(FunctionRef<AttentionHead(Index)> head, const AttentionSettings& options, ThreadPool& pool,
           std::byte* scratch) const;

 private:
  class Task;
  struct Workspace;

  /// Offsets in a thread's scratch memory, in bytes.
  struct Layout {
    Index keys, values, scores, results, sums, ends, mask_row, narrow, bytes;
  };

  Layout lay_out() const;
  Workspace workspace(std::byte* scratch, int thread) const;

  const GemmKernel* kernel_;
  AttentionSize size_;
  int threads_;
  Index key_block_;
  Index strip_rows_;
  Index block_rows_;
  Index blocks_;  // of queries, for each head
  Index scores_stride_;
  Index results_stride_;
  bool rounds_probabilities_;
  std::shared_ptr<const NarrowProducts> narrow_;
  Layout layout_;
  std::size_t thread_bytes_;
};

}  // namespace bitwright
