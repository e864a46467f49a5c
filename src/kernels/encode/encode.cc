#include "kernels/encode/encode.h"

#include <algorithm>

#include "base/float_mode.h"
#include "base/memory.h"
#include "kernels/encode/row_coder.h"
#include "kernels/vector/vector.h"

namespace bitwright {
namespace {

constexpr Index kTaskValues = Index{1} << 15;
// Rows of a transposed source are gathered this many at a time, which uses whole cache lines of it.
constexpr Index kGatheredRows = 32;

bool is_transposed(const MatrixView& source) { return source.column_stride != 1 && source.row_stride == 1; }

MatrixView rows_of(MatrixView source, Index first, Index rows) {
  const Index element_bytes = source.dtype == DType::f32 ? 4 : 2;
  source.data = static_cast<const std::byte*>(source.data) + first * source.row_stride * element_bytes;
  source.rows = rows;
  return source;
}

// For at most `kGatheredRows` rows. Their columns are widened a few at a time, and transposed in the cache.
void gather_transposed(const MatrixView& source, float* values, Index stride, Isa isa) {
  constexpr Index kColumns = 32;
  alignas(kCacheLine) float pieces[kColumns * kGatheredRows];
  for (Index first = 0; first < source.columns; first += kColumns) {
    const Index columns = std::min(kColumns, source.columns - first);
    chunk_kernels(isa).widen(rows_of(source.transposed(), first, columns), pieces, kGatheredRows);
    vector_kernels(isa).transpose(pieces, kGatheredRows, values + first, stride, columns, source.rows);
  }
}

// `read_row` for every row.
void gather(const MatrixView& source, float* values, Index stride, Isa isa) {
  if (source.column_stride == 1) {
    chunk_kernels(isa).widen(source, values, stride);
  } else if (is_transposed(source)) {
    for (Index row = 0; row < source.rows; row += kGatheredRows) {
      gather_transposed(rows_of(source, row, std::min(kGatheredRows, source.rows - row)),
                        values + row * stride, stride, isa);
    }
  } else {
    for (Index row = 0; row < source.rows; ++row) read_row(source, row, values + row * stride);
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
    task_rows_ =
        round_up(is_transposed(source) ? round_up(wanted, kGatheredRows) : wanted, format.block_rows());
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
    // Long rows start an odd number of cache lines apart, so that they do not crowd into the same sets.
    const Index stride = columns_ < 1024 ? columns_ : round_up(columns_, 16) | 16;
    auto* const values = reinterpret_cast<float*>(buffers_[thread].reserve(rows * stride * sizeof(float)));
    gather(rows_of(source_, first, rows), values, stride, isa_);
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
  const bool turns = !format.hadamard && is_transposed(source);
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
  const FloatScope keeps_denormals;
  check_source(source, target, settings);
  const Format& format = target.format;
  const DType nominal = nominal_type(source, settings);
  MeasuredScale tensor;
  if (format.has_outer_scale() && format.per == Grouping::tensor) {
    tensor.range = range_of_source(pool, format, source, nominal, isa);
    tensor.scale = store_outer_scale(target, 0, tensor.range, settings);
  }
  SourceRows rows(format, source, nominal, pool.threads(), isa);
  pool.run(rows.tasks(), [&](Index task, int thread) {
    rows.coder().encode(rows.read(task, thread), tensor, settings, target);
  });
}

float decode_row(const Encoded& encoded, Index row, float* values, Isa isa) {
  const FloatScope keeps_denormals;
  return RowCoder(encoded.format, isa).decode(encoded, row, values);
}

void decode(ThreadPool& pool, const Encoded& encoded, float* values) {
  const FloatScope keeps_denormals;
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
  const FloatScope keeps_denormals;
  return RowCoder(format, isa).round(x, y, n);
}

float amax_of(ThreadPool& pool, const MatrixView& source) {
  const FloatScope keeps_denormals;
  check_source_type(source);
  return peak_of(range_of_source(pool, find_format("f32"), source, source.dtype, active_isa()));
}

}  // namespace bitwright
