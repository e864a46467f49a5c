#include <bit>
#include <cmath>

#include "ops/fused/split_operand.h"
#include "runtime/execute/program.h"
#include "runtime/lower/passes.h"

namespace bitwright {

// The product may run on a bf16 kernel, so its bias row takes only the bias's upper half. The epilogue adds
// the rest, which keeps the bias whole.
void lower_split_linear(Editor& editor, const Node& node, const Constant& weights,
                        const std::optional<Constant>& bias) {
  const Index outputs = weights.shape()[0];
  const Index depth = weights.shape()[1];
  Tensor rest = bias ? bias->load().clone() : Tensor::from({outputs}, std::vector<float>(outputs, 0));
  if (rest.size() != outputs)
    fail("{} outputs cannot have a bias of shape {}", outputs, to_string(rest.shape()));
  std::vector<float> upper;
  for (float& term : rest.values<float>()) {
    upper.push_back(
        std::isfinite(term) ? std::bit_cast<float>(std::bit_cast<std::uint32_t>(term) & 0xffff0000U) : 0);
    term -= upper.back();
  }
  const Constant stacked({DType::f32, {outputs, split_width(depth)}},
                         [=] { return split_weights(weights.load(), Tensor::from({outputs}, upper)); });

  const std::string operand = editor.fresh_name(node.inputs[0] + "_split");
  editor.add({"SplitOperand",
              {node.inputs[0]},
              {operand},
              {{"depth", depth}},
              node.name,
              std::string(kRuntimeDomain)});
  const LayerSpec spec{
      .kind = LayerKind::linear, .weights = {stacked}, .input_mode = LayerInputMode::bf16, .bias = rest};
  editor.replace(node, layer_node(spec, {operand}, node.outputs[0]));
}

}  // namespace bitwright
