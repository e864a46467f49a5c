#include "kernels/gemm/gemm.h"

#include <algorithm>
#include <cstring>

#include "kernels/gemm/convert.h"
#include "kernels/gemm/engine.h"
#include "kernels/gemm/finishing.h"
#include "kernels/gemm/followers.h"
#include "kernels/gemm/word_stream.h"
#include "kernels/lines.h"

namespace bitwright {
namespace {

// On Zen 3, halving or doubling any of these four moves MiniLM and ResNet-50 by 5% at most.
constexpr Index kShortBlock = 48;  // rows
constexpr Index kTallBlock = 132;
constexpr Index kLeastSharedRows = 48;
constexpr Index kWidest = 256;  // columns

Index row_bytes(const GemmKernel& kernel, const GemmSize& size) {
  return std::max<Index>(ceil_div(size.depth, values_per_step(kernel.lane)), 1) * kLaneBytes;
}

// Of one group of rows, transposed for the remainders.
Index transposed_bytes(const RemainderKernel& kernel, Index depth) {
  return round_up(depth, kernel.group) * kernel.group;
}

Index extra_bytes(const GemmKernel& kernel, Index rows, Index depth) {
  const RemainderKernel* const remainders = kernel.remainders;
  return remainders != nullptr ? ceil_div(rows, remainders->group) * transposed_bytes(*remainders, depth) : 0;
}

// Every row block reads all the weights. If those stay in the second-level cache, blocks can be small enough
// for the first. If not, a block must be tall enough for its arithmetic to hide their trip from memory.
Index count_row_blocks(const GemmKernel& kernel, const GemmSize& size, int threads) {
  const auto l2 = static_cast<Index>(cache_sizes().l2);
  const bool weights_stay = size.columns * row_bytes(kernel, size) <= l2 / 2;
  Index most_rows =
      std::clamp(4 * l2 / row_bytes(kernel, size), kernel.tile_rows, weights_stay ? kShortBlock : kTallBlock);
  if (kernel.trims_pairs()) {  // a part of a group costs as much as a whole one
    const Index group = kernel.remainders->group;
    most_rows = std::max<Index>((most_rows + group / 2) / group, 1) * group;
  }
  const Index blocks = std::max<Index>(ceil_div(size.rows, most_rows), 1);
  // Whole rows for each thread keep a token or pixel on one core from layer to layer.
  const bool share_rows = size.products == 1 && size.rows >= threads * kLeastSharedRows;
  return share_rows ? round_up(blocks, threads) : blocks;
}

// Narrow enough to give each thread several tasks, unless the whole job is too small to share.
Index choose_block_columns(const GemmKernel& kernel, const GemmSize& size, Index row_blocks, int threads) {
  constexpr Index kTasksPerThread = 4;
  constexpr Index kLeastTaskBytes = 1 << 16;  // rows times bytes of weights: a microsecond or two
  const Index wanted =
      threads == 1 ? 1 : ceil_div(threads * kTasksPerThread, row_blocks * std::max<Index>(size.products, 1));
  const Index least =
      kLeastTaskBytes / (std::max<Index>(ceil_div(size.rows, row_blocks), 1) * row_bytes(kernel, size));
  const Index widest = std::clamp<Index>(std::max(size.columns / wanted, least), 2 * kGatedRun, kWidest);
  const Index blocks = std::max<Index>(ceil_div(size.columns, widest), 1);
  return round_up(std::max<Index>(ceil_div(size.columns, blocks), 1),
                  std::max(kernel.panel_width, 2 * kGatedRun));
}

ColumnTerms from_column(const ColumnTerms& terms, Index first) {
  return {terms.scales + first, terms.sums + first,
          terms.zero_points != nullptr ? terms.zero_points + first : nullptr};
}

// Scales a block of integer sums and adds it to `totals`, floats of the same layout. That is an epilogue too.
void add_to_totals(Finish finish, SumBlock sums, const std::int32_t* bias, std::byte* totals, bool is_first) {
  if (sums.row_terms != nullptr) sums.column_terms = from_column(sums.column_terms, sums.first_column);
  bias = is_first && bias != nullptr ? bias + sums.first_column : nullptr;
  sums.first_row = sums.first_column = 0;
  finish({.integer_bias = bias,
          .residual = {is_first ? nullptr : totals, sums.stride},
          .output = {totals, sums.stride}},
         sums);
}

// Whether the sums of int16 rows can take the epilogue of bytes. Zero points or a bias could overflow them.
bool words_fit_int32(const Product& product, Index chunks, const RowBlock& left, Index rows) {
  const PackedWeights& weights = *product.weights;
  return weights.chunks_per_word_sum() >= std::min(chunks, weights.chunks_per_sum()) &&
         !weights.has_zero_points() && product.epilogue.integer_bias == nullptr &&
         !product.left.has_measured_zero_points &&
         std::all_of(left.terms, left.terms + rows,
                     [](const RowTerms& row) { return row.scaling.zero_point == 0; });
}

}  // namespace

struct Gemm::Workspace {
  // The thread's packed rows, kept from one task to the next.
  struct Packed {
    Index row_block;
    RowBlock rows;
  }* packed;
  std::byte* panel;
  std::byte* sums;
  std::byte* totals;  // floats, where a product has several integer sums
  double* long_sums;  // for int16 rows
  std::byte* extra;   // the rows transposed for the remainders, or the matrix engine's own
  std::byte* rows;
};

struct Gemm::Block {
  RowBlock left;
  Index first_row;
  Index rows;
  Index first_column;
  Index columns;

