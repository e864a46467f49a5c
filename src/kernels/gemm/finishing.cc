#include "kernels/gemm/finishing.h"

#include <algorithm>

#include "kernels/lines.h"
#include "kernels/prefetch.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/finishing.cc"
#include <hwy/foreach_target.h>

#include "kernels/gemm/byte_dot-inl.h"
#include "kernels/vector/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

// Of the panels that these tiles read.
constexpr int kTileVectors = HWY_TARGET == HWY_AVX3 ? 4 : 2;
constexpr Index kWidth = kTileVectors * kLanes;

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2

constexpr int kTileRows = 6;

using Sum = decltype(Ints::raw);

// What one block's tiles share.
struct Job {
  HWY_INLINE Job(const BlockProduct& operands, const Epilogue& stages, const SumBlock& place)
      : product(operands), epilogue(stages), block(place) {}

  HWY_INLINE void move_to_panel(Index first) {
    first_column = block.first_column + first;
    columns = std::min(kWidth, block.columns - first);
    panel = product.panels + first / kWidth * product.panel_bytes;
    prefetch = reinterpret_cast<std::uintptr_t>(first + kWidth < block.columns ? panel + product.panel_bytes
                                                                               : product.upcoming);
    copy(epilogue.bias, bias);
    copy(block.column_terms.scales, scales);
    copy(block.column_terms.sums, sums);
    copy(epilogue.integer_bias, offsets);
  }

  // Pads the terms to whole vectors, and fetches those of the next panel.
  template <class T>
  HWY_INLINE void copy(const T* terms, T* target) const {
    for_each_vector(columns, [&](Index i, auto count) HWY_ATTR {
      if (terms == nullptr) return store(hn::Zero(hn::ScalableTag<T>()), target + i);
      store(load(terms + first_column + i, count), target + i);
      if (first_column + kWidth + i < block.first_column + block.columns)
        __builtin_prefetch(terms + first_column + kWidth + i);
    });
  }

  // Where the present panel meets a row of the block. Null if the matrix is absent.
  template <class T, class Byte>
  HWY_INLINE T* corner_of(const MatrixOf<Byte>& matrix, Index row) const {
    if (matrix.data == nullptr) return nullptr;
    return reinterpret_cast<T*>(matrix.data) + (block.first_row + row) * matrix.stride + first_column;
  }

  const BlockProduct& product;
  const Epilogue& epilogue;
  const SumBlock& block;

  // The present panel.
  HWY_ALIGN_MAX float bias[kWidth];
  HWY_ALIGN_MAX float scales[kWidth];
  HWY_ALIGN_MAX std::int32_t sums[kWidth];
  HWY_ALIGN_MAX std::int32_t offsets[kWidth];
  Index first_column = 0;
  Index columns = 0;
  const std::byte* panel = nullptr;
  std::uintptr_t prefetch = 0;
  Index prefetch_step = 0;
};

[[gnu::flatten, gnu::noinline]] void activate_in_place(const Activation& activation, float* values,
                                                       Index stride, Index rows, Index columns) {
  with_activation(activation, [&](const auto& f) HWY_ATTR {
    for (Index row = 0; row < rows; ++row, values += stride) {
      for_each_vector(columns, [&](Index i, auto count)
                                   HWY_ATTR { store(f(load(values + i, count)), values + i, count); });
    }
  });
}

// Tiles of one size. The last vector of a row holds `Count` columns. The loops are written out, and lie in
// one over the tiles, as GCC otherwise keeps the sums in memory.
template <int kRows, int kVectors, class Count>
class FinishingTiles {
 public:
  [[gnu::flatten, gnu::noinline]] static void run(Job& job, Index first_row, Index end_row) {
    const Epilogue& epilogue = job.epilogue;
    for (Index row = first_row; row < end_row; row += kRows) {
      const float* const addends = job.corner_of<const float>(epilogue.residual, row);
      auto* const results = job.corner_of<float>(epilogue.output, row);
      if (addends != nullptr) prefetch_tile(addends, epilogue.residual.stride);
      prefetch_tile(results, epilogue.output.stride);
      Sums sums;
      start(job, row, sums);
      multiply(job, row, sums);
      if (addends != nullptr) {
        finish<true>(job, row, sums, addends, results);
      } else {
        finish<false>(job, row, sums, addends, results);
      }
      if (epilogue.activation.kind != Activation::Kind::identity)
        activate_in_place(epilogue.activation, results, epilogue.output.stride, kRows, job.columns);
    }
  }

 private:
  using Sums = Sum[kRows][kVectors];

