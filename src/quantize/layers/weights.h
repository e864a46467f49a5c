// Quantized weights, each stored once however many layers read it.
#pragma once

#include "formats/encode.h"
#include "ops/packed_matrix.h"
#include "quantize/layers/layers.h"

namespace bitwright {

/// A weight's plain integer codes, with its rows first. They are computed only when they are loaded.
struct QuantizedWeight {
  Constant codes;        ///< in the weight's own shape if that has its rows first, or else [rows, row length]
  Constant scales;       ///< float32 [rows]
  Constant zero_points;  ///< [rows], of the codes' type
  /// The same as one scalar, if all are equal.
  std::optional<Constant> common_zero_point;
};

/// What the accuracy algorithms chose for a weight.
struct ChosenCodes {
  PackedMatrix packed;
  Constant rows;  ///< their values, laid out as by `rows_first`
};

class WeightStore {
 public:
  /// Reads the weight once. `least_scales` is empty, or has a floor for each row. The result is null if the
  /// weight holds NaN, infinity or a mask; it is the same object for weights that come out the same.
  const QuantizedWeight* quantize(const Weight& weight, const Format& format,
                                  std::span<const double> least_scales = {});

  /// The same for a matrix in any format. It is null too if a value would overflow, unless it
  /// `takes_anything`.
  const PackedMatrix* pack(const Constant& matrix, const Format& format, bool takes_anything = false);
  /// The same for codes that are given.
  const PackedMatrix* adopt(const PackedMatrix& packed);

 private:
  struct Entry {
    Constant rows;
    DType element;
    std::int32_t lowest_code;
    std::vector<Scaling> scalings;
    QuantizedWeight quantized;
  };

  struct PackedEntry {
    Constant matrix;
    PackedMatrix packed;
  };

  // By a hash of the elements.
  std::unordered_multimap<std::size_t, Entry> entries_;
  std::unordered_multimap<std::size_t, PackedEntry> packed_entries_;
  std::unordered_multimap<std::size_t, PackedMatrix> adopted_;
};

/// The weight in its own shape if that has its rows first, or else as [rows, row length].
Constant rows_first(const Weight& weight);

/// The weights of a linear layer or a convolution as [outputs, depth], with the channels innermost.
Constant rows_by_tap(const Layer& layer);

/// False if a float32 weight holds NaN, infinity or a mask, or would overflow the format.
bool can_be_packed(const Constant& weight, const Format& format);

}  // namespace bitwright
