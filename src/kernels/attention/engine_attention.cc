#include "kernels/attention/engine_attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/float_mode.h"
#include "kernels/attention/masks.h"
#include "kernels/lines.h"

namespace bitwright {
namespace {

constexpr Index kBlockRows = 64;  // enough to repay preparing K and V for each block

// Of the softmax over some keys. Its log-sum-exp is greatest + log(sum); the two are kept apart, because a
// mask of -1e9 would swallow the logarithm.
struct LogSumExp {
  float greatest = -INFINITY;
  float sum = 0;
};

// A thread's scratch memory holds these in order, and then the engine's own.
struct AttentionBuffers {
  Index scores;         // [row][key of the chunk]
  Index chunk_results;  // [row][value]
  Index results;
  Index mask_row;
  Index panel;

  AttentionBuffers(const GemmKernel& kernel, Index scores_stride, Index results_stride)
      : scores(kBlockRows * scores_stride),
        chunk_results(kBlockRows * results_stride),
        results(chunk_results),
        mask_row(scores_stride),
        panel(kEnginePiece * kernel.panel_width) {}

  Index floats() const { return scores + chunk_results + results + mask_row + panel; }
};

}  // namespace

// One head and one block of queries.
class EngineAttention::Task {
 public:
  Task(const EngineAttention& plan, const AttentionHead& head, const AttentionSettings& options,
       Index first_query, std::byte* scratch)
      : plan_(plan),
        size_(plan.size_),
        isa_(plan.kernel_->isa),
        head_(head),
        options_(options),
        first_query_(first_query),
        rows_(std::min(kBlockRows, size_.queries - first_query)),
        bf16_(find_format("bf16")) {
    const AttentionBuffers floats(*plan.kernel_, plan.scores_stride_, plan.results_stride_);
    scores_ = {reinterpret_cast<float*>(scratch), plan.scores_stride_};
    chunk_results_ = {scores_.data + floats.scores, plan.results_stride_};
    results_ = {chunk_results_.data + floats.chunk_results, plan.results_stride_};
    mask_row_ = results_.data + floats.results;
    panel_ = mask_row_ + floats.mask_row;
    engine_scratch_ = reinterpret_cast<std::byte*>(panel_ + floats.panel);
    std::fill_n(results_.data, floats.results, 0.0F);
  }

  void run() {
    for (Index row = 0; row < rows_; ++row)
      ends_[row] = end_of_visible_keys(head_, options_, first_query_ + row, size_.keys, isa_);
    // Hidden keys add exact zeros, so they are left out, unless that would move the last K block.
    const Index end = plan_.products_.arithmetic.k_block > 0 ? size_.keys : std::ranges::max(ends_);
    for (Index first = 0; first < end; first += plan_.chunk_)
      attend(first, std::min(plan_.chunk_, end - first));
    for (Index row = 0; row < rows_; ++row) finish(row);
  }

 private:
  void attend(Index first_key, Index keys) {
    multiply({head_.queries.row(first_query_), head_.queries.stride}, head_.keys.from_column(first_key), keys,
             size_.key_size, scores_);
    std::array<LogSumExp, kBlockRows> chunk;
    for (Index row = 0; row < rows_; ++row) chunk[row] = make_probabilities(row, first_key, keys);
    RightMatrix<float> values = head_.values;
    values.data += first_key * values.depth_stride;
    multiply({scores_.data, scores_.stride}, values, size_.value_size, keys, chunk_results_);
    for (Index row = 0; row < rows_; ++row) merge(row, chunk[row]);
  }

  void multiply(RowsOf<const float> left, RightMatrix<float> right, Index columns, Index depth,
                RowsOf<float> sums) const {
    const GemmKernel& kernel = *plan_.kernel_;
    const auto weights = [&](Index panel, Index first, Index steps) {
      RightMatrix<float> part = right.from_column(panel * kernel.panel_width);
      part.data += first * right.depth_stride;
      pack_float_panel(kernel, part, std::min(kernel.panel_width, columns - panel * kernel.panel_width),
                       steps, panel_);
      truncate_weights(plan_.products_.arithmetic, std::span(panel_, steps * kernel.panel_width));
      return EnginePanel{panel_};
    };
    sum_on_engine(plan_.products_, kernel,
                  {left.data, left.stride, rows_, columns, depth, weights, nullptr, sums.data, sums.stride},
                  engine_scratch_);
  }

