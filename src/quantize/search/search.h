// Searching for the cheapest plan that meets an accuracy budget. docs/search.md describes the method.
//
//   Search search(model, options, workspace, trials);
//   do {
//     write search.plan(), load the file, and pass its results on the verdict's samples to search.judge
//   } while (!search.accept());
#pragma once

#include "cluster/trials.h"
#include "quantize/algorithms/tuner.h"
#include "quantize/search/divided_samples.h"

namespace bitwright {

/// Throws if the options that concern a search do not fit together. It reads no model and no data.
void check_search_options(const QuantizeOptions& options);

class Search {
 public:
  /// Measures and selects; every rank takes part. Throws BudgetNotMet. The arguments must outlive it.
  Search(const Model& source, const QuantizeOptions& options, Workspace& workspace, Trials& trials);
  ~Search();

  const DividedSamples& samples() const;
  /// The one that a latency is for.
  Batch typical_batch() const;
  /// It has the statistics of the calibration samples, and the algorithms' results so far.
  Tuner& tuner();

  /// The plan to write.
  Plan plan() const;
  /// Takes one batch's outputs, of the float model and of the written file.
  void judge(const TensorMap& reference, const TensorMap& found);
  /// Whether the file met the budget. If not, `plan` is now a safer one; or there is none, and it throws
  /// BudgetNotMet.
  bool accept();

  /// Adds the search's findings and warnings, once a file is accepted.
  void fill(Report& report) const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace bitwright
