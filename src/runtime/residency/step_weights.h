// The weights of one step, as something that can be made, dropped and made again.
//
// An operator packs its weights in its constructor, so evicting them is destroying the operator, and loading
// them is constructing it from its node. No operator needs to know.
#pragma once

#include <mutex>

#include "base/file.h"
#include "ops/op.h"

namespace bitwright {

/// Below this, weights stay in memory, as dropping them would hardly free a page.
inline constexpr std::size_t kLeastEvictedBytes = 1 << 14;

inline std::size_t constant_bytes(const Constant& constant) {
  return byte_size(constant.dtype(), constant.size());
}

/// Whether the node's operator may hold weights of its own, as a layer does.
bool packs_weights(const Node& node);

/// A large constant that a step reads as an input.
struct BoundConstant {
  std::size_t input;
  Constant constant;
  std::size_t readers = 1;  ///< steps that share it
};

/// What a step's weights take.
struct StepFootprint {
  std::uint64_t held = 0;  ///< once they are made
  std::uint64_t peak = 0;  ///< while they are made
};

/// A step with its weights in memory. Holding the pointer keeps them there.
class LoadedStep {
 public:
  /// The operator, prepared for one execution. It refers to the weights, so it goes when they do.
  struct Binding {
    const LoadedStep* step = nullptr;
    std::vector<const Tensor*> inputs;
    std::any state;
    Prepared prepared;
    std::vector<std::size_t> values_used;
    std::weak_ptr<const void> user;
  };

  LoadedStep(const Node& node, const std::vector<BoundConstant>& constants);

  /// `inputs` omits the bound constants. The result is kept for as long as `user` lives.
  std::shared_ptr<Binding> bind(const std::shared_ptr<const void>& user,
                                std::span<const Tensor* const> inputs, const RunContext& context);

 private:
  std::unique_ptr<Op> op_;
  std::vector<std::pair<std::size_t, Tensor>> constants_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Binding>> bindings_;
};

struct StepWeights {
  StepWeights(Node step, std::vector<BoundConstant> bound, int in_graph);

  Node node;
  std::vector<BoundConstant> constants;
  int graph;  ///< 0 for the main graph, and a number of its own for each subgraph
  /// Equal for steps that take the same memory and give the same shapes, so that one is measured for all.
  std::string kind;
  std::uint64_t stored_bytes = 0;  ///< before packing; 0 if that is not known
  /// For a table of embeddings: an operator that reads only the rows that it is asked for.
  std::unique_ptr<Op> by_rows;

  // Residency keeps the rest.
  std::size_t position = 0;  ///< in the order of execution
  StepFootprint footprint;
  std::shared_ptr<LoadedStep> loaded;
  std::mutex loading;
  std::optional<ReadLog> reads;  ///< set by its first loading
};

}  // namespace bitwright
