// A search is a sequence of rounds of independent trials. How much it tries is decided by counting work, in
// multiply-adds, and never by a clock, so every machine and every number of ranks comes to the same plan.
#pragma once

#include "base/shape.h"
#include "bitwright/quantize.h"
#include "cluster/trials.h"

namespace bitwright {

/// What one part of a search may spend on more than it must have: a few seconds of one core.
inline constexpr double kSpareWork = 2e11;
/// Of reading, rounding and packing one weight.
inline constexpr double kWorkPerWeight = 600;

/// Runs rounds, and reports the share of the whole search that is done, as the stage "searching".
class Rounds {
 public:
  Rounds(Trials& trials, Progress progress) : trials_(trials), progress_(std::move(progress)) {}

  Trials& trials() const { return trials_; }
  double spent() const { return spent_; }

  /// Says how much work is likely to be left.
  void expect(double work) { expected_ = spent_ + work; }

  /// One trial for each entry of `works`.
  std::vector<Bytes> run(std::string_view stage, const std::vector<double>& works, Trials::Run trial);

  /// Says that the search is over.
  void finish();

  /// For long loops. It throws if the job was cancelled.
  void tick() const;

 private:
  Trials& trials_;
  Progress progress_;
  double spent_ = 0;
  double expected_ = 0;
  Index shown_ = 0;  // in thousandths; it never falls
};

}  // namespace bitwright
