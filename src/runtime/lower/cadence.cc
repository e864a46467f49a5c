// Cadence's integer operators (docs/cadence.md), as Q/DQ graphs whose plain float32 evaluation is exactly
// their arithmetic. The other passes keep every value, so they need to know nothing of it.
//
// A convolution, a sum, a softmax and a layer normalization need only a QuantizeLinear that multiplies by the
// reciprocal. The others round once, after multiplying an integer by one ratio, so every other scale is 1:
//
//   Q(DQ(x, sx) * DQ(w, sw), so)  ->  Q(DQ(x, 1) * DQ(w, ratio), 1)
#include "ops/cadence.h"

#include <algorithm>
#include <cmath>

#include "runtime/lower/codes.h"

namespace bitwright {
namespace {

// Sums of up to this many products of 8-bit codes stay below 2^24, so float32 holds them exactly.
constexpr Index kLongestFloatSum = (1 << 24) / (255 * 255);

// A value that comes from codes with one scale.
struct CodedOperand {
  const Node* dequantize;
  const Node* transpose;  // between that and the value, or null
  float scale;
  DType type;
  const Constant* constant;  // the codes, if they are one
};

class CadenceRewriter {
 public:
  CadenceRewriter(Editor& editor, const KnownTypes& types) : editor_(editor), types_(types) {}

  void visit(const Node& quantize) {
    const Node* const last = sole_producer(quantize.inputs[0]);
    if (last == nullptr || !scale_of(editor_, quantize)) return;
    const Node* const before = last->has_input(0) ? sole_producer(last->inputs[0]) : nullptr;
    if (last->is("Relu") && before != nullptr && before->is("Conv")) return round_only(*before, quantize);
    if (last->is("Relu")) return rescale_relu(*last, quantize);
    if (last->is("Gemm") || last->is("MatMul")) return rescale_product(*last, *last, quantize);
    if (last->is("Add")) {
      for (const std::string& input : last->inputs) {
        const Node* const product = sole_producer(input);
        if (product != nullptr && product->is("MatMul")) return rescale_product(*product, *last, quantize);
      }
    }
    if (last->is("Conv") || last->is("Add")) round_only(*last, quantize);
  }

 private:
  const Node* sole_producer(const std::string& value) const {
    return editor_.sole_reader(value) != nullptr ? editor_.producer(value) : nullptr;
  }

  std::optional<CodedOperand> coded(const std::string& value) const {
    const Node* const transpose = editor_.producer(value, "Transpose");
    const Node* const node =
        editor_.producer(transpose != nullptr ? transpose->inputs[0] : value, "DequantizeLinear");
    const std::optional<float> scale = node != nullptr ? scale_of(editor_, *node) : std::nullopt;
    if (!scale) return std::nullopt;
    const Constant* const constant = editor_.constant(node->inputs[0]);
    const DType type = code_type(editor_, *node, types_);
    return CodedOperand{node, transpose, *scale, type, constant};
  }

  // An operator with no mark is taken for Cadence's if it is typed as theirs are, since the results differ
  // from ONNX's only at near-ties. In a file with marks, it is one that the plan left float.
  bool applies(const Node& node, std::size_t operands, const Node& quantize) const {
    const bool is_marked = has_cadence_mark(node);
    const auto fits = [&](DType type) {
      return type == DType::i8 || type == DType::i16 || (is_marked && type == DType::u8);
    };
    const auto is_coded = [&](const std::string& input) {
      const std::optional<CodedOperand> operand = coded(input);
      return operand && fits(operand->type);
    };
    return (is_marked || !has_cadence_mark(quantize)) && fits(code_type(editor_, quantize, types_)) &&
           std::ranges::all_of(std::span(node.inputs).first(operands), is_coded);
  }

  // The operand's codes, dequantized under another scale.
  std::string rescaled(const CodedOperand& operand, float scale) {
    std::vector<std::string> inputs = operand.dequantize->inputs;
    inputs[1] = editor_.add_constant("scale", Constant::scalar(scale));
    if (operand.type == DType::i16 && !operand.dequantize->has_input(2))
      inputs = {inputs[0], inputs[1], editor_.add_constant("zero_point", Constant::scalar<std::int16_t>(0))};
    std::string result = editor_.add(inputs[0] + "_rescaled", "DequantizeLinear", inputs);
    if (operand.transpose == nullptr) return result;
    return editor_.add(result, "Transpose", {result}, operand.transpose->attributes);
  }

  void set_unit_scale(const Node& quantize) {
    editor_.set_input(quantize, 1, editor_.add_constant("scale", Constant::scalar(1.0F)));
  }

  void round_only(const Node& node, const Node& quantize) {
    if (!applies(node, 2, quantize) || has_cadence_mark(quantize)) return;
    Node marked = quantize;
    add_cadence_mark(marked);
    if (marked.name.empty()) marked.name = marked.outputs[0];  // or it would inherit the old metadata
    editor_.replace(quantize, std::move(marked));
  }

