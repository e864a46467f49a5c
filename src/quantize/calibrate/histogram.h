// Torchao's histogram observer. Its bins move whenever the range grows, so unlike ours (observer.h) it
// depends on how the values are cut into batches, and on their order.
#pragma once

#include <vector>

#include "cluster/bytes.h"
#include "formats/encode.h"

namespace bitwright {

/// The arithmetic is float32 wherever torchao's is, since a near-tie in the search moves the range by a bin.
class HistogramObserver {
 public:
  static constexpr int kBins = 2048;

  /// Takes one batch. Values that are not finite are dropped.
  void add(std::span<const float> values);

  void write(ByteWriter& writer) const;
  static HistogramObserver read(ByteReader& reader);

  bool is_empty() const { return counts_.empty(); }
  std::span<const float> counts() const { return counts_; }
  /// The range to quantize to codes of `bits`. It must not be empty.
  Range range(int bits) const;

 private:
  void widen(Range wider);
  float error(int first, int last, int bits) const;

  Range extremes_;
  std::vector<float> counts_;  // of kBins equal parts of `extremes_`
};

}  // namespace bitwright
