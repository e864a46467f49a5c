// Choosing the range of an activation from a stream of samples.
#pragma once

#include <array>
#include <map>

#include "cluster/bytes.h"
#include "formats/encode.h"
#include "quantize/plan/observer_kind.h"

namespace bitwright {

/// A summary of float32 values in bounded memory: their extremes, and integer counts in fixed bins. A value's
/// bin is its sign, its exponent and the first 6 bits of its fraction, so a bin is at most 1/64 of its values
/// wide. The bins never move, so neither the order of the values nor their batching can change the summary.
class Observer {
 public:
  /// Without `keeps_counts`, only the extremes are kept, which is all that min/max needs.
  explicit Observer(bool keeps_counts = true) : keeps_counts_(keeps_counts) {}

  void add(std::span<const float> values);
  void merge(const Observer& other);

  void write(ByteWriter& writer) const;
  static Observer read(ByteReader& reader);

  bool keeps_counts() const { return keeps_counts_; }
  bool is_empty() const { return least_key_ > greatest_key_; }
  /// An end is NaN or infinite if such a value was seen.
  Range extremes() const;
  /// The range to quantize to `format`. The extremes must be finite.
  Range range(const ObserverKind& kind, const Format& format) const;

 private:
  static constexpr int kFractionBits = 6;
  using Octave = std::array<std::uint64_t, 1 << kFractionBits>;
  class Distribution;

  void count(std::span<const float> values);

  bool keeps_counts_;
  // Integers that sort as the floats do, with NaNs beyond the infinities.
  std::int32_t least_key_ = INT32_MAX;
  std::int32_t greatest_key_ = INT32_MIN;
  std::map<std::uint32_t, Octave> octaves_;  // by sign and exponent
};

}  // namespace bitwright
