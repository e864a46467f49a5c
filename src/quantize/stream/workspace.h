// What the passes over a model's samples work with.
#pragma once

#include "base/thread_pool.h"
#include "bitwright/quantize.h"
#include "cluster/ranks.h"
#include "quantize/stream/spill.h"

namespace bitwright {

/// Visits the batches, cut as `Stacks` says, in the same order each time and on every rank.
using Samples = std::function<void(Stacks, FunctionRef<void(const Batch&)>)>;

struct Workspace {
  ThreadPool& pool;
  Ranks& ranks;
  Spill spill = Spill();
  Progress progress = {};

  void report(std::string_view stage, Index done, Index total) const {
    ranks.check();
    if (progress) progress(stage, done, total);
  }
};

/// Reads `once` at the first call only. Later calls repeat those batches, however they ask for them to be
/// cut. They wait on the disk. Repeats report their progress under `stage`.
Samples replayable(Samples once, const Workspace& workspace, std::string stage = "calibrating");

}  // namespace bitwright