  SumBlock sums(std::byte* data, Index stride) const {
    return {data, stride, first_row, rows, first_column, columns};
  }
};

Gemm::Gemm(const GemmKernel& kernel, GemmSize size, int threads, const MatrixEngine* engine)
    : kernel_(&kernel),
      engine_(engine),
      size_(size),
      threads_(threads),
      row_blocks_(count_row_blocks(kernel, size, threads)),
      block_rows_(ceil_div(size.rows, row_blocks_)),
      block_columns_(choose_block_columns(kernel, size, row_blocks_, threads)),
      column_blocks_(ceil_div(size.columns, block_columns_)),
      packer_(kernel, size.depth, block_rows_),
      sums_stride_(block_columns_ + kLine / kLaneBytes),  // off a power of two, for the cache's sets
      sums_bytes_(block_rows_ * sums_stride_ * kLaneBytes),
      panel_bytes_(chunk_steps(kernel) * kernel.panel_width * kLaneBytes),
      extra_bytes_(engine != nullptr
                       ? static_cast<Index>(engine_scratch_bytes(kernel, block_rows_, sums_stride_))
                       : extra_bytes(kernel, block_rows_, size.depth)),
      thread_bytes_(kLine + panel_bytes_ + 4 * sums_bytes_ + extra_bytes_ + packer_.scratch_bytes()) {}

Gemm::Workspace Gemm::workspace(std::byte* scratch, int thread) const {
  std::byte* const start = scratch + thread * thread_bytes_;
  std::byte* const sums = start + kLine + panel_bytes_;
  return {reinterpret_cast<Workspace::Packed*>(start),
          start + kLine,
          sums,
          sums + sums_bytes_,
          reinterpret_cast<double*>(sums + 2 * sums_bytes_),
          sums + 4 * sums_bytes_,
          sums + 4 * sums_bytes_ + extra_bytes_};
}

void Gemm::run(FunctionRef<Product(Index)> product, ThreadPool& pool, std::byte* scratch) const {
  if (size_.rows == 0) return;
  for (int thread = 0; thread < threads_; ++thread) workspace(scratch, thread).packed->row_block = -1;
  pool.run(size_.products * row_blocks_ * column_blocks_,
           [&](Index task, int thread) { run_task(task, product, workspace(scratch, thread)); });
}

void Gemm::run_task(Index task, FunctionRef<Product(Index)> product_at, const Workspace& space) const {
  const Index row_block = task / column_blocks_;  // counted across products
  const Product product = product_at(row_block / row_blocks_);
  const PackedWeights* const weights = product.weights;
  const Index first_row = size_.rows * (row_block % row_blocks_) / row_blocks_;
  const Index rows = size_.rows * (row_block % row_blocks_ + 1) / row_blocks_ - first_row;
  if (space.packed->row_block != row_block) {
    *space.packed = {row_block, packer_.pack(product.left, weights, first_row, rows, space.rows)};
    if (weights != nullptr && weights->has_remainders())
      transpose_for_remainders(space.packed->rows, rows, space);
  }
  const Index first_column = task % column_blocks_ * block_columns_;
  const Block block{space.packed->rows, first_row, rows, first_column,
                    std::min(block_columns_, size_.columns - first_column)};
  if (weights != nullptr && weights->nibbles() == nullptr)
    Followers::of_this_thread().visit(weights,
                                      weights->stored(first_column / kernel_->panel_width, 0).data());
  if (engine_ != nullptr) return finish_on_engine(product, block, space);
  if (finish_in_registers(product, block)) return;
  const SumBlock sums = has_integer_sums(kernel_->lane) ? sum_integers(product, block, space)
                                                        : sum_floats(product, block, space);
  finish_kernel(kernel_->isa)(product.epilogue, sums);
}

// It takes each panel whole, so a panel and the next must fit in the cache beside the rows. A row or two
// wait on memory, for which the plain tiles are made.
bool Gemm::finish_in_registers(const Product& product, const Block& block) const {
  const FinishingKernel finishing = finishing_kernel(*kernel_, product.epilogue);
  if (finishing == nullptr || size_.rows <= 2) return false;
  const PackedWeights& weights = *product.weights;
  const Index chunks = count_chunks(product);
  if (weights.has_zero_points() || weights.chunks_per_sum() < chunks ||
      weights.panel_bytes() > static_cast<Index>(cache_sizes().l2 / 3))
    return false;
  const Index last_panel = (block.first_column + block.columns - 1) / kernel_->panel_width;
  SumBlock place = block.sums(nullptr, 0);
  place.row_terms = block.left.terms;
  place.column_terms = weights.column_terms(0);
  finishing({block.left.data, block.left.stride,
             weights.stored(block.first_column / kernel_->panel_width, 0).data(), weights.panel_bytes(),
             ceil_div(size_.depth, kLaneBytes), upcoming(weights, block, last_panel, chunks - 1).data()},
            product.epilogue, place);
  return true;
}

Index Gemm::count_chunks(const Product& product) const {
  const Index steps = product.weights != nullptr ? product.weights->steps_per_chunk() : chunk_steps(*kernel_);
  return std::max<Index>(ceil_div(size_.depth, steps * values_per_step(kernel_->lane)), 1);
}

SumBlock Gemm::sum_floats(const Product& product, const Block& block, const Workspace& space) const {
  const Index chunks = count_chunks(product);
  for (Index chunk = 0; chunk < chunks; ++chunk) add_chunk(product, block, chunk, chunk > 0, space);
  const RowTerms* const terms = block.left.terms;
  const float* const scales = product.weights != nullptr ? product.weights->column_scales() : nullptr;
  for (Index row = 0; row < block.rows; ++row) {
    const float row_scale = terms != nullptr ? terms[row].scaling.scale : 1;
    if (row_scale == 1 && scales == nullptr) continue;
    convert_kernels(kernel_->isa)
        .scale_sums(reinterpret_cast<float*>(space.sums) + row * sums_stride_, row_scale,
                    scales != nullptr ? scales + block.first_column : nullptr, block.columns);
  }
  return block.sums(space.sums, sums_stride_);
}

void Gemm::finish_on_engine(const Product& product, const Block& block, const Workspace& space) const {
  const PackedWeights& weights = *product.weights;
  const Index width = kernel_->panel_width;
  const auto piece = [&](Index panel, Index first, Index /*steps*/) {
    panel += block.first_column / width;
    const Index chunk = first / weights.steps_per_chunk();
    const auto* const lanes = reinterpret_cast<const float*>(weights.lanes(panel, chunk, space.panel));
    return EnginePanel{lanes + first % weights.steps_per_chunk() * width,
                       upcoming(weights, block, panel, chunk)};
  };
  Epilogue epilogue = product.epilogue;
  const float* const bias = std::exchange(epilogue.bias, nullptr);
  sum_on_engine(*engine_, *kernel_,
                {reinterpret_cast<const float*>(block.left.data), block.left.stride / kLaneBytes, block.rows,
                 block.columns, size_.depth, piece, bias != nullptr ? bias + block.first_column : nullptr,
                 reinterpret_cast<float*>(space.sums), sums_stride_},
                space.extra);
  finish_kernel(kernel_->isa)(epilogue, block.sums(space.sums, sums_stride_));
}

// After a chunk's last panel comes the next chunk, and after the last chunk most likely the next block, or
// else the next layer.
std::span<const std::byte> Gemm::upcoming(const PackedWeights& weights, const Block& block, Index panel,
                                          Index chunk) const {
  const Index width = kernel_->panel_width;
  const Index next_column = (panel + 1) * width;
  if (next_column < block.first_column + block.columns) return weights.stored(panel + 1, chunk);
  if ((chunk + 1) * weights.steps_per_chunk() * values_per_step(kernel_->lane) < size_.depth)
    return weights.stored(block.first_column / width, chunk + 1);
  if (next_column < size_.columns) return weights.stored(panel + 1, 0);
  const std::span<const std::byte> first = weights.stored(0, 0);
  const std::byte* const follower = Followers::of_this_thread().next();
  return follower != nullptr && row_blocks_ <= threads_ ? std::span(follower, first.size()) : first;
}

// There is one sum for each run of the depth over which the weights' scales stay the same.
SumBlock Gemm::sum_integers(const Product& product, const Block& block, const Workspace& space) const {
  const PackedWeights& weights = *product.weights;
  SumBlock sums = block.sums(space.sums, sums_stride_);
  if (weights.nibbles() != nullptr) {
    weights.nibbles()->multiply(block.left.data, block.left.stride, block.left.terms, sums);
    return sums;
  }
  const Index chunks = count_chunks(product);
  const bool has_remainders = weights.has_remainders();
  for (Index sum = 0, first = 0; first < chunks; ++sum, first += weights.chunks_per_sum()) {
    if (weights.left_type() == LeftType::words && !words_fit_int32(product, chunks, block.left, block.rows)) {
      sum_words(product, block, sum, space);
    } else {
      if (has_remainders) start_with_remainders(weights, block, sum, space);
      const Index end = std::min(first + weights.chunks_per_sum(), chunks);
      if (streams_words(*kernel_, block.rows)) {
        stream_words(block.left, weights, first, end, sums);
      } else {
        for (Index chunk = first; chunk < end; ++chunk)
          add_chunk(product, block, chunk, has_remainders || chunk > first, space);
      }
      sums.row_terms = block.left.terms;
      sums.column_terms = weights.column_terms(sum);
    }
    if (weights.chunks_per_sum() >= chunks) return sums;
    add_to_totals(finish_kernel(kernel_->isa), sums, product.epilogue.integer_bias, space.totals, sum == 0);
  }
  return block.sums(space.totals, sums_stride_);
}

// Runs of chunks that are sure to fit in int32 are added up in doubles. The sums are left as floats.
void Gemm::sum_words(const Product& product, const Block& block, Index sum, const Workspace& space) const {
  const PackedWeights& weights = *product.weights;
  const ConvertKernels& convert = convert_kernels(kernel_->isa);
  const Index first = sum * weights.chunks_per_sum();
  const Index end = std::min(first + weights.chunks_per_sum(), count_chunks(product));
  const ColumnTerms terms = from_column(weights.column_terms(sum), block.first_column);
  const std::int32_t* const bias = sum == 0 ? product.epilogue.integer_bias : nullptr;
  for (Index run = first; run < end; run += weights.chunks_per_word_sum()) {
    const Index run_end = std::min(run + weights.chunks_per_word_sum(), end);
    if (streams_words(*kernel_, block.rows)) {
      stream_words(block.left, weights, run, run_end, block.sums(space.sums, sums_stride_));
    } else {
      for (Index chunk = run; chunk < run_end; ++chunk) add_chunk(product, block, chunk, chunk > run, space);
    }
    for (Index row = 0; row < block.rows; ++row) {
      std::byte* const sums = space.sums + row * sums_stride_ * kLaneBytes;
      // A lone run passes through one row of doubles, which stays in the cache.
      double* const totals = space.long_sums + (run == first && run_end == end ? 0 : row * sums_stride_);
      convert.add_to_doubles(reinterpret_cast<const std::int32_t*>(sums), totals, block.columns,
                             run == first);
      if (run_end < end) continue;
      convert.scale_long_sums(totals, block.left.terms[row], terms,
                              bias != nullptr ? bias + block.first_column : nullptr,
                              reinterpret_cast<float*>(sums), block.columns);
    }
  }
}

void Gemm::transpose_for_remainders(const RowBlock& left, Index rows, const Workspace& space) const {
  for (Index row = 0; row < rows; row += kernel_->remainders->group) {
    const RemainderKernel& kernel = kernel_->remainders->for_rows(rows - row);
    kernel.transpose_rows(left.data + row * left.stride, left.stride, std::min(kernel.group, rows - row),
                          size_.depth, space.extra + extra_bytes(*kernel_, row, size_.depth));
  }
}

// A kernel that trims its weights decodes none, so the panel's buffer is free to hold the transposed sums.
void Gemm::start_with_remainders(const PackedWeights& weights, const Block& block, Index sum,
                                 const Workspace& space) const {
  const Index width = kernel_->panel_width;
  const Index first_chunk = sum * weights.chunks_per_sum();
  const Index first_depth = first_chunk * weights.steps_per_chunk() * kLaneBytes;
  for (Index row = 0; row < block.rows; row += kernel_->remainders->group) {
    const RemainderKernel& kernel = kernel_->remainders->for_rows(block.rows - row);
    const std::byte* const left =
        space.extra + extra_bytes(*kernel_, row, size_.depth) + first_depth * kernel.group;
    for (Index done = 0; done < block.columns; done += width) {
      const Index panel = (block.first_column + done) / width;
      const Index columns = std::min(width, block.columns - done);
      // A few rows wait on memory, so this work is used to fetch the panel.
      const bool fetches = block.rows <= 2 * kernel_->tile_rows;
      std::memset(space.panel, 0, columns * kernel.group * kLaneBytes);
      kernel.multiply({left, weights.remainders(sum, panel), space.panel,
                       fetches ? weights.stored(panel, first_chunk) : std::span<const std::byte>()});
      vector_kernels(kernel_->isa)
          .transpose(reinterpret_cast<const float*>(space.panel), kernel.group,
                     reinterpret_cast<float*>(space.sums) + row * sums_stride_ + done, sums_stride_, columns,
                     std::min(kernel.group, block.rows - row));
    }
  }
}

void Gemm::add_chunk(const Product& product, const Block& block, Index chunk, bool accumulate,
                     const Workspace& space) const {
  const PackedWeights* const weights = product.weights;
  const Index width = kernel_->panel_width;
  const Index steps_per_chunk = weights != nullptr ? weights->steps_per_chunk() : chunk_steps(*kernel_);
  const Index first_step = chunk * steps_per_chunk;
  const Index steps_left = ceil_div(size_.depth, values_per_step(kernel_->lane)) - first_step;
  const Index first_panel = block.first_column / width;
  const Index end_panel = first_panel + ceil_div(block.columns, width);

  PanelProduct job{block.left.data + first_step * kLaneBytes,
                   block.left.stride,
                   block.rows,
                   space.panel,
                   width,
                   std::min(steps_per_chunk, steps_left),
                   space.sums,
                   sums_stride_ * kLaneBytes,
                   accumulate};
  job.slice_steps = product.slice / values_per_step(kernel_->lane);
  for (Index panel = first_panel; panel < end_panel; ++panel, job.sums += width * kLaneBytes) {
    job.columns = std::min(width, size_.columns - panel * width);
    if (weights == nullptr) {
      RightMatrix<float> part = product.right;
      part.data += panel * width * part.column_stride + first_step * part.depth_stride;
      pack_float_panel(*kernel_, part, job.columns, job.steps, reinterpret_cast<float*>(space.panel));
    } else {
      job.panel = weights->lanes(panel, chunk, space.panel);
      job.upcoming = upcoming(*weights, block, panel, chunk);
    }
    kernel_->multiply(job);
  }
}

}  // namespace bitwright
