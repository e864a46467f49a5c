// The one GEMM driver: output[row][column] = epilogue(sum over k of left[row][k] * right[column][k]).
//
// A task is a block of rows by a block of columns, over the whole depth. Its sums stay in the cache until the
// epilogue has written them out. Tasks are numbered row block by row block, so a thread's share is whole rows
// where there are enough of them and a range of columns where there are not, and it packs each row block
// once.
#pragma once

#include "base/thread_pool.h"
#include "kernels/gemm/rows.h"
#include "kernels/gemm/weights.h"

namespace bitwright {

struct MatrixEngine;

struct Product {
  LeftOperand left;
  const PackedWeights* weights = nullptr;
  RightMatrix<float> right = {};  ///< in place of `weights`: floats that are packed as they are used
  Epilogue epilogue;
  /// For floats. If not 0, each slice of this many terms is summed from zero, and the slices are then added
  /// in order. A power of two from 4 to 128.
  Index slice = 0;
};

struct GemmSize {
  Index rows;
  Index columns;
  Index depth;
  Index products = 1;  ///< independent products of this size, as in a batch or a grouped convolution
};

/// The blocking for one size of problem.
class Gemm {
 public:
  /// With an `engine`, which must outlive this, that sums the packed weights of a float32 kernel and adds the
  /// bias.
  Gemm(const GemmKernel& kernel, GemmSize size, int threads, const MatrixEngine* engine = nullptr);

  std::size_t scratch_bytes() const { return thread_bytes_ * threads_; }

  /// `product(i)` describes product i; its weights must be packed for this kernel. `scratch` is aligned to a
  /// cache line, and `pool` has the number of threads given above.
  void run(FunctionRef<Product(Index)> product, ThreadPool& pool, std::byte* scratch) const;

 private:
  struct Workspace;
  struct Block;

  Workspace workspace(std::byte* scratch, int thread) const;
  void run_task(Index task, FunctionRef<Product(Index)> product, const Workspace& space) const;
  bool finish_in_registers(const Product& product, const Block& block) const;
  SumBlock sum_floats(const Product& product, const Block& block, const Workspace& space) const;
  void finish_on_engine(const Product& product, const Block& block, const Workspace& space) const;
  SumBlock sum_integers(const Product& product, const Block& block, const Workspace& space) const;
  void sum_words(const Product& product, const Block& block, Index sum, const Workspace& space) const;
  Index count_chunks(const Product& product) const;
  std::span<const std::byte> upcoming(const PackedWeights& weights, const Block& block, Index panel,
                                      Index chunk) const;
  void transpose_for_remainders(const RowBlock& left, Index rows, const Workspace& space) const;
  void start_with_remainders(const PackedWeights& weights, const Block& block, Index sum,
                             const Workspace& space) const;
  void add_chunk(const Product& product, const Block& block, Index chunk, bool accumulate,
                 const Workspace& space) const;

  const GemmKernel* kernel_;
  const MatrixEngine* engine_;
  GemmSize size_;
  int threads_;
  Index row_blocks_;
  Index block_rows_;  // of the largest
  Index block_columns_;
  Index column_blocks_;
  RowPacker packer_;
  Index sums_stride_;  // elements
  Index sums_bytes_;
  Index panel_bytes_;
  Index extra_bytes_;
  std::size_t thread_bytes_;
};

}  // namespace bitwright
