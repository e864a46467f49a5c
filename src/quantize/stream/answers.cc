#include "quantize/stream/answers.h"

#include "base/memory_limit.h"
#include "quantize/stream/messages.h"
#include "quantize/stream/pass.h"

namespace bitwright {

Answers::Answers(Graph graph, const Samples& batches, Workspace& workspace)
    : graph_(std::move(graph)), pool_(workspace.pool) {
  if (batches && runs_ahead(workspace)) run_all(batches, workspace);
}

bool Answers::runs_ahead(const Workspace& workspace) {
  return memory_limit() != 0 || workspace.ranks.size() > 1;
}

void Answers::run_all(const Samples& batches, Workspace& workspace) {
  Ranks& ranks = workspace.ranks;
  Spill spill(0);
  Pass pass{.stage = "checking"};
  pass.takes = [&](Index number, const Batch& /*batch*/) {
    waiting_.emplace_back();
    return ranks.owns(number);
  };
  pass.finish = [&](Index number, const TensorMap& outputs) {
    for (const ValueInfo& output : graph_.outputs)
      waiting_[number].push_back(spill.keep(outputs.at(output.name)));
  };
  run_pass(graph_, batches, pass, workspace);

  for (Index number = 0; number < std::ssize(waiting_); ++number) {
    const Index owner = number % ranks.size();
    if (owner == 0) continue;
    const std::vector<Bytes> all = ranks.gather(ranks.owns(number) ? message_of(waiting_[number]) : Bytes());
    if (ranks.is_first()) waiting_[number] = read_message(all[owner], spill);
    ranks.broadcast({});  // so that rank 0 holds one message at a time
  }
}

void Answers::run(const Batch& batch, TensorMap& outputs) {
  if (waiting_.empty()) {
    if (!engine_) engine_.emplace(graph_, pool_);
    return engine_->run(batch.arrays, outputs);
  }
  outputs.clear();
  for (std::size_t i = 0; i < graph_.outputs.size(); ++i)
    outputs[graph_.outputs[i].name] = waiting_.front()[i].load();
  waiting_.pop_front();
}

}  // namespace bitwright
