// What every part of a search works on.
#pragma once

#include "quantize/algorithms/tuner.h"
#include "quantize/cost/costs.h"
#include "quantize/search/criteria.h"
#include "quantize/search/rounds.h"
#include "quantize/stream/spool.h"
#include "runtime/engine.h"

namespace bitwright {

/// The selection samples, and the float model's results for them.
class SelectionSamples {
 public:
  /// All must outlive it.
  SelectionSamples(const Graph& graph, const Spool& samples, ThreadPool& pool)
      : graph_(graph), samples_(samples), pool_(pool) {}

  Index size() const { return samples_.size(); }
  Batch batch(Index i) const { return samples_.read(i); }
  /// Of the first few, the one of middle size.
  Batch typical() const;

  /// Runs the float model on as many of the first `count` as it has not yet seen.
  void prepare(Index count, const Rounds& rounds);
  /// Of a batch that was prepared.
  TensorMap reference(Index i) const { return references_.read(i).arrays; }
  /// From now on, only these outputs are kept.
  void keep_only(std::vector<std::string> outputs) { kept_ = std::move(outputs); }

 private:
  const Graph& graph_;
  const Spool& samples_;
  ThreadPool& pool_;
  Spool references_;
  std::optional<std::vector<std::string>> kept_;
};

struct SearchJob {
  const Model& source;
  const Target& target;
  const Menu& menu;
  const Costs& costs;
  const std::vector<Criterion>& criteria;
  SelectionSamples& samples;
  Index calibration_batches;
  Index verdict_batches;
  Tuner& tuner;
  ThreadPool& pool;
  Rounds& rounds;

  /// Quantizes the float graph, or a part of it, as if it had been written and loaded again.
  std::unique_ptr<const Engine> quantized_engine(Graph graph, Annotations annotations) const;
  /// The outputs that some criterion watches.
  std::vector<std::string> watched_outputs() const;
};

/// Of the layer's weights, with their blocks' scales.
double stored_bytes(const Annotation& annotation);

/// How many times slower than float the layer runs here.
double slowdown(const Annotation& annotation);

}  // namespace bitwright
