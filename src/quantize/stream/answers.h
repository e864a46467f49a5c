// A model's outputs for one batch after another.
#pragma once

#include "quantize/stream/workspace.h"
#include "runtime/engine.h"

namespace bitwright {

/// Under a memory limit, an engine would make its weights again for each batch. So if the batches are known
/// beforehand, they are all run at once (pass.h), and the outputs wait in the spill.
class Answers {
 public:
  /// `batches` may be empty. If not, `run` must be given those very ones, in order.
  Answers(Graph graph, const Samples& batches, Workspace& workspace);

  void run(const Batch& batch, TensorMap& outputs);

 private:
  std::optional<Engine> engine_;
  std::deque<KeptTensors> waiting_;
};

}  // namespace bitwright
