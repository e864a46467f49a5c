#include "kernels/encode/encode.h"

#include <algorithm>

#include "base/memory.h"
#include "kernels/encode/row_coder.h"
#include "kernels/vector/vector.h"

namespace bitwright {
namespace {

constexpr Index kTaskValues = Index{1} << 15;
// Rows of a transposed source are gathered this many at a time, which uses whole cache lines of it.
constexpr Index kGatheredRows = 32;

void widen(const MatrixView& source, Index place, float* values, Index n) {
  if (source.dtype == DType::f32) {
    std::copy_n(static_cast<const float*>(source.data) + place, n, values);
  } else {
    const auto convert = source.dtype == DType::bf16 ? decode_bfloat16 : decode_float16;
    convert(static_cast<const std::uint16_t*>(source.data) + place, values, n);
  }
}

// For a source whose columns are runs in memory. Short pieces of them are widened, then transposed.
void gather_transposed(const MatrixView& source, Index first_row, Index rows, float* values, Index stride,
                       Isa isa) {
  constexpr Index kColumns = 16;
  alignas(kCacheLine) float pieces[kColumns * kGatheredRows];
  const Index element_bytes = source.dtype == DType::f32 ? 4 : 2;
  for (Index first = 0; first < source.columns; first += kColumns) {
    const Index columns = std::min(kColumns, source.columns - first);
    for (Index i = 0; i < columns; ++i) {
      const Index place = (first + i) * source.column_stride + first_row;
      // No prefetcher follows steps of a whole row.
      const auto* const ahead = static_cast<const std::byte*>(source.data) +
                                (place + kColumns * source.column_stride) * element_bytes;
      for (Index byte = 0; byte <= rows * element_bytes; byte += kCacheLine)
        __builtin_prefetch(ahead + byte, 0, 2);
      widen(source, place, pieces + i * kGatheredRows, rows);
    }
    vector_kernels(isa).transpose(pieces, kGatheredRows, values + first, stride, columns, rows);
  }
}

// Cuts a source into tasks of whole bands, and gives each its rows as prepared float32.
class SourceRows {
 public:
  SourceRows(const Format& format, const MatrixView& source, DType nominal, int threads, Isa isa)
      : coder_(format, isa),
        source_(source),
        nominal_(nominal),
        isa_(isa),
        columns_(encoded_columns(format, source.columns)),
        buffers_(threads) {
    const Index wanted = ceil_div(kTaskValues, std::max<Index>(columns_, 1));
    task_rows_ = round_up(is_transposed() ? round_up(wanted, kGatheredRows) : wanted, format.block_rows());
  }

  const RowCoder& coder() const { return coder_; }
  Index tasks() const { return ceil_div(source_.rows, task_rows_); }

  /// The rows last until the thread's next call.
  Band read(Index task, int thread) {
    const Index first = task * task_rows_;
    const Index rows = std::min(task_rows_, source_.rows - first);
    if (source_.dtype == DType::f32 && source_.column_stride == 1 && !coder_.prepares()) {
      return {static_cast<const float*>(source_.data) + first * source_.row_stride, source_.row_stride, first,
              rows};
    }
    const Index stride =
        round_up(columns_, 16) | 16;  // an odd number of lines, so that rows share no cache set
    auto* const values = reinterpret_cast<float*>(buffers_[thread].reserve(rows * stride * sizeof(float)));
    gather(first, rows, values, stride);
    for (Index i = 0; i < rows; ++i) coder_.prepare(nominal_, values + i * stride, source_.columns);
    return {values, stride, first, rows};
  }

  Range range(ThreadPool& pool) {
    std::vector<Range> ranges(tasks());
    pool.run(tasks(), [&](Index backwards, int thread) {
      const Index task = tasks() - 1 - backwards;  // so that the next pass starts with what is in the cache
      const Band band = read(task, thread);
      if (band.stride == columns_) {
        ranges[task] = coder_.range(band.values, band.rows * columns_);
        return;
      }
      for (Index i = 0; i < band.rows; ++i) {
        ranges[task] = merge_ranges(ranges[task], coder_.range(band.values + i * band.stride, columns_));
      }
    });
    Range whole;
    for (const Range each : ranges) whole = merge_ranges(whole, each);
    return whole;
  }

