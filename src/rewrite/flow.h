// Following an activation through the small steps between a model's products.
#pragma once

#include <unordered_set>

#include "graph/editor.h"
#include "rewrite/infer_types.h"

namespace bitwright {

/// Kinds of steps that a walk may pass. They are bits.
enum FlowSteps : std::uint8_t {
  kMoves = 1,    ///< copy, pick, join or round elements
  kSums = 2,     ///< Add and Sub
  kScales = 4,   ///< Mul and Div
  kNorms = 8,    ///< normalizations, and the parts of spelled-out ones
  kCurves = 16,  ///< activation functions
  kMixes = 32,   ///< convolutions and pooling
};

/// The longest stretch that we know, Wan's RoPE from the older exporter, has about 40 nodes.
inline constexpr std::size_t kLongestWalk = 128;

/// What a walk found. It looks at a bounded number of nodes, nearest first, so a walk from every node of a
/// graph still takes linear time.
struct Reach {
  std::vector<const Node*> passed;
  std::vector<const Node*> ends;           ///< the nodes that it could not pass
  std::unordered_set<std::string> values;  ///< all that it met, the first included
  bool is_cut_short = false;
};

class Flow {
 public:
  /// The graph must not change meanwhile.
  Flow(Editor& editor, const KnownTypes& types);

  /// Whether the value follows from constants alone, as a dequantized weight does.
  bool is_weight(const std::string& value) const;
  /// A product of an activation, its first input, by one matrix of weights, in any float or quantized form.
  bool is_linear(const Node& node) const;
  bool is_step(const Node& node, unsigned steps) const;

  /// Walks leave out weights, lone numbers, and the inputs that give indices or sizes.
  Reach upstream(const std::string& value, unsigned steps, std::size_t most_nodes = kLongestWalk) const;
  Reach downstream(const std::string& value, unsigned steps, std::size_t most_nodes = kLongestWalk) const;

  /// Goes upstream while each step, or linear layer, has just one activation to read.
  std::string origin(std::string value, unsigned steps) const;

  /// The activations that the elements of a step's result come from.
  std::vector<std::string> sources(const Node& node) const;

 private:
  const Editor& editor_;
  const KnownTypes& types_;
  std::unordered_set<std::string> computed_weights_;
  std::unordered_set<const Node*> pair_rotations_;
};

/// How many values `pair_rotation` turns at once.
inline constexpr Index kRotationTile = 32;

/// The matrix that turns each pair of neighbours (a, b) in a row into (-b, a).
Constant pair_rotation();
/// Whether the node is a MatMul by that matrix.
bool rotates_pairs(const Editor& editor, const Node& node);

}  // namespace bitwright
