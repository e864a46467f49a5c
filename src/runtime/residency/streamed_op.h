// The two ways in which a lowered graph gets its weights. Both give nodes their operators ready-made (see
// `give_op`), so `Program` and `Execution` are the same with a limit and without.
#pragma once

#include "runtime/residency/residency.h"

namespace bitwright {

/// Stands in for the operator of a step whose weights come and go. It has no inputs for the bound constants.
class StreamedOp final : public Op {
 public:
  StreamedOp(Residency& residency, StepWeights& step) : residency_(residency), step_(step) {}

  Prepared prepare(Inputs& in) const override;
  const StepWeights& weights() const { return step_; }

 private:
  struct Use;

  Prepared prepare_table(Inputs& in, const std::shared_ptr<Use>& use) const;
  void run(const std::shared_ptr<Use>& use, const Call& call,
           const std::shared_ptr<LoadedStep>& loaded) const;

  Residency& residency_;
  StepWeights& step_;
};

/// Hands every large weight, in subgraphs too, to `residency`, and loads none.
void stream_weights(Graph& graph, Residency& residency);

/// All of a graph's weights, loaded and packed on every thread of a pool. Keep it until the program is made.
struct PreloadedWeights {
  PreloadedWeights(Graph& graph, ThreadPool& pool);

  std::vector<Tensor> constants;
  std::int64_t count = 0;  ///< of layers and large constants
};

}  // namespace bitwright
