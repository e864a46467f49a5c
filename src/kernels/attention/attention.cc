#include "kernels/attention/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/memory.h"
#include "kernels/attention/masks.h"
#include "kernels/attention/narrow.h"
#include "kernels/attention/softmax.h"
#include "kernels/lines.h"

namespace bitwright {
namespace {

// Up to this many queries read K and V where they lie.
constexpr Index kMostLoneQueries = 2;
constexpr Index kMostBlockRows = 192;
constexpr Index kStripTiles = 2;
// The greatest score starts here and not at minus infinity, which would leave NaN when taken from a hidden
// score.
constexpr float kLowest = std::numeric_limits<float>::lowest();

// A block of K and V takes at most half the second-level cache. It must not depend on the lengths, since it
// decides how sums are rounded.
Index choose_key_block(const AttentionSize& size) {
  const Index fitting = static_cast<Index>(cache_sizes().l2 / 2) /
                        (std::max<Index>(size.key_size + size.value_size, 1) * kFloatBytes);
  return std::clamp<Index>(static_cast<Index>(std::bit_floor<std::uint64_t>(fitting)), 64,
                           NarrowProducts::kMostKeys);
}

// Each block streams all of K and V, so blocks are tall. They are cut further to give every thread several
// tasks.
Index choose_block_rows(const AttentionSize& size, Index strip_rows, int threads) {
  const Index to_share = threads == 1 ? 1 : ceil_div(4 * Index{threads}, std::max<Index>(size.heads, 1));
  const Index blocks = std::max(ceil_div(size.queries, kMostBlockRows), to_share);
  return round_up(std::max<Index>(ceil_div(size.queries, blocks), 1), strip_rows);
}

void pack_panels(const GemmKernel& kernel, RightMatrix<float> source, Index columns, Index depth,
                 float* panels) {
  for (Index first = 0; first < columns; first += kernel.panel_width) {
    pack_float_panel(kernel, source.from_column(first), std::min(kernel.panel_width, columns - first), depth,
                     panels + first * depth);
  }
}

// Not for operands that are still in the cores' caches, nor for long heads, whose arithmetic hides their
// trip.
bool prefetching_pays(const AttentionSize& size, Index key_block, int threads) {
  const Index floats = size.queries * size.key_size + size.keys * (size.key_size + size.value_size);
  return size.queries > kMostLoneQueries && size.keys <= key_block / 2 &&
         size.heads * floats * kFloatBytes > threads * static_cast<Index>(cache_sizes().l2 / 2);
}

// Into the second-level cache. GCC drops a call of a function that only prefetches, so those are inlined.
[[gnu::always_inline]] inline void prefetch(const float* values, Index n) {
  for (Index i = 0; i < n; i += kLineFloats) __builtin_prefetch(values + i, 0, 2);
}

bool is_same_matrix(const RightMatrix<float>& a, const RightMatrix<float>& b) {
  return a.data == b.data && a.column_stride == b.column_stride && a.depth_stride == b.depth_stride;
}

}  // namespace

struct Attention::Workspace {
  // What the panels hold. Heads of one group have the same K and V.
  struct Packed {
    RightMatrix<float> keys;
    RightMatrix<float> values;
  }* packed;
  float* keys;            // [panel of keys][key size][key]
  float* values;          // [panel of values][key][value]
  RowsOf<float> scores;   // of a strip, for a block of keys
  RowsOf<float> results;  // of the block of queries, not yet divided by their sums
  RunningSoftmax* sums;
  Index* ends;  // of each query's visible keys
  float* mask_row;
  std::byte* narrow;
};

// Rows are counted from the task's first query.
class Attention::Task {
 public:
  // `next`, which may be null, is the head to prefetch.
  Task(const Attention& plan, const AttentionHead& head, const AttentionHead* next,
       const AttentionSettings& options, const Workspace& space, Index first_query)
      : plan_(plan),
        kernel_(*plan.kernel_),
        size_(plan.size_),
        softmax_(softmax_kernels(kernel_.isa)),
        head_(head),
        next_(next),
        options_(options),
        space_(space),
        first_query_(first_query),
        rows_(std::min(plan.block_rows_, size_.queries - first_query)),
        narrow_(plan.narrow_.get()),
        reads_in_place_(narrow_ == nullptr && size_.queries <= kMostLoneQueries &&
                        head.keys.depth_stride == 1 && head.values.column_stride == 1) {}

  void run() const {
    if (!reads_in_place_) pack();
    for (Index key = 0; key == 0 || key < size_.keys; key += plan_.key_block_) {
      for (Index row = 0; row < rows_; row += plan_.strip_rows_) {
        const Strip strip{row, std::min(plan_.strip_rows_, rows_ - row), key};
        if (key == 0) start(strip);
        attend(strip);
      }
    }
    for (Index row = 0; row < rows_; ++row) finish(row);
  }

