#include "quantize/plan/split.h"

#include <numeric>

namespace bitwright {

// Saved plans rely on this very shuffle. The first batch always calibrates.
Split::Use Split::use_of(Index batch) const {
  std::vector<Index> places(group());
  std::iota(places.begin(), places.end(), 0);
  auto state = static_cast<std::uint64_t>(batch / group());
  const Index first_moved = batch < group() ? 1 : 0;
  for (Index i = group() - 1; i > first_moved; --i) {
    state = (state ^ (state >> 29)) * 0x9E3779B97F4A7C15 + 1;
    std::swap(places[i], places[first_moved + static_cast<Index>(state >> 33) % (i + 1 - first_moved)]);
  }
  const Index place = places[batch % group()];
  if (place < calibration) return Use::calibration;
  return place < calibration + selection ? Use::selection : Use::verdict;
}

Split make_split(const Options& options) {
  constexpr Index kLargestPart = 1000;
  const OptionReader reader(options, {"calibration", "selection", "verdict"});
  return {reader.integer("calibration", 1, kLargestPart).value_or(1),
          reader.integer("selection", 0, kLargestPart).value_or(0),
          reader.integer("verdict", 0, kLargestPart).value_or(0)};
}

}  // namespace bitwright
