// The patterns that a plan can name, and the layers that they find. A layer only points at a graph's parts:
// which tensors are its inputs, weights, bias and result. What happens to them is the plan's business.
#pragma once

#include <unordered_set>

#include "graph/editor.h"
#include "graph/row_layout.h"
#include "rewrite/attention_match.h"

namespace bitwright {

/// A node is known by its first result, whose name is unique in the whole tree of graphs.
const std::string& node_id(const Node& node);

/// A value, as one node reads it.
struct Edge {
  std::string node;
  std::size_t input = 0;
  std::string value;
};

struct ChosenCodes;

struct Weight {
  Edge edge;
  Constant constant;
  RowLayout layout;
  std::shared_ptr<const ChosenCodes> chosen = nullptr;  ///< by an algorithm, in place of plain rounding
};

struct Layer {
  /// What can compute on the codes of its weight. With `none`, they are turned back into float.
  enum class Kernel : std::uint8_t { none, linear, conv, lookup };

  std::string name;                  ///< the PyTorch module path, where the file allows
  std::string role;                  ///< one of kRoleNames, or empty
  std::vector<std::string> aliases;  ///< all that a rule's glob is tried on
  std::vector<std::string> nodes;    ///< in order; the first is the one that computes
  std::vector<Edge> inputs;
  std::vector<Weight> weights;
  std::optional<Weight> bias;
  std::string output;
  std::optional<AttentionMatch> attention;  ///< if it is one; without the pointers to its nodes
  Kernel kernel = Kernel::none;
  bool shares_scaling = false;  ///< its inputs and its result, so that codes can be copied
  /// Of a product of activations: how many terms each sum has, if that is fixed.
  std::optional<Index> sum_length;
  /// The condition of its pattern that it fails, if it is only a near miss. No rule claims such a layer.
  std::string obstacle;

  Index weight_count() const;
};

/// Whether the layer is a matrix product of its input and its one weight.
inline bool has_product(const Layer& layer) {
  return layer.kernel == Layer::Kernel::linear || layer.kernel == Layer::Kernel::conv;
}

/// What a pattern may look at.
struct Surroundings {
  const Editor& editor;
  const KnownTypes& types;
  /// The nodes of the layers that earlier rules gave calibrated activations.
  const std::unordered_set<std::string>& calibrated;
};

struct LayerPattern {
  std::string_view name;
  /// The layer whose first node is this one.
  std::optional<Layer> (*find)(const Surroundings&, const Node&);
  bool has_weights = false;
  bool has_activations = false;
  bool has_run_time_scales = false;
  bool is_special_case = false;                  ///< of other patterns, so a rule gets it only by naming it
  std::vector<std::string_view> first_ops = {};  ///< what its first node can be
  std::string_view needs = {};                   ///< what such a node lacks, if `find` gives nothing for it
};

const std::vector<LayerPattern>& layer_patterns();

/// The layer of the pattern "linear" whose first node is this one.
std::optional<Layer> find_linear(const Surroundings& around, const Node& node);

/// The node as a layer whose first `count` inputs are all activations, even constant ones. Nothing if one is
/// known not to be float32.
std::optional<Layer> layer_on_activations(const Surroundings& around, const Node& node, std::size_t count);

/// Whether the node is the Add that gives a `linear` layer its bias.
bool is_bias_add(const Surroundings& around, const Node& node);

/// Fills in `name` and `aliases`.
void name_layer(const Editor& editor, Layer& layer);

/// The module path that an exporter left in the node's metadata or name, or "".
std::string module_path(const Node& node);

}  // namespace bitwright
