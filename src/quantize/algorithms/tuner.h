// All that samples decide about a quantized model: the ranges of activations, and the accuracy algorithms.
//
// Every statistic is of the float model, so what a layer gets does not depend on the formats of the others.
// Statistics and results are kept, so a search may try many plans for the price of one.
#pragma once

#include "quantize/calibrate/calibrate.h"
#include "quantize/plan/algorithm_choices.h"
#include "quantize/stream/workspace.h"

namespace bitwright {

/// Outside a trial, every rank must make the same calls to `gather` and `apply`, which divide their work.
class Tuner {
 public:
  /// `graph` is the float graph that the rules saw. `samples` may be empty if nothing needs data.
  Tuner(Graph graph, Samples samples, Workspace& workspace);
  ~Tuner();

  /// How often `gather` reads the samples for these layers, at most: 0, 1 or 2.
  static int passes(std::span<const Annotation> layers);
  /// The most that the algorithms hold at once for one of these layers: in a pass over the samples, and apart
  /// from one.
  struct Needs {
    std::size_t watching = 0;
    std::size_t rounding = 0;
  };
  Needs needs(std::span<const Annotation> layers) const;

  /// Runs the float model for whatever these layers need that is not known yet. A layer may be listed many
  /// times, with different settings.
  void gather(std::span<const Annotation> layers);

  /// Watching more tensors undoes fusions, which can move a range by a last bit. After this, `gather` and
  /// `apply` give the very file that a new Tuner would, but still reuse the algorithms' work.
  void forget_ranges();

  /// Applies the algorithms to `graph`, which is the float graph or a part of it with the same names, and
  /// brings `annotations` up to date; values that smoothing scales are renamed. What they need must have been
  /// gathered. Pass all three to `convert` next. Turns to float each annotation with no usable range.
  Scalings apply(Graph& graph, Annotations& annotations);

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// For a plan that needs no data: applies its algorithms, if it has any.
void tune_without_data(Graph& graph, Annotations& annotations);

}  // namespace bitwright
