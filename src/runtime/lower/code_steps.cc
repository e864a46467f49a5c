// Steps that go from codes to codes, or end in them, with no tensor of floats on the way.
#include <algorithm>
#include <numeric>
#include <ranges>

#include "graph/pattern.h"
#include "kernels/conv/codes.h"
#include "ops/activation.h"
#include "ops/cadence.h"
#include "ops/registry.h"
#include "rewrite/gating_match.h"
#include "runtime/execute/program.h"
#include "runtime/lower/passes.h"

namespace bitwright {
namespace {

// Finds the values that are functions of one tensor of uint8 codes, element by element. Their own operators
// compute what they make of each code.
class CodeFunctions {
 public:
  struct Function {
    std::string codes;
    Tensor table;
    std::string name;  // of the first node that does more than rescale
  };

  explicit CodeFunctions(const Editor& editor) : editor_(editor) {}

  const Function* find(const std::string& value) const {
    const auto found = functions_.find(value);
    return found != functions_.end() ? &found->second : nullptr;
  }

  void visit(const Node& node) {
    const bool rescales = unsigned_scaling(editor_, node).has_value();
    if (!node.has_output(0) || !(rescales || maps_each_value(node))) return;
    std::optional<Function> function;
    std::vector<Tensor> operands;
    for (const std::string& input : node.inputs) {
      const Constant* const constant = editor_.constant(input);
      const bool is_first = operands.empty();
      if (input.empty()) {
        operands.emplace_back();
      } else if (constant != nullptr && (constant->shape().empty() || (rescales && !is_first))) {
        operands.push_back(constant->load());
      } else if (const Function* const known = find(input)) {
        if (function && function->codes != known->codes) return;
        if (!function) function = *known;
        operands.push_back(known->table);
      } else if (node.is("DequantizeLinear") && is_first && constant == nullptr) {
        function = Function{input, all_codes()};
        operands.push_back(function->table);
      } else {
        return;
      }
    }
    if (!function || (!rescales && function->table.dtype() != DType::f32)) return;
    if (function->name.empty() && !rescales) function->name = node.name;
    function->table = with_context(describe(node), [&] { return evaluate_node(node, operands); });
    functions_.emplace(node.outputs[0], *std::move(function));
  }

 private:
  static bool maps_each_value(const Node& node) {
    return activation_of(node) ||
           std::ranges::any_of(std::array{"Add", "Clip", "Div", "Elu", "Mish", "Mul", "Softplus", "Sub"},
                               [&](const char* op) { return node.is(op); });
  }

  static Tensor all_codes() {
    Tensor codes(DType::u8, {256});
    std::iota(codes.values<std::uint8_t>().begin(), codes.values<std::uint8_t>().end(), 0);
    return codes;
  }

  static Tensor evaluate_node(const Node& node, const std::vector<Tensor>& operands) {
    std::vector<const Tensor*> pointers;
    for (std::size_t i = 0; i < operands.size(); ++i)
      pointers.push_back(node.has_input(i) ? &operands[i] : nullptr);
    return evaluate(*make_op(*find_standard_op(node), node), pointers).at(0);
  }

  const Editor& editor_;
  std::unordered_map<std::string, Function> functions_;
};

// The codes behind a blend's operand, which then has their scaling; or the operand itself.
std::string blend_operand(const Editor& editor, const std::string& value, std::optional<Scaling>& scaling) {
  const Node* const dequantize = editor.producer(value, "DequantizeLinear");
  if (dequantize != nullptr) scaling = unsigned_scaling(editor, *dequantize);
  return scaling ? dequantize->inputs[0] : value;
}

bool is_float_layer_result(const Editor& editor, const std::string& value) {
  const Node* const node = editor.producer(value);
  return node != nullptr && layer_spec(*node) != nullptr && layer_spec(*node)->output_dtype == DType::f32;
}

void fuse_blend(Editor& editor, const Node& node) {
  if (!(node.is("Add") || node.is("Mul")) || !node.has_output(0)) return;
  Blend blend{node.is("Add") ? Operation::add : Operation::multiply};
  const Node* last = &node;
  if (const std::optional<ActivationMatch> found = activation_after(editor, node.outputs[0])) {
    if (found->activation.kind != Activation::Kind::clamp) return;
    blend.bounds = {found->activation.alpha, found->activation.beta};
    last = found->last;
  }
  const Node* const quantize = editor.sole_reader(last->outputs[0], "QuantizeLinear");
  const std::optional<Scaling> result =
      quantize != nullptr ? unsigned_scaling(editor, *quantize) : std::nullopt;
  if (!result || has_cadence_mark(*quantize)) return;
  blend.result = *result;
  const std::vector<std::string> inputs = {blend_operand(editor, node.inputs[0], blend.a),
                                           blend_operand(editor, node.inputs[1], blend.b)};
  // Either of these shows that the operands are float32.
  if (!blend.a && !blend.b && !is_float_layer_result(editor, inputs[0]) &&
      !is_float_layer_result(editor, inputs[1])) {
    return;
  }
  editor.replace(*quantize, {.op = "CodeBlend",
                             .inputs = inputs,
                             .outputs = quantize->outputs,
                             .attributes = {{"blend", Payload{blend}}},
                             .name = node.name,
                             .domain = std::string(kRuntimeDomain)});
}

}  // namespace

void make_code_tables(Editor& editor) {
  CodeFunctions functions(editor);
  std::vector<std::string> results;
  editor.for_each_node([&](const Node& node) {
    functions.visit(node);
    if (node.is("QuantizeLinear") && node.has_output(0) && functions.find(node.outputs[0]) != nullptr)
      results.push_back(node.outputs[0]);
  });
  // From the last, so that codes which only lead to other codes are gone before their turn.
  for (const std::string& result : std::views::reverse(results)) {
    const Node* const quantize = editor.producer(result);
    if (quantize == nullptr) continue;
    const CodeFunctions::Function& function = *functions.find(result);
    editor.replace(*quantize,
                   {.op = "CodeTable",
                    .inputs = {function.codes, editor.add_constant(result + "_table", function.table)},
                    .outputs = {result},
                    .name = function.name,
                    .domain = std::string(kRuntimeDomain)});
  }
}

void make_code_blends(Editor& editor) {
  editor.for_each_node([&](const Node& node) { fuse_blend(editor, node); });
}

}  // namespace bitwright