  void rescale_relu(const Node& relu, const Node& quantize) {
    const std::optional<CodedOperand> x = coded(relu.inputs[0]);
    if (!x || !applies(relu, 1, quantize)) return;
    const float ratio = requantizing_ratio(x->scale, 1, scale_of(editor_, quantize).value_or(1));
    if (!std::isnormal(ratio)) return;
    editor_.set_input(relu, 0, rescaled(*x, ratio));
    set_unit_scale(quantize);
  }

  // `last` is the product itself, or the Add of its bias.
  void rescale_product(const Node& product, const Node& last, const Node& quantize) {
    const std::optional<CodedOperand> x = coded(product.inputs[0]);
    const std::optional<CodedOperand> w = coded(product.inputs[1]);
    if (!x || !w || !applies(product, 2, quantize)) return;
    const float ratio = requantizing_ratio(x->scale, w->scale, scale_of(editor_, quantize).value_or(1));
    if (!std::isnormal(ratio)) return;
    if (w->constant == nullptr || w->constant->shape().size() != 2 || w->type == DType::i16) {
      if (&last == &product && product.is("MatMul")) multiply_activations(product, *x, *w, ratio, quantize);
      return;
    }
    if (!has_cadence_mark(product) && is_added_to_something(quantize)) return;
    const std::size_t bias_input = last.is("Gemm") ? 2 : last.inputs[0] == product.outputs[0] ? 1 : 0;
    if (!last.is("MatMul") && last.has_input(bias_input)) {
      const std::optional<CodedOperand> bias = coded(last.inputs[bias_input]);
      if (!bias || bias->type != DType::i32 || !is_scale_of_sums(bias->scale, x->scale, w->scale)) return;
      editor_.set_input(last, bias_input, rescaled(*bias, ratio));
      if (product.is("Gemm") || known_rank(types_, product.inputs[0]) >= 2)
        flatten_row(last.inputs[bias_input]);
    }
    editor_.set_input(product, 0, rescaled(*x, 1));
    editor_.set_input(product, 1, rescaled(*w, ratio));
    set_unit_scale(quantize);
  }

  // A layer takes its bias as a vector. `bias` is of our own making, so nothing else reads it.
  void flatten_row(const std::string& bias) {
    const Node* const dequantize = editor_.producer(bias, "DequantizeLinear");
    const Constant* const codes = dequantize != nullptr ? editor_.constant(dequantize->inputs[0]) : nullptr;
    if (codes == nullptr || codes->shape() != Shape{1, codes->size()}) return;
    editor_.set_input(*dequantize, 0, editor_.add_constant("bias", codes->reshaped({codes->size()})));
  }

  // A layer's epilogue can take such a sum only while the two scales around the codes agree.
  bool is_added_to_something(const Node& quantize) const {
    const Node* const dequantize = editor_.sole_reader(quantize.outputs[0], "DequantizeLinear");
    return dequantize != nullptr && editor_.sole_reader(dequantize->outputs[0], "Add") != nullptr;
  }

  // The sums are taken in the fastest type that is sure to hold them. Only a mark is worth leaving float32
  // for.
  void multiply_activations(const Node& product, const CodedOperand& x, const CodedOperand& y, float ratio,
                            const Node& quantize) {
    const std::string& left = product.inputs[0];
    const Index length = known_rank(types_, left) > 0 ? types_.at(left).shape.back().value_or(-1) : -1;
    const bool has_bytes = x.type != DType::i16 && y.type != DType::i16;
    const bool fits_float =
        !has_cadence_mark(product) || (has_bytes && length >= 0 && length <= kLongestFloatSum);
    const bool fits_int32 =
        has_bytes && length <= kSafeDepth && x.transpose == nullptr && y.transpose == nullptr;
    const auto add_product = [&](std::string op, std::vector<std::string> inputs) {
      return editor_.add({std::move(op), std::move(inputs), {editor_.fresh_name("sums")}, {}, product.name})
          .outputs[0];
    };
    std::string sums;
    if (fits_float) {
      sums = add_product("MatMul", {rescaled(x, 1), rescaled(y, 1)});
    } else if (fits_int32) {
      sums = cast(add_product("MatMulInteger", {x.dequantize->inputs[0], y.dequantize->inputs[0],
                                                zero_point(x), zero_point(y)}),
                  DType::f32);
    } else {
      sums = cast(add_product("MatMul", {cast(rescaled(x, 1), DType::f64), cast(rescaled(y, 1), DType::f64)}),
                  DType::f32);
    }
    const std::string factor = editor_.add_constant("ratio", Constant::scalar(ratio));
    editor_.set_input(quantize, 0, editor_.add("scaled_sums", "Mul", {sums, factor}));
    set_unit_scale(quantize);
  }

  static std::string zero_point(const CodedOperand& operand) {
    return operand.dequantize->has_input(2) ? operand.dequantize->inputs[2] : "";
  }

  std::string cast(const std::string& value, DType type) {
    return editor_.add(value + "_cast", "Cast", {value}, {{"to", static_cast<Index>(type)}});
  }

  Editor& editor_;
  const KnownTypes& types_;
};

}  // namespace

void use_cadence_arithmetic(Editor& editor, const KnownTypes& types) {
  CadenceRewriter rewriter(editor, types);
  editor.for_each_node([&](const Node& node) {
    if (node.is("QuantizeLinear")) rewriter.visit(node);
  });
}

}  // namespace bitwright
