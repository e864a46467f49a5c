// How a search divides its samples, which a plan's [split] table records.
#pragma once

#include "formats/options.h"

namespace bitwright {

/// Of each group of consecutive batches, so many go to each use. Which ones is shuffled from group to group,
/// so that data with a period of its own still reaches every use. A batch's use follows from its number
/// alone, so a stream of unknown length can be divided.
struct Split {
  enum class Use : std::uint8_t { calibration, selection, verdict };

  Index calibration = 1;
  Index selection = 0;
  Index verdict = 0;

  Index group() const { return calibration + selection + verdict; }
  Use use_of(Index batch) const;
};

/// Throws for an unknown key or a bad value.
Split make_split(const Options& options);

}  // namespace bitwright
