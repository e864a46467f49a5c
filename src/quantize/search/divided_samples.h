// The user's data, read once and divided as a Split says.
#pragma once

#include <array>

#include "quantize/plan/split.h"
#include "quantize/stream/spool.h"
#include "quantize/stream/workspace.h"

namespace bitwright {

class DividedSamples {
 public:
  /// `eval`, if there is any, gives the verdict's samples. Those of `calib` for the verdict are then unused.
  DividedSamples(const Data& calib, const std::optional<Data>& eval, const std::vector<ValueInfo>& inputs,
                 const Split& split, const Progress& progress);

  const Spool& batches(Split::Use use) const { return spools_.at(static_cast<std::size_t>(use)); }
  /// A batch may hold several.
  Index sample_count(Split::Use use) const { return sample_counts_.at(static_cast<std::size_t>(use)); }
  /// This must outlive the result. Batches come as they were divided, whatever `Stacks` is asked for.
  Samples stream(Split::Use use) const;

 private:
  std::array<Spool, 3> spools_;
  std::array<Index, 3> sample_counts_{};
};

}  // namespace bitwright
