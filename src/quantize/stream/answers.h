// A model's outputs for one batch after another.
#pragma once

#include "quantize/stream/workspace.h"
#include "runtime/engine.h"

namespace bitwright {

/// Under a memory limit an engine would make its weights again for each batch, and ranks can divide the
/// batches. So in those cases they are all run beforehand (pass.h), and the outputs wait on rank 0's disk.
class Answers {
 public:
  /// Every rank must call it. `batches` may be empty. If not, `run` must be given those very ones, in order.
  Answers(Graph graph, const Samples& batches, Workspace& workspace);
  /// Whether it reads `batches`.
  static bool runs_ahead(const Workspace& workspace);

  void run(const Batch& batch, TensorMap& outputs);

 private:
  void run_all(const Samples& batches, Workspace& workspace);

  Graph graph_;
  ThreadPool& pool_;
  std::optional<Engine> engine_;               // made at the first `run`
  std::deque<std::vector<Constant>> waiting_;  // by batch and output
};

}  // namespace bitwright