 private:
  bool is_transposed() const { return source_.column_stride != 1 && source_.row_stride == 1; }

  void gather(Index first, Index rows, float* values, Index stride) const {
    for (Index i = 0; i < rows; i += is_transposed() ? kGatheredRows : 1) {
      if (is_transposed()) {
        gather_transposed(source_, first + i, std::min(kGatheredRows, rows - i), values + i * stride, stride,
                          isa_);
      } else if (source_.column_stride == 1) {
        widen(source_, (first + i) * source_.row_stride, values + i * stride, source_.columns);
      } else {
        read_row(source_, first + i, values + i * stride);
      }
    }
  }

  RowCoder coder_;
  MatrixView source_;
  DType nominal_;
  Isa isa_;
  Index columns_;
  Index task_rows_;
  std::vector<Buffer> buffers_;  // for each thread
};

// Unless the values are rotated their order does not matter, so they are read as they lie.
Range range_of_source(ThreadPool& pool, const Format& format, const MatrixView& source, DType nominal,
                      Isa isa) {
  const bool turns = !format.hadamard && source.column_stride != 1 && source.row_stride == 1;
  return SourceRows(format, turns ? source.transposed() : source, nominal, pool.threads(), isa).range(pool);
}

}  // namespace

Encoded encode(ThreadPool& pool, const Format& format, const MatrixView& source,
               const EncodeSettings& settings) {
  Encoded encoded = allocate_encoded(format, source.rows, source.columns);
  encode_into(pool, source, encoded, settings);
  return encoded;
}

void encode_into(ThreadPool& pool, const MatrixView& source, Encoded& target, const EncodeSettings& settings,
                 Isa isa) {
  check_source(source, target, settings);
  const Format& format = target.format;
  const DType nominal = nominal_type(source, settings);
  const bool scales_tensor = format.has_outer_scale() && format.per == Grouping::tensor;
  const bool scales_rows = format.has_outer_scale() && format.per == Grouping::row;
  const Range tensor_range = scales_tensor ? range_of_source(pool, format, source, nominal, isa) : Range{};
  const GroupScale tensor_scale =
      scales_tensor ? store_outer_scale(target, 0, tensor_range, settings) : GroupScale{};

  SourceRows rows(format, source, nominal, pool.threads(), isa);
  pool.run(rows.tasks(), [&](Index task, int thread) {
    const Band all = rows.read(task, thread);
    for (Index i = 0; i < all.rows; i += format.block_rows()) {
      const Band band{all.values + i * all.stride, all.stride, all.first_row + i,
                      std::min(format.block_rows(), all.rows - i)};
      const Range range = scales_rows ? rows.coder().range(band.values, target.columns) : tensor_range;
      const GroupScale outer =
          scales_rows ? store_outer_scale(target, band.first_row, range, settings) : tensor_scale;
      rows.coder().encode(band, outer, range, settings.draw, target);
    }
  });
}

float decode_row(const Encoded& encoded, Index row, float* values, Isa isa) {
  return RowCoder(encoded.format, isa).decode(encoded, row, values);
}

void decode(ThreadPool& pool, const Encoded& encoded, float* values) {
  const RowCoder coder(encoded.format, active_isa());
  const Index columns = encoded.columns;
  pool.run_ranges(encoded.rows, ceil_div(kTaskValues, std::max<Index>(columns, 1)),
                  [&](Index begin, Index end) {
                    for (Index row = begin; row < end; ++row) {
                      float* const out = values + row * columns;
                      const float scale = coder.decode(encoded, row, out);
                      if (encoded.format.has_outer_scale())
                        vector_kernels().combine(Operation::multiply, out, 1, &scale, 0, out, columns);
                    }
                  });
}

float round_row(const Format& format, const float* x, float* y, Index n, Isa isa) {
  return RowCoder(format, isa).round(x, y, n);
}

float amax_of(ThreadPool& pool, const MatrixView& source) {
  check_source_type(source);
  return peak_of(range_of_source(pool, find_format("f32"), source, source.dtype, active_isa()));
}

}  // namespace bitwright
