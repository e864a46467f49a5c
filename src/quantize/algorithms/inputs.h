// The statistics of every layer's input, gathered when they are first wanted and then kept.
#pragma once

#include "quantize/algorithms/means.h"
#include "quantize/plan/annotate.h"
#include "quantize/stream/shared_results.h"

namespace bitwright {

/// Ranks divide the samples for the means. The other statistics are float sums, which depend on their order,
/// so for those they divide the tensors, and each runs all the samples.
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
  bool has_evidence(const LayerInputView& view, const Algorithms& algorithms) const;
  /// For each column, if some layer with bias correction has the view.
  Tensor means(const LayerInputView& view) const;
  InputStatistics statistics(const LayerInputView& view) const;
  /// As `InputSums::products`, if some layer with GPTQ has the view, and there are statistics.
  Constant products(const LayerInputView& view) const;

 private:
  struct Job;

  using Means = std::multimap<std::string, std::pair<std::string, InputMeans>>;  // by value, with their keys

  std::vector<Job> missing_jobs(std::span<const Annotation> layers);
  Means missing_means(std::span<const Annotation> layers);
  void merge(Means& means);
  Graph watched_graph() const;
  void run(std::vector<Job>& jobs, Means& means, const Samples& samples, Stacks stacks);

  const Graph& graph_;
  Workspace& workspace_;
  std::map<std::string, Input> inputs_;  // by the view's key
  std::unordered_map<std::string, const Input*> by_first_node_;
  SharedResults results_;
};

}  // namespace bitwright
