#include "ops/fused/attention.h"
#include "runtime/lower/calls.h"

namespace bitwright {
namespace {

// Rounding goes before a Transpose that leaves whole lines, so that attention still reads through that.
std::string round_attention_operand(Editor& editor, const std::string& value, const Format& format,
                                    Index axis) {
  if (format.is_f32()) return value;
  const auto rounded = [&](const std::string& source, Index along) {
    const Node call{"Round",
                    {source},
                    {editor.fresh_name(source + "_rounded")},
                    {{"format", to_string(format)}, {"axis", along}},
                    {},
                    std::string(kFileDomain)};
    return editor.add(call).outputs[0];
  };
  const Node* const transpose = editor.producer(value, "Transpose");
  const Shape order = transpose != nullptr ? transpose->get<Shape>("perm", {}) : Shape();
  const Index rank = rank_of(order);
  if (rank < 2 || order[rank + axis] != rank - 1) return rounded(value, axis);
  return editor.add(value + "_rounded", "Transpose", {rounded(transpose->inputs[0], -1)}, {{"perm", order}});
}

void expand_attention_call(Editor& editor, const Node& call) {
  if (call.outputs.size() != 1) fail("it must have one output, found {}", call.outputs.size());
  Attributes attributes(call);
  const CallSettings settings(attributes);
  if (settings.arithmetic.split) fail("only a linear layer can be split");
  const bool step_rounds = settings.arithmetic.narrow && rounds_its_operands(settings.activations);
  std::vector<std::string> inputs = call.inputs;
  for (const AttentionCallInput i : {kCallQueries, kCallKeys, kCallAttended}) {
    if (!call.has_input(i)) fail("it needs Q, K and V");
    if (step_rounds) continue;
    inputs[i] = round_attention_operand(editor, inputs[i], settings.activations, i == kCallKeys ? -2 : -1);
  }
  const auto add = [&](const std::string& op, const std::vector<std::string>& operands) {
    Node node{op, operands, {editor.fresh_name(text("{}_{}", call.outputs[0], op))}, {}, call.name};
    node.metadata = call.metadata;
    if (op == "Softmax" && settings.arithmetic.is_tenstorrent()) {
      node.attributes = {{"arithmetic", spell_options(options_of(settings.arithmetic))},
                         {"outputs", to_string(settings.outputs)}};
    }
    if (op == "Softmax" && settings.arithmetic.narrow)
      node.attributes = {{"narrow", to_string(settings.activations)}};
    return editor.add(std::move(node)).outputs[0];
  };
  const std::string zero = editor.add_constant("zero", Constant::scalar(0.0F));
  const std::string weights = spell_attention_weights(attributes, inputs, zero, add);
  attributes.require_all_read();
  editor.replace(call, {"MatMul", {weights, inputs[kCallAttended]}, call.outputs});
}

}  // namespace

std::string spell_attention_weights(Attributes& attributes, const std::vector<std::string>& inputs,
                                    const std::string& zero, AddOperator add) {
  const auto is_given = [&](std::size_t i) { return i < inputs.size() && !inputs[i].empty(); };
  if (!is_given(kCallScoreScale)) fail("it needs a scale");
  if (is_given(kCallCondition) != is_given(kCallFill)) fail("a condition and a fill go together");
  const bool keeps_where_true = attributes.flag("keeps_where_true");
  const bool selects_first = attributes.flag("selects_first");
  const auto select = [&](const std::string& scores) {
    if (!is_given(kCallCondition)) return scores;
    const std::string& fill = inputs[kCallFill];
    return add("Where",
               {inputs[kCallCondition], keeps_where_true ? scores : fill, keeps_where_true ? fill : scores});
  };
  std::string scores =
      add("Mul", {add("MatMul", {inputs[kCallQueries], inputs[kCallKeys]}), inputs[kCallScoreScale]});
  if (selects_first) scores = select(scores);
  for (std::size_t i = kCallMasks; i < inputs.size(); ++i) {
    if (!is_given(i)) fail("a mask is omitted");
    scores = add("Add", {scores, inputs[i]});
  }
  if (!selects_first) scores = select(scores);
  std::string weights = add("Softmax", {scores});
  if (!attributes.flag("zero_nan_rows")) return weights;
  return add("Where", {add("IsNaN", {weights}), zero, weights});
}

void expand_attention_calls(Graph& graph) {
  edit_nodes(graph, [](Editor& editor, const Node& node) {
    if (node.domain != kFileDomain || node.op != "Attention") return;
    with_context(describe(node), [&] { expand_attention_call(editor, node); });
  });
}

}  // namespace bitwright
