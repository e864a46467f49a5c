#include "runtime/lower/calls.h"

namespace bitwright {

void lower_call(Editor& editor, const Node& node) {
  const std::optional<Constant> codes = constant_input(editor, node, 1);
  const std::optional<Constant> scales = constant_input(editor, node, 2);
  if (!codes || !scales || codes->dtype() != DType::u8 || !constant_input(editor, node, 3) ||
      !constant_input(editor, node, 4)) {
    fail("its uint8 weights, scales, zero points and bias must be constants");
  }
  LayerSpec spec = start_spec(node, {*codes, 0, scales, constant_input(editor, node, 3)});
  spec.bias = constant_input(editor, node, 4);
  const std::string activations = Attributes(node).choice("activations", {"f32", "uint8", "int8"});
  if (activations != "f32") spec.input_mode = LayerInputMode::measured;
  if (activations == "int8") spec.input_format.scale_rule = ScaleRule::symmetric;
  place_layer(editor, node, node, spec, {node.inputs[0]});
}

}  // namespace bitwright
