// The right operand of a GEMM, rearranged once into its kernel's panels.
#pragma once

#include <memory>
#include <vector>

#include "base/memory.h"
#include "base/thread_pool.h"
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/nibbles.h"
#include "kernels/gemm/remainders.h"

namespace bitwright {

/// A matrix that lies anywhere: element (column, k) is data[column * column_stride + k * depth_stride].
template <class T>
struct RightMatrix {
  const T* data = nullptr;
  Index column_stride = 0;
  Index depth_stride = 0;

  RightMatrix from_column(Index column) const {
    return {data + column * column_stride, column_stride, depth_stride};
  }
};

/// Writes one panel of `kernel`, from `columns` (at most its width) by `depth` of `source`, padded with
/// zeros.
void pack_float_panel(const GemmKernel& kernel, RightMatrix<float> source, Index columns, Index depth,
                      float* panel);

/// 255 * 255 * 32768 is below 2^31, so no sum of this many products of codes can overflow.
inline constexpr Index kSafeDepth = 32768;

/// Integer weights. Each column has one scaling for every `block` values of depth.
struct QuantizedWeights {
  std::vector<std::int8_t> codes;  ///< [column][k]
  std::vector<Scaling> scalings;   ///< [column][block]
  Index columns = 0;
  Index depth = 0;
  Index block = 0;  ///< the depth, unless scales change along it
};

/// Writes one row of an operand as floats, and returns a scale that its products are still to be given.
/// Threads call it at once.
using MakeRow = FunctionRef<float(Index row, float* values)>;

/// Float weights that are made a column at a time, as they are packed.
struct MadeWeights {
  MakeRow make_column;
  Index columns;
  Index depth;
  bool is_bf16;  ///< every value is exact in bfloat16, and is kept so. A bf16 kernel needs this.
};

/// What the weights will be multiplied by.
enum class LeftType : std::uint8_t {
  floats,
  bf16,   ///< floats that are exact in bfloat16
  codes,  ///< uint8
  words   ///< int16
};

constexpr bool is_coded(LeftType left) { return left == LeftType::codes || left == LeftType::words; }

/// The depth is cut into chunks, sized so that one panel's chunk stays in the first-level cache while the
/// rows pass.
Index chunk_steps(const GemmKernel& kernel);

class PackedWeights {
 public:
  PackedWeights(RightMatrix<float> source, Index columns, Index depth,
                const GemmKernel& kernel = float_kernel());
  /// `recycler`, if given, supplies the memory.
  PackedWeights(const MadeWeights& weights, const GemmKernel& kernel, ThreadPool& pool,
                Recycler* recycler = nullptr);
  /// Weights stay one byte each in memory. A kernel with wider lanes gets them decoded, a chunk at a time.
  /// For one of `nibble_kernels()` they take half a byte.
  PackedWeights(QuantizedWeights weights, const GemmKernel& kernel, LeftType left = LeftType::codes);

  /// Makes `count` columns, from `first` on.
  using MakeBand = FunctionRef<QuantizedWeights(Index first, Index count)>;
  /// For weights with one scaling for each column, and at most `kSafeDepth` deep. Only one band of about
  /// `band_columns` is in memory beside the result, and the first chooses the kernel.
  static PackedWeights in_bands(MakeBand make_band, Index columns, Index band_columns, LeftType left);

  /// The fastest kernel for these weights.
  static const GemmKernel& choose_kernel(const QuantizedWeights& weights, LeftType left);
  /// Whether an integer kernel can take the weights. If not, the left operand must be decoded to floats.
  static bool suits_integer_kernels(const QuantizedWeights& weights);

  const GemmKernel& kernel() const { return *kernel_; }
  Index columns() const { return columns_; }
  Index depth() const { return depth_; }
  /// Of the panels.
  Index bytes() const {
    return nibbles_ ? nibbles_->bytes() : padded_columns_ / kernel_->panel_width * panel_bytes();
  }
  LeftType left_type() const { return left_type_; }  ///< for an integer kernel
  bool has_zero_points() const { return !zero_points_.empty(); }
  /// Null, or what a float kernel's sums are to be multiplied by, for each column.
  const float* column_scales() const { return column_scales_.empty() ? nullptr : column_scales_.data(); }

  /// If not null, it holds the weights and sums their products, and nothing below applies.
  const NibbleWeights* nibbles() const { return nibbles_.get(); }

  Index steps_per_chunk() const { return steps_per_chunk_; }
  /// Integer sums are turned into floats after this many chunks: where the scales change, or before they
  /// could overflow.
  Index chunks_per_sum() const { return chunks_per_sum_; }
  /// For int16 rows: so many chunks are sure to fit in int32.
  Index chunks_per_word_sum() const { return chunks_per_word_sum_; }
  ColumnTerms column_terms(Index sum) const;

  /// From one stored panel to the next. A panel's chunks follow each other.
  Index panel_bytes() const { return round_up(steps_, 2) * step_bytes_; }
  /// A chunk of a panel, as it is stored.
  std::span<const std::byte> stored(Index panel, Index chunk) const;
  /// The chunk as the kernel reads it: in place, or decoded into `buffer`.
  const std::byte* lanes(Index panel, Index chunk, std::byte* buffer) const;
  bool has_remainders() const { return !remainders_.empty(); }
  std::span<const RemainderBundle> remainders(Index sum, Index panel) const;

 private:
  PackedWeights(const GemmKernel& kernel, Index columns, Index depth, Index value_bytes,
                Recycler* recycler = nullptr);

  void make_panel(const MadeWeights& weights, Index panel, float* buffer);
  void choose_sums(const QuantizedWeights& weights, LeftType left);
  // A band is a run of whole panels, or all that are left, from `first_column` on. Bands come in order.
  void add_band(QuantizedWeights band, Index first_column);
  void record_terms(const QuantizedWeights& band, Index first_column);
  void trim(QuantizedWeights& band);
  void choose_word_sums(const QuantizedWeights& band);
  void arrange(const QuantizedWeights& band, Index first_column);

  const GemmKernel* kernel_;
  Index columns_;
  Index depth_;
  Index steps_;
  Index padded_columns_;
  Index value_bytes_;  // as stored: 1 for codes, 2 for bfloat16, 4 for floats
  Index step_bytes_;   // of one panel, as stored
  Index steps_per_chunk_;
  Index chunks_per_sum_;
  Index chunks_per_word_sum_ = 1;
  Index block_ = 0;
  LeftType left_type_ = LeftType::floats;
  std::shared_ptr<std::byte> panels_;  // [panel][step][column][value]; bfloat16 is always in steps of two
  std::vector<float> column_scales_;
  std::shared_ptr<const NibbleWeights> nibbles_;

  // [sum][padded column] for an integer kernel, [block][padded column] for a float one
  std::vector<float> scales_;
  std::vector<std::int32_t> zero_points_;
  std::vector<std::int32_t> sums_;

  std::vector<RemainderBundle> remainders_;
  std::vector<std::size_t> remainder_starts_;  // [sum][panel], and the end
};

}  // namespace bitwright
