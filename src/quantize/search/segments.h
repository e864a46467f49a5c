// The float model cut before and after every layer, so that a run can start anywhere, and any layer can be
// swapped for a quantized one, without packing the other weights again.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "quantize/layers/layers.h"
#include "runtime/engine.h"

namespace bitwright {

/// A run's state between two segments is a TensorMap of the values that are still to be read.
class Segments {
 public:
  /// Segments from `begin` up to, but without, `end`.
  struct Span {
    std::size_t begin = 0;
    std::size_t end = 0;
  };

  /// Of the graph's outputs, only those `wanted` are kept. `graph` and `pool` must outlive it.
  Segments(const Graph& graph, const std::vector<Layer>& layers, const std::vector<std::string>& wanted,
           ThreadPool& pool);

  std::size_t size() const { return members_.size(); }
  /// Usually one segment that holds nothing else. For a layer in a subgraph, it is the whole If or Loop.
  Span span_of(std::size_t layer) const { return spans_[layer]; }

  /// The span as a graph of its own, with the same names. `state` is one that it could run on.
  Graph cut(Span span, const TensorMap& state) const;

  /// The state before the first segment.
  TensorMap start(TensorMap inputs) const;
  /// Moves `state` from the span's beginning to its end.
  void run(Span span, TensorMap& state);
  /// The same, with an engine made from `cut` in the segments' place.
  void run_instead(const Engine& engine, Span span, TensorMap& state) const;

  /// Frees the segments' packed weights, until they are next run.
  void release() { std::ranges::fill(engines_, nullptr); }

 private:
  void schedule(const std::vector<Layer>& layers);
  void add_segments_for(const std::vector<std::size_t>& own);
  void add_segment(const std::vector<std::size_t>& nodes);
  ValueInfo describe_input(const std::string& name, const Tensor& value) const;
  bool is_read_from(std::size_t segment, const std::string& value) const;

  const Graph& graph_;
  ThreadPool& pool_;
  KnownTypes types_;
  std::vector<std::string> wanted_;
  std::vector<std::vector<std::size_t>> sources_;       // by node: the nodes whose results it reads
  std::vector<std::optional<std::size_t>> segment_of_;  // by node
  std::vector<std::vector<std::size_t>> members_;       // by segment, in the graph's order
  std::vector<Span> spans_;
  std::unordered_map<std::string, std::size_t> last_read_;  // a wanted output is read by segment `size()`
  std::vector<std::unique_ptr<Engine>> engines_;            // made at first use
};

}  // namespace bitwright