 private:
  struct Strip {
    Index first_row;
    Index rows;
    Index first_key;
    Index keys = 0;
  };

  void pack() const {
    const bool has_keys = is_same_matrix(std::exchange(space_.packed->keys, head_.keys), head_.keys);
    const bool has_values = is_same_matrix(std::exchange(space_.packed->values, head_.values), head_.values);
    if (narrow_ != nullptr) {
      if (!has_keys) narrow_->pack_keys(head_.keys, space_.narrow);
      if (!has_values) narrow_->pack_values(head_.values, space_.narrow);
      return;
    }
    if (!has_keys) pack_panels(kernel_, head_.keys, size_.keys, size_.key_size, space_.keys);
    if (!has_values) pack_panels(kernel_, head_.values, size_.value_size, size_.keys, space_.values);
  }

  void start(const Strip& strip) const {
    const bool rows_see_alike =
        !options_.causal_offset && head_.mask.query_stride == 0 && head_.selection.query_stride == 0;
    for (Index row = strip.first_row; row < strip.first_row + strip.rows; ++row) {
      space_.sums[row] = {.sums = {}, .greatest = kLowest};
      std::ranges::fill(space_.sums[row].lane_maxima, kLowest);
      space_.ends[row] = rows_see_alike && row > 0 ? space_.ends[0]
                                                   : end_of_visible_keys(head_, options_, first_query_ + row,
                                                                         size_.keys, kernel_.isa);
    }
  }

  void attend(Strip strip) const {
    const Index* const ends = space_.ends + strip.first_row;
    strip.keys = std::min(plan_.key_block_, *std::max_element(ends, ends + strip.rows) - strip.first_key);
    if (strip.keys <= 0) return;
    const auto visible = [&](Index i) { return std::clamp<Index>(ends[i] - strip.first_key, 0, strip.keys); };
    const Index done = score_plain_panels(strip);
    score(strip, done);
    // Two loops over the rows, so that one row's work hides the wait for another's greatest score.
    for (Index i = 0; i < strip.rows; ++i) {
      float* const scores = space_.scores.row(i) + done;
      const Index n = visible(i) - done;
      const ScoreTerms terms =
          n == 0 ? ScoreTerms{}
                 : apply_masks(head_, options_, first_query_ + strip.first_row + i, strip.first_key + done, n,
                               scores, space_.mask_row, kernel_.isa);
      softmax_.find_greatest(scores, terms.scale, terms.addends, n, space_.sums[strip.first_row + i]);
      if (next_ != nullptr) prefetch_query(first_query_ + strip.first_row + i);
    }
    for (Index i = 0; i < strip.rows; ++i) {
      softmax_.exponentiate(space_.scores.row(i), visible(i), strip.keys, space_.sums[strip.first_row + i],
                            space_.results.row(strip.first_row + i),
                            strip.first_key > 0 ? size_.value_size : 0);
      if (next_ != nullptr) prefetch_key(first_query_ + strip.first_row + i);
    }
    add_values(strip);
  }

  // A head's rows are short and far apart, which no CPU foresees, and half were written by another core. So
  // each query fetches its own row of the output, and that row of the next head's Q, K and V.
  [[gnu::always_inline]] void prefetch_query(Index query) const {
    prefetch(next_->queries.row(query), size_.key_size);
    if (!options_.code_scaling)
      prefetch(reinterpret_cast<const float*>(head_.output.row(query)), size_.value_size);
  }

  [[gnu::always_inline]] void prefetch_key(Index key) const {
    if (key >= size_.keys) return;
    if (next_->keys.depth_stride == 1) prefetch(next_->keys.from_column(key).data, size_.key_size);
    if (next_->values.column_stride == 1)
      prefetch(next_->values.data + key * next_->values.depth_stride, size_.value_size);
  }

  // The kernel can scale and mask scores itself, in whole panels that every row sees, under a float mask or
  // none. Returns how many keys that was.
  Index score_plain_panels(const Strip& strip) const {
    const MaskRows& mask = head_.mask;
    const bool has_mask = mask.data != nullptr;
    if (reads_in_place_ || narrow_ != nullptr || head_.selection.data != nullptr ||
        (has_mask && (mask.dtype != DType::f32 || mask.key_stride != 1)))
      return 0;
    const Index* const ends = space_.ends + strip.first_row;
    const Index seen = std::min(strip.keys, *std::min_element(ends, ends + strip.rows) - strip.first_key);
    const Index query = first_query_ + strip.first_row;
    const Index mask_stride = mask.query_stride * kFloatBytes;
    Index key = 0;
    for (; key + kernel_.panel_width <= seen; key += kernel_.panel_width) {
      kernel_.score(
          score_product(strip, key),
          {options_.scale, has_mask ? mask.at(query, strip.first_key + key) : nullptr, mask_stride,
           reinterpret_cast<std::byte*>(space_.sums[strip.first_row].lane_maxima), sizeof(RunningSoftmax)});
    }
    return key;
  }

