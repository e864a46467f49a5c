#include <limits>

#include "graph/pattern.h"
#include "ops/activation.h"
#include "runtime/lower/passes.h"

namespace bitwright {
namespace {

std::optional<Activation> clip_as_activation(const Editor& editor, const Node& node) {
  if (!node.is("Clip")) return std::nullopt;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const std::optional<double> low = node.has_input(1) ? number_in(editor, node.inputs[1]) : -kInfinity;
  const std::optional<double> high = node.has_input(2) ? number_in(editor, node.inputs[2]) : kInfinity;
  if (!low || !high || !(*low <= *high)) return std::nullopt;
  return Activation{Activation::Kind::clamp, static_cast<float>(*low), static_cast<float>(*high)};
}

// Follows a layer's result downstream, and takes each stage of the epilogue that it finds there.
class Chain {
 public:
  Chain(const Editor& editor, const Node& layer)
      : editor_(editor), spec_(*layer_spec(layer)), inputs_(layer.inputs), last_(&layer) {
    inputs_.resize(kLayerScale + 1);
    if (spec_.output_dtype != DType::f32) return;
    take_bias();
    take_residual();
    take_activation();
    take_quantizing();
  }

  const Node& last() const { return *last_; }
  Node fused() const { return layer_node(spec_, inputs_, result()); }

 private:
  const std::string& result() const { return last_->outputs[0]; }
  static const std::string& other_input(const Node& node, const std::string& value) {
    return node.inputs[node.inputs[0] == value ? 1 : 0];
  }

  // A constant of greater rank than the result could change its shape, and a linear layer's rank is not
  // known.
  void take_bias() {
    const Node* const add = editor_.sole_reader(result(), "Add");
    if (add == nullptr || spec_.bias || spec_.arithmetic.is_tenstorrent() || !inputs_[kLayerResidual].empty())
      return;
    const Constant* const bias = editor_.constant(other_input(*add, result()));
    const Index most_rank = spec_.kind == LayerKind::linear ? 1 : rank_of(spec_.weights.values.shape());
    if (bias == nullptr || bias->shape().empty() || rank_of(bias->shape()) > most_rank ||
        bias->size() != spec_.shape().outputs || bias->shape().back() != bias->size()) {
      return;
    }
    spec_.bias = *bias;
    last_ = add;
  }

  void take_residual() {
    if (!inputs_[kLayerResidual].empty()) return;
    const Node* before = last_;
    std::optional<Scaling> rounding;
    if (const Node* const quantize = editor_.sole_reader(result(), "QuantizeLinear")) {
      before = editor_.sole_reader(quantize->outputs[0], "DequantizeLinear");
      rounding = unsigned_scaling(editor_, *quantize);
      if (before == nullptr || !rounding || unsigned_scaling(editor_, *before) != rounding) return;
    }
    const Node* const add = editor_.sole_reader(before->outputs[0], "Add");
    if (add == nullptr) return;
    const std::string& residual = other_input(*add, before->outputs[0]);
    const Node* const dequantize = editor_.producer(residual, "DequantizeLinear");
    if (dequantize != nullptr) spec_.residual_scaling = unsigned_scaling(editor_, *dequantize);
    if (rounding && !spec_.residual_scaling) return;
    inputs_[kLayerResidual] = spec_.residual_scaling ? dequantize->inputs[0] : residual;
    spec_.rounding = rounding;
    last_ = add;
  }

  void take_activation() {
    const Node* const next = editor_.sole_reader(result());
    if (next == nullptr) return take_self_gating();
    std::optional<Activation> activation = activation_of(*next);
    if (!activation) activation = clip_as_activation(editor_, *next);
    if (!activation) return;
    spec_.activation = *activation;
    last_ = next;
  }

  // x * sigmoid(x) and x * hard_sigmoid(x), which most exporters spell out.
  void take_self_gating() {
    const std::vector<const Node*>& readers = editor_.readers(result());
    if (readers.size() != 2 || editor_.is_output(result())) return;
    const bool gate_first = readers[1]->is("Mul");
    const Node& gate = *readers[gate_first ? 0 : 1];
    const Node* const product = readers[gate_first ? 1 : 0];
    const std::optional<Activation> function = activation_of(gate);
    if (!function || editor_.sole_reader(gate.outputs[0], "Mul") != product) return;
    if (function->kind == Activation::Kind::sigmoid) {
      spec_.activation = {Activation::Kind::silu, 1};
    } else if (function->kind == Activation::Kind::hard_sigmoid && function->alpha == 1.0F / 6 &&
               function->beta == 0.5F) {
      spec_.activation = {Activation::Kind::hard_swish};
    } else {
      return;
    }
    last_ = product;
  }

  void take_quantizing() {
    const Node* const quantize = editor_.sole_reader(result(), "QuantizeLinear");
    const std::optional<Scaling> scaling =
        quantize != nullptr ? unsigned_scaling(editor_, *quantize) : std::nullopt;
    if (!scaling) return;
    spec_.output_dtype = DType::u8;
    spec_.output_scaling = *scaling;
    last_ = quantize;
  }

  const Editor& editor_;
  LayerSpec spec_;
  std::vector<std::string> inputs_;
  const Node* last_;
};

// A linear layer quantizes its own rows as it packs them, unless other layers share the codes.
void take_input_quantizing(Editor& editor, const Node& layer) {
  const LayerSpec& spec = *layer_spec(layer);
  const Node* const quantize = editor.producer(layer.inputs[kLayerValues], "QuantizeLinear");
  if (spec.kind == LayerKind::linear && spec.input_mode == LayerInputMode::fixed && quantize != nullptr &&
      editor.sole_reader(quantize->outputs[0]) != nullptr &&
      unsigned_scaling(editor, *quantize) == spec.input_scaling) {
    editor.set_input(layer, kLayerValues, quantize->inputs[0]);
  }
}

}  // namespace

void fuse_epilogues(Editor& editor) {
  editor.for_each_node([&](const Node& node) {
    if (layer_spec(node) == nullptr) return;
    take_input_quantizing(editor, node);
    const Chain chain(editor, node);
    if (&chain.last() == &node) return;
    Node fused = chain.fused();
    fused.name = node.name;
    editor.replace(chain.last(), std::move(fused));
  });
}

}  // namespace bitwright
