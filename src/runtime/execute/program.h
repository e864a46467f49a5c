// A lowered graph, turned into a list of steps over numbered values. It knows no shapes: see execution.h.
#pragma once

#include "base/float_mode.h"
#include "ops/op.h"

namespace bitwright {

/// The domain of the nodes that lowering makes. They never reach a file.
inline constexpr std::string_view kRuntimeDomain = "bitwright.runtime";

/// Whether the node is the step of this name in that domain.
inline bool is_runtime_step(const Node& node, std::string_view op) {
  return node.domain == kRuntimeDomain && node.op == op;
}

/// What lowering attached to such a step under `key`. Null for any other node, or if it is no T.
template <class T>
const T* step_payload(const Node& node, const std::string& key) {
  const Payload* const payload = node.domain == kRuntimeDomain ? node.find<Payload>(key) : nullptr;
  return payload != nullptr ? std::any_cast<T>(&payload->value) : nullptr;
}

/// A node that hands `value` to the run's Watcher under `label`. As it reads the value, no fusion removes
/// that.
Node watch(const std::string& value, const std::string& label);

/// The definition of any node that can be a step: a standard operator, control flow, or one of our own.
/// Null if there is none.
const OpDef* find_step_op(const Node& node);

/// Constructs the operator of such a node, which packs any weights.
std::unique_ptr<Op> make_step_op(const Node& node);
/// Has `make_step_op` call `make` for this node, in place of its operator's constructor.
void give_op(Node& node, std::function<std::unique_ptr<Op>()> make);
/// An attribute of such a node, if its operator supplies some of the inputs that the node omits.
inline constexpr const char* kHasHiddenInputs = "bitwright.hidden_inputs";

struct Program {
  static constexpr int kOmitted = -1;

  /// The inputs are the graph's own, and then the `captured` values of the graphs around it.
  explicit Program(const Graph& graph, const std::vector<std::string>& captured = {});

  struct Step {
    std::unique_ptr<Op> op;
    std::string name;
    std::string op_name;
    std::string description;  ///< for errors
    std::vector<int> inputs;
    std::vector<int> outputs;
    /// Values that no later step reads.
    std::vector<int> releases;
    /// It looks at its input's shape, and not at the elements.
    bool reads_shape_only = false;
    /// Its results follow from constants and shapes alone, so they last from run to run until a shape
    /// changes.
    bool settled = false;
    /// If not, only the shapes of its results are read, so it is prepared and never run.
    bool elements_needed = true;
    /// Each row of its results follows from that row of its inputs, if they all have the same rows.
    bool works_on_rows = false;
    Denormals denormals = Denormals::kept;
  };

  int value_count = 0;
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<std::pair<int, Tensor>> constants;
  std::vector<Step> steps;
};

}  // namespace bitwright