  PanelProduct score_product(const Strip& strip, Index key) const {
    return product({head_.queries.row(first_query_ + strip.first_row), head_.queries.stride}, strip.rows,
                   space_.keys + (strip.first_key + key) * size_.key_size, strip.keys - key, size_.key_size,
                   {space_.scores.data + key, space_.scores.stride}, false);
  }

  // The bare products, from the strip's key `first` on.
  void score(const Strip& strip, Index first) const {
    if (narrow_ != nullptr) {
      return narrow_->score({head_.queries.row(first_query_ + strip.first_row), head_.queries.stride},
                            {strip.rows, strip.first_key, strip.keys}, space_.scores, space_.narrow);
    }
    if (reads_in_place_) {
      for (Index i = 0; i < strip.rows; ++i) {
        softmax_.score_keys(head_.queries.row(first_query_ + strip.first_row + i),
                            head_.keys.from_column(strip.first_key).data, head_.keys.column_stride,
                            strip.keys, size_.key_size, space_.scores.row(i));
      }
      return;
    }
    for (Index key = first; key < strip.keys; key += kernel_.panel_width)
      kernel_.multiply(score_product(strip, key));
  }

  void add_values(const Strip& strip) const {
    const RowsOf<float> results{space_.results.row(strip.first_row), space_.results.stride};
    if (narrow_ != nullptr)
      return narrow_->add_values(space_.scores, {strip.rows, strip.first_key, strip.keys}, results,
                                 space_.narrow);
    for (Index i = 0; plan_.rounds_probabilities_ && i < strip.rows; ++i)
      half_kernels(kernel_.isa).round_in_place(space_.scores.row(i), strip.keys);
    if (reads_in_place_) {
      for (Index i = 0; i < strip.rows; ++i) {
        if (strip.first_key == 0) std::fill_n(results.row(i), results.stride, 0.0F);
        softmax_.add_values(space_.scores.row(i),
                            head_.values.data + strip.first_key * head_.values.depth_stride,
                            head_.values.depth_stride, strip.keys, size_.value_size, results.row(i));
      }
      return;
    }
    for (Index first = 0; first < size_.value_size; first += kernel_.panel_width) {
      PanelProduct job = product({space_.scores.data, space_.scores.stride}, strip.rows,
                                 space_.values + first * size_.keys + strip.first_key * kernel_.panel_width,
                                 size_.value_size - first, strip.keys, {results.data + first, results.stride},
                                 strip.first_key > 0);
      if (first == 0) job.upcoming = next_mask_rows(strip);
      kernel_.multiply(job);
    }
  }

  // The next strip's part of a mask that has a row for each query, if it is one run.
  std::span<const std::byte> next_mask_rows(const Strip& strip) const {
    const MaskRows& mask = head_.mask;
    if (mask.data == nullptr || mask.key_stride != 1 || mask.query_stride != size_.keys ||
        size_.keys > 2 * plan_.key_block_)
      return {};
    const Index first = first_query_ + strip.first_row + strip.rows;
    return {mask.at(first, 0), mask.at(std::min(first + strip.rows, size_.queries), 0)};
  }

  PanelProduct product(RowsOf<const float> left, Index rows, const float* panel, Index columns, Index depth,
                       RowsOf<float> sums, bool accumulate) const {
    return {reinterpret_cast<const std::byte*>(left.data),
            left.stride * kFloatBytes,
            rows,
            reinterpret_cast<const std::byte*>(panel),
            std::min(kernel_.panel_width, columns),
            depth,
            reinterpret_cast<std::byte*>(sums.data),
            sums.stride * kFloatBytes,
            accumulate};
  }

  // The results are divided, and not the probabilities, as there are fewer of them.
  void finish(Index row) const {
    const bool writes_floats = !options_.code_scaling && options_.split_depth == 0;
    float* const results = writes_floats ? reinterpret_cast<float*>(head_.output.row(first_query_ + row))
                                         : space_.results.row(row);
    const float sum =
        softmax_.normalize(space_.sums[row], space_.results.row(row), results, size_.value_size);
    if (!(sum > 0)) {
      const bool is_blank =
          options_.zero_nan_rows || size_.keys == 0 || (options_.zero_masked_rows && sum == 0);
      std::fill_n(results, size_.value_size, is_blank ? 0 : std::numeric_limits<float>::quiet_NaN());
    }
    if (!writes_floats) write_attention_row(head_, options_, first_query_ + row, results, size_.value_size);
  }

