// The statistics of every layer's input, gathered when they are first wanted and then kept.
#pragma once

#include "quantize/algorithms/statistics.h"
#include "quantize/annotate.h"
#include "quantize/stream/shared_results.h"

namespace bitwright {

/// Float sums depend on their order, so ranks divide the tensors, and each runs all the samples.
class LayerInputs {
 public:
  struct Input {
    LayerInputView view;
    std::vector<Layer> readers;
  };

  /// Both must outlive it.
  LayerInputs(const Graph& graph, Workspace& workspace);

  /// Throws unless the layer is a linear layer or a convolution of the graph.
  const Input& of(const Layer& layer) const;

  /// Every rank must call it.
  void gather(std::span<const Annotation> layers, const Samples& samples, Stacks stacks);

  /// False if the samples never reached the layer, or gave it NaN or infinity.
  bool has_statistics(const LayerInputView& view) const;
  InputStatistics statistics(const LayerInputView& view) const;
  /// As `InputSums::products`, if some layer with GPTQ has the view, and there are statistics.
  Constant products(const LayerInputView& view) const;

 private:
  struct Job;

  std::vector<Job> missing_jobs(std::span<const Annotation> layers);
  Graph watched_graph() const;
  void run(std::vector<Job>& jobs, const Samples& samples, Stacks stacks);

  const Graph& graph_;
  Workspace& workspace_;
  std::map<std::string, Input> inputs_;                         // by the view's key
  std::unordered_map<std::string, const Input*> by_first_node_;
  SharedResults results_;
};

}  // namespace bitwright