  // The lines may be far away, or in another core's cache. They arrive while the tile is summed.
  HWY_INLINE static void prefetch_tile(const float* values, Index stride) {
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row, values += stride) {
#pragma GCC unroll 4
      for (Index i = 0; i < kVectors * kLanes; i += kLineFloats) __builtin_prefetch(values + i);
    }
  }

  // The sums start from the integer bias, less what the rows' zero points will add.
  HWY_INLINE static void start(const Job& job, Index first_row, Sums& sums) {
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Ints zero_point = hn::Set(kInts, job.block.row_terms[first_row + row].scaling.zero_point);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        sums[row][v] =
            hn::Sub(load(job.offsets + v * kLanes), hn::Mul(zero_point, load(job.sums + v * kLanes))).raw;
    }
  }

  HWY_INLINE static void multiply(Job& job, Index first_row, Sums& sums) {
    const Index stride = job.product.left_stride;
    const Index prefetch_step = job.prefetch_step;
    const std::byte* left = job.product.left + first_row * stride;
    const auto* right = reinterpret_cast<const std::int32_t*>(job.panel);
    const std::int32_t* const end = right + job.product.steps * kWidth;
    std::uintptr_t prefetch = job.prefetch;
    for (; right != end; right += kWidth, left += kLaneBytes, prefetch += prefetch_step) {
      prefetch_at(prefetch);
      Ints weights[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) weights[v] = load(right + v * kLanes);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        const Ints codes = broadcast_lane(left + row * stride);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) add_dot(sums[row][v], codes, weights[v]);
      }
    }
    job.prefetch = prefetch;
  }

  template <bool kAdds>
  HWY_INLINE static void finish(const Job& job, Index first_row, const Sums& sums, const float* addends,
                                float* results) {
    const Index addends_stride = job.epilogue.residual.stride;
    const Index results_stride = job.epilogue.output.stride;
    const RowTerms* const terms = job.block.row_terms + first_row;
    Count last{};
    if constexpr (!std::is_same_v<Count, Whole>) last = job.columns - (kVectors - 1) * kLanes;
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row, results += results_stride) {
      const Floats row_scale = splat(terms[row].scaling.scale);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Index i = v * kLanes;
        const bool is_last = v == kVectors - 1;
        Floats value = hn::MulAdd(to_floats(Ints{sums[row][v]}), hn::Mul(row_scale, load(job.scales + i)),
                                  load(job.bias + i));
        if constexpr (kAdds) value = hn::Add(value, is_last ? load(addends + i, last) : load(addends + i));
        is_last ? store(value, results + i, last) : store(value, results + i);
      }
      if constexpr (kAdds) addends += addends_stride;
    }
  }
};

template <int kRows, int kVectors, class Count>
HWY_INLINE void run_tile(Job& job, Index first_row, Index rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return run_tile<kRows - 1, kVectors, Count>(job, first_row, rows);
  }
  FinishingTiles<kRows, kVectors, Count>::run(job, first_row, first_row + rows);
}

// A tile of one or two rows would wait on its own sums, so the last two tiles share what is left.
template <int kVectors, class Count>
void run_panel(Job& job) {
  if constexpr (kVectors > 1 && !std::is_same_v<Count, Whole>) {
    if (job.columns <= (kVectors - 1) * kLanes) return run_panel<kVectors - 1, Count>(job);
  }
  const Index rows = job.block.rows;
  const Index whole = std::max<Index>(rows / kTileRows - 1, 0) * kTileRows;
  FinishingTiles<kTileRows, kVectors, Count>::run(job, 0, whole);
  const Index half = rows - whole > kTileRows ? (rows - whole) / 2 : 0;
  run_tile<kTileRows, kVectors, Count>(job, whole, rows - whole - half);
  if (half > 0) run_tile<kTileRows, kVectors, Count>(job, rows - half, half);
}

void multiply_and_finish(const BlockProduct& product, const Epilogue& epilogue, const SumBlock& block) {
  Job job(product, epilogue, block);
  // The next panel is spread over this one's tiles, at most a cache line for each step.
  job.prefetch_step = std::min(ceil_div(kWidth * kLaneBytes, ceil_div(block.rows, kTileRows)), kLine);
  for (Index first = 0; first < block.columns; first += kWidth) {
    job.move_to_panel(first);
    if (job.columns == kWidth) {
      run_panel<kTileVectors, Whole>(job);
    } else {
      run_panel<kTileVectors, Index>(job);
    }
  }
}

constexpr FinishingKernel kFinishing = multiply_and_finish;
#else
constexpr FinishingKernel kFinishing = nullptr;
#endif

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
bitwright::FinishingKernel bitwright::finishing_kernel(const GemmKernel& kernel, const Epilogue& epilogue) {
  const bool is_vnni = kernel.lane == Lane::u8i8x4 && kernel.nibbles == nullptr &&
                       (kernel.isa == Isa::avx512_vnni || kernel.isa == Isa::avx_vnni);
  const bool is_plain = epilogue.output.dtype == DType::f32 && epilogue.residual.dtype == DType::f32 &&
                        !epilogue.gating && epilogue.factor.data == nullptr;
  if (!is_vnni || !is_plain || kernel.panel_width != BITWRIGHT_COPY_FOR(kernel.isa, kWidth)) return nullptr;
  return BITWRIGHT_COPY_FOR(kernel.isa, kFinishing);
}
#endif
