#include "quantize/stream/workspace.h"

namespace bitwright {

Samples replayable(Samples once, const Workspace& workspace, std::string stage) {
  constexpr std::size_t kHeldBytes = 8 << 20;
  struct Recording {
    Spill spill;
    std::vector<std::pair<Batch, KeptTensors>> batches = {};
    bool is_complete = false;
  };
  const auto recording = std::make_shared<Recording>(Recording{Spill(kHeldBytes)});
  return [once = std::move(once), stage = std::move(stage), recording, &workspace](
             Stacks stacks, FunctionRef<void(const Batch&)> visit) {
    if (recording->is_complete) {
      Index done = 0;
      for (const auto& [batch, arrays] : recording->batches) {
        visit({load_all(arrays), batch.origin, batch.rows});
        workspace.report(stage, ++done, std::ssize(recording->batches));
      }
      return;
    }
    recording->batches.clear();
    once(stacks, [&](const Batch& batch) {
      recording->batches.emplace_back(Batch{{}, batch.origin, batch.rows},
                                      recording->spill.keep(batch.arrays));
      visit(batch);
    });
    recording->is_complete = true;
  };
}

}  // namespace bitwright