  const Attention& plan_;
  const GemmKernel& kernel_;
  const AttentionSize& size_;
  const SoftmaxKernels& softmax_;
  const AttentionHead& head_;
  const AttentionHead* next_;
  const AttentionSettings& options_;
  Workspace space_;
  Index first_query_;
  Index rows_;
  const NarrowProducts* narrow_;
  bool reads_in_place_;
};

void write_attention_row(const AttentionHead& head, const AttentionSettings& options, Index query,
                         const float* results, Index n) {
  std::byte* const target = head.output.row(query);
  if (options.code_scaling) {
    vector_kernels().quantize(results, *options.code_scaling, reinterpret_cast<std::uint8_t*>(target), n);
  } else if (options.split_depth > 0) {
    vector_kernels().split(results, reinterpret_cast<float*>(target), options.split_depth, n);
    if (head.starts_rows) write_split_tail(reinterpret_cast<float*>(target), options.split_depth);
  } else {
    std::copy_n(results, n, reinterpret_cast<float*>(target));
  }
}

Attention::Attention(const GemmKernel& kernel, AttentionSize size, int threads, const Format* narrow)
    : kernel_(&kernel),
      size_(size),
      threads_(threads),
      key_block_(choose_key_block(size)),
      strip_rows_(kStripTiles * kernel.tile_rows),
      block_rows_(choose_block_rows(size, strip_rows_, threads)),
      blocks_(ceil_div(size.queries, block_rows_)),
      scores_stride_(key_block_ + kLineFloats),  // off a power of two, for the cache's sets
      results_stride_(round_up(size.value_size, kLineFloats)),
      rounds_probabilities_(narrow != nullptr),
      narrow_(narrow != nullptr && kernel.lane != Lane::f32
                  ? std::make_shared<NarrowProducts>(kernel, *narrow, size, strip_rows_)
                  : nullptr),
      layout_(lay_out()),
      thread_bytes_(layout_.bytes) {}

Attention::Layout Attention::lay_out() const {
  Index used = sizeof(Workspace::Packed);
  const auto add = [&](Index bytes) {
    const Index start = round_up(used, kCacheLine);
    used = start + bytes;
    return start;
  };
  const Index keys = narrow_ ? 0 : size_.keys;
  return {.keys = add(round_up(keys, kernel_->panel_width) * size_.key_size * kFloatBytes),
          .values = add(round_up(size_.value_size, kernel_->panel_width) * keys * kFloatBytes),
          .scores = add(strip_rows_ * scores_stride_ * kFloatBytes),
          .results = add(block_rows_ * results_stride_ * kFloatBytes),
          .sums = add(block_rows_ * Index{sizeof(RunningSoftmax)}),
          .ends = add(block_rows_ * Index{sizeof(Index)}),
          .mask_row = add(key_block_ * kFloatBytes),
          .narrow = add(narrow_ ? narrow_->scratch_bytes() : 0),
          .bytes = add(0)};
}

Attention::Workspace Attention::workspace(std::byte* scratch, int thread) const {
  std::byte* const start = scratch + thread * thread_bytes_;
  const auto floats = [&](Index offset) { return reinterpret_cast<float*>(start + offset); };
  return {reinterpret_cast<Workspace::Packed*>(start),
          floats(layout_.keys),
          floats(layout_.values),
          {floats(layout_.scores), scores_stride_},
          {floats(layout_.results), results_stride_},
          reinterpret_cast<RunningSoftmax*>(start + layout_.sums),
          reinterpret_cast<Index*>(start + layout_.ends),
          floats(layout_.mask_row),
          start + layout_.narrow};
}

void Attention::run(FunctionRef<AttentionHead(Index)> head_at, const AttentionSettings& options,
                    ThreadPool& pool, std::byte* scratch) const {
  for (int thread = 0; thread < threads_; ++thread) *workspace(scratch, thread).packed = {};
  const bool prefetches = prefetching_pays(size_, key_block_, threads_);
  pool.run(size_.heads * blocks_, [&](Index task, int thread) {
    const Index head = task / blocks_;
    const AttentionHead next = prefetches ? head_at(std::min(head + 1, size_.heads - 1)) : AttentionHead();
    Task(*this, head_at(head), prefetches ? &next : nullptr, options, workspace(scratch, thread),
         task % blocks_ * block_rows_)
        .run();
  });
}

}  // namespace bitwright
