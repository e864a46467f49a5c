#include "quantize/stream/workspace.h"

#include "quantize/stream/spool.h"

namespace bitwright {

Samples replayable(Samples once, const Workspace& workspace, std::string stage) {
  const auto recording = std::make_shared<std::unique_ptr<Spool>>();  // null until it is complete
  return [once = std::move(once), stage = std::move(stage), recording, &workspace](
             Stacks stacks, FunctionRef<void(const Batch&)> visit) {
    if (const Spool* const batches = recording->get()) {
      for (Index i = 0; i < batches->size(); ++i) {
        visit(batches->read(i));
        workspace.report(stage, i + 1, batches->size());
      }
      return;
    }
    auto batches = std::make_unique<Spool>();
    once(stacks, [&](const Batch& batch) {
      batches->add(batch);
      visit(batch);
    });
    *recording = std::move(batches);
  };
}

}  // namespace bitwright
