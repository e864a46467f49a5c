#include "quantize/stream/answers.h"

#include "base/memory_limit.h"
#include "quantize/stream/pass.h"

namespace bitwright {

Answers::Answers(Graph graph, const Samples& batches, Workspace& workspace) {
  if (memory_limit() == 0 || !batches) {
    engine_.emplace(std::move(graph), workspace.pool);
    return;
  }
  const Pass pass{.stage = "checking",
                  .finish = [&](Index, const TensorMap& outputs) { waiting_.push_back(workspace.spill.keep(outputs)); }};
  run_pass(std::move(graph), batches, pass, workspace);
}

void Answers::run(const Batch& batch, TensorMap& outputs) {
  if (engine_) return engine_->run(batch.arrays, outputs);
  outputs.clear();
  outputs = load_all(waiting_.at(0));
  waiting_.pop_front();
}

}  // namespace bitwright