  // They replace the row's scores, and are not yet divided by their sum.
  LogSumExp make_probabilities(Index row, Index first_key, Index keys) const {
    float* const scores = scores_.row(row);
    const Index visible = std::clamp<Index>(ends_[row] - first_key, 0, keys);
    const ScoreTerms terms =
        apply_masks(head_, options_, first_query_ + row, first_key, visible, scores, mask_row_, isa_);
    LogSumExp result;
    for (Index i = 0; i < visible; ++i) {
      scores[i] = scores[i] * terms.scale + (terms.addends != nullptr ? terms.addends[i] : 0);
      if (scores[i] > result.greatest || std::isnan(scores[i])) result.greatest = scores[i];
    }
    const Index counted = std::isfinite(result.greatest) ? visible : 0;
    std::fill(scores + counted, scores + keys, 0.0F);
    if (counted == 0) return {result.greatest, result.greatest == -INFINITY ? 0 : NAN};
    vector_kernels(isa_).shifted_exp(scores, scores, counted);
    pack_results(bf16_, scores, counted, isa_);
    result.sum = static_cast<float>(std::accumulate(scores, scores + counted, 0.0));
    return result;
  }

  // o = o * e^(l - L) + o' * e^(l' - L), where L = log(e^l + e^l').
  void merge(Index row, LogSumExp chunk) {
    if (chunk.sum == 0) return;
    LogSumExp& total = totals_[row];
    const float greatest = std::max(total.greatest, chunk.greatest);
    const float old_weight = total.sum * std::exp(total.greatest - greatest);
    const float new_weight = chunk.sum * std::exp(chunk.greatest - greatest);
    total = {greatest, old_weight + new_weight};
    const float kept = old_weight / total.sum;
    const float added = new_weight / total.sum / chunk.sum;
    float* const results = results_.row(row);
    for (Index i = 0; i < size_.value_size; ++i)
      results[i] = results[i] * kept + chunk_results_.row(row)[i] * added;
    if (!plan_.products_.arithmetic.has_f32_accumulator())
      pack_results(bf16_, results, size_.value_size, isa_);
  }

  void finish(Index row) const {
    float* const results = results_.row(row);
    if (totals_[row].sum > 0) {
      pack_results(plan_.output_, results, size_.value_size, isa_);
    } else {
      std::fill_n(results, size_.value_size, options_.zero_nan_rows || size_.keys == 0 ? 0 : NAN);
    }
    write_attention_row(head_, options_, first_query_ + row, results, size_.value_size);
  }

  const EngineAttention& plan_;
  const AttentionSize& size_;
  Isa isa_;
  const AttentionHead& head_;
  const AttentionSettings& options_;
  Index first_query_;
  Index rows_;
  Format bf16_;
  RowsOf<float> scores_;
  RowsOf<float> chunk_results_;
  RowsOf<float> results_;
  float* mask_row_ = nullptr;
  float* panel_ = nullptr;
  std::byte* engine_scratch_ = nullptr;
  std::array<Index, kBlockRows> ends_ = {};  // of each query's visible keys
  std::array<LogSumExp, kBlockRows> totals_ = {};
};

EngineAttention::EngineAttention(MatrixEngine engine, AttentionSize size, int threads)
    : products_{engine.arithmetic},
      output_(std::move(engine.output)),
      kernel_(&float_kernel()),
      size_(size),
      threads_(threads),
      chunk_(products_.arithmetic.k_chunk > 0 ? std::min(products_.arithmetic.k_chunk, size.keys)
                                              : size.keys),
      scores_stride_(round_up(chunk_, kLineFloats) + kLineFloats),
      results_stride_(round_up(size.value_size, kLineFloats)),
      thread_bytes_(AttentionBuffers(*kernel_, scores_stride_, results_stride_).floats() * sizeof(float) +
                    engine_scratch_bytes(*kernel_, kBlockRows, std::max(scores_stride_, results_stride_))) {}

void EngineAttention::run(FunctionRef<AttentionHead(Index)> head_at, const AttentionSettings& options,
                          ThreadPool& pool, std::byte* scratch) const {
  const FloatScope keeps_denormals;
  const Index blocks = ceil_div(size_.queries, kBlockRows);
  pool.run(size_.heads * blocks, [&](Index task, int thread) {
    const AttentionHead head = head_at(task / blocks);
    Task(*this, head, options, task % blocks * kBlockRows, scratch + thread * thread_bytes_).run();
  });
}

}  // namespace bitwright
