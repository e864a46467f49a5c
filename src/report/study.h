// Measuring models against one reference, layer by layer, on a few samples.
#pragma once

#include "bitwright/quantize.h"
#include "report/regions.h"
#include "runtime/engine.h"

namespace bitwright {

/// What could not be measured is absent.
struct LayerFigures {
  std::optional<Footprint> footprint;
  std::optional<double> seconds;  ///< with what was fused into it
  std::optional<Accuracy> own;    ///< at its result, when every layer before it gives the reference's
  std::optional<Accuracy> total;  ///< at its result, with the error of those before it
};

struct ModelFigures {
  std::string name;
  std::uint64_t bytes = 0;
  double seconds = 0;  ///< for the first batch
  std::vector<Accuracy> outputs;
  std::vector<LayerFigures> layers;  ///< in the order of the study's
};

class Study {
 public:
  /// `reference` is the loaded graph of the file `path`, in which `layers` were found. Its results are kept
  /// for as many of `batches` as fit in memory. `on_run` is called before each run, and may throw to cancel.
  Study(const std::filesystem::path& path, Graph reference, std::vector<Layer> layers,
        std::vector<Batch> batches, ThreadPool& pool, std::function<void()> on_run);

  const std::vector<Layer>& layers() const { return layers_; }
  const ModelFigures& reference_figures() const { return reference_figures_; }
  /// How many samples the figures rest on.
  Index samples() const;

  /// These fill in `figures` for a loaded graph, and throw if it does not run.
  void add_footprints(const std::filesystem::path& path, const Graph& graph, ModelFigures& figures) const;
  void add_outputs_and_times(const Graph& graph, ModelFigures& figures) const;
  void add_own_errors(const Graph& graph, ModelFigures& figures) const;
  void add_total_errors(const Graph& graph, ModelFigures& figures) const;

  /// Runs the reference, or else `graph`, on each batch and shows `values` to `watcher`.
  void watch_values(const Graph* graph, const std::unordered_set<std::string>& values,
                    const Watcher& watcher) const;

 private:
  struct Sample {
    Batch batch;
    TensorMap outputs;
    std::unordered_map<std::string, std::vector<Tensor>> results;  // a layer in a loop has one each turn
  };

  std::unordered_set<std::string> layer_results() const;
  void keep_results(std::vector<Batch> batches);
  void run(const Engine& engine, const TensorMap& inputs, TensorMap& outputs, const Watcher* watcher) const;
  void add_times(const Engine& engine, ModelFigures& figures) const;
  Graph named_by_layer(const Graph& graph) const;
  void add_errors(Graph graph, std::optional<Accuracy> LayerFigures::* field, ModelFigures& figures) const;

  Graph reference_;
  std::vector<Layer> layers_;
  ThreadPool& pool_;
  std::function<void()> on_run_;
  std::vector<Sample> samples_;
  ModelFigures reference_figures_;
};

}  // namespace bitwright
