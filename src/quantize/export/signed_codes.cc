#include "quantize/export/signed_codes.h"

#include <algorithm>
#include <array>

#include "graph/editor.h"
#include "rewrite/infer_types.h"

namespace bitwright {
namespace {

bool gives_signed_activations(const Editor& editor, const Node& node) {
  const Constant* const zero_point =
      node.is("DequantizeLinear") && node.has_input(2) ? editor.constant(node.inputs[2]) : nullptr;
  return zero_point != nullptr && zero_point->dtype() == DType::i8 &&
         editor.producer(node.inputs[0], "QuantizeLinear") != nullptr;
}

bool only_moves_values(const Node& node) {
  return std::ranges::any_of(std::array{"MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"},
                             [&](const char* op) { return node.is(op); });
}

// A bias of shape [1, N] is not taken into a Gemm that needs Reshapes. Returns whether it is one of codes.
bool give_bias_a_row(Editor& editor, const Node& add, const std::string& product) {
  const std::size_t side = add.inputs[0] == product ? 1 : 0;
  const Node* const bias = editor.producer(add.inputs[side], "DequantizeLinear");
  const Constant* const codes = bias != nullptr ? editor.constant(bias->inputs[0]) : nullptr;
  if (codes == nullptr || codes->shape().size() != 1 || editor.sole_reader(add.inputs[side]) == nullptr)
    return false;
  Node as_row = *bias;
  as_row.inputs[0] = editor.add_constant(bias->inputs[0] + "_row", codes->reshaped({1, codes->size()}));
  as_row.attributes.erase("axis");  // the default is 1
  editor.replace(*bias, std::move(as_row));
  return true;
}

void guard_reader(Editor& editor, const KnownTypes& types, const Node& reader) {
  const Node* const add = reader.is("MatMul") ? editor.sole_reader(reader.outputs[0], "Add") : nullptr;
  if (add != nullptr) {
    const Index rank = known_rank(types, reader.inputs[0]);
    if (rank == 2 || (rank > 2 && give_bias_a_row(editor, *add, reader.outputs[0]))) return;
  } else if (!only_moves_values(reader)) {
    return;
  }
  // It would remove an Identity first. A Sum of one operand stays, and `simplify` removes that.
  editor.set_input(reader, 0, editor.add(reader.inputs[0] + "_float", "Sum", {reader.inputs[0]}));
}

}  // namespace

void guard_signed_codes(Graph& graph) {
  const KnownTypes types = infer_types(graph);
  edit_nodes(graph, [&](Editor& editor, const Node& node) {
    const Node* const source = node.has_input(0) ? editor.producer(node.inputs[0]) : nullptr;
    if (source != nullptr && gives_signed_activations(editor, *source)) guard_reader(editor, types, node);
  });
}

}  // namespace bitwright
