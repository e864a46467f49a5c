#include "kernels/encode/encode.h"

#include "formats/steps.h"

namespace bitwright {

Encoded encode(ThreadPool& pool, const Format& format, const MatrixView& source,
               const EncodeSettings& settings) {
  Encoded encoded = allocate_encoded(format, source.rows, source.columns);
  encode_into(pool, source, encoded, settings);
  return encoded;
}

void encode_into(ThreadPool& /*pool*/, const MatrixView& source, Encoded& target,
                 const EncodeSettings& settings, Isa /*isa*/) {
  reference::encode_into(source, target, settings);
}

float decode_row(const Encoded& encoded, Index row, float* values, Isa /*isa*/) {
  return reference::decode_row(encoded, row, values);
}

void decode(ThreadPool& pool, const Encoded& encoded, float* values) {
  pool.run_ranges(encoded.rows, 16, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      float* const out = values + row * encoded.columns;
      const float scale = decode_row(encoded, row, out);
      if (!encoded.format.has_outer_scale()) continue;
      for (Index i = 0; i < encoded.columns; ++i) out[i] *= scale;
    }
  });
}

float round_row(const Format& format, const float* x, float* y, Index n, Isa /*isa*/) {
  return reference::round_row(format, x, y, n);
}

float amax_of(ThreadPool& /*pool*/, const MatrixView& source) {
  std::vector<float> values(source.columns);
  Range range;
  for (Index row = 0; row < source.rows; ++row) {
    read_row(source, row, values.data());
    range = merge_ranges(range, range_of(values));
  }
  return peak_of(range);
}

}  // namespace bitwright
