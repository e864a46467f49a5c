// Running all the samples through a model, which need not fit in memory.
//
// The graph is lowered whole, and only then cut into stretches, so every step and every bit is the same
// wherever the cuts fall. All samples pass through one stretch before the next is loaded, and the values that
// cross a cut wait in the spill. Each weight is thus read once. A model that fits is one stretch.
#pragma once

#include "graph/graph.h"
#include "quantize/stream/workspace.h"

namespace bitwright {

/// Batches are numbered from 0, in their order. Any of the callbacks may be empty.
struct Pass {
  std::string stage;
  Stacks stacks = Stacks::split;
  /// Asked of every batch in turn.
  std::function<bool(Index batch, const Batch&)> takes = {};

  /// See `watch` in runtime/execute/program.h.
  std::function<void(Index batch, const std::string& label, const Tensor&)> watch = {};
  /// The memory that watching a label takes, until `end_watch` is told that all batches have passed it.
  std::function<std::size_t(const std::string& label)> watch_bytes = {};
  std::function<void(const std::string& label)> end_watch = {};

  /// Told, in order, of each batch that has reached the model's end.
  std::function<void(Index batch, const TensorMap& outputs)> finish = {};
};

/// Reads `samples` once. Errors name the batch.
void run_pass(Graph graph, const Samples& samples, const Pass& pass, Workspace& workspace);

/// About the most memory that a pass needs at once, for its largest step and the values of this batch.
std::size_t least_pass_bytes(Graph graph, const TensorMap& batch);

}  // namespace bitwright
