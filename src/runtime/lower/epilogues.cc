#include "kernels/conv/pools.h"
#include "rewrite/gating_match.h"
#include "runtime/execute/program.h"
#include "runtime/lower/passes.h"
#include "runtime/lower/transformer.h"

namespace bitwright {
namespace {

// Follows a layer's result downstream, and takes each stage of the epilogue that it finds there.
class Chain {
 public:
  Chain(const Editor& editor, const Node& layer)
      : editor_(editor), spec_(*layer_spec(layer)), inputs_(layer.inputs), last_(&layer) {
    inputs_.resize(kLayerInputs);
  }

  // A constant of greater rank than the result could change its shape, and a linear layer's rank is not
  // known. The matrix engine adds a layer's own bias in its own way, and any other term is a residual.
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

  void take_later_stages() {
    take_gate();
    take_residual();
    take_activation();
    take_quantizing();
    take_max_pool();
  }

  void replace_nodes(Editor& editor, const Node& layer) const {
    if (last_ == &layer) return;
    Node fused = layer_node(spec_, inputs_, result());
    fused.name = layer.name;
    editor.replace(*last_, std::move(fused));
  }

 private:
  const std::string& result() const { return last_->outputs[0]; }
  static const std::string& other_input(const Node& node, const std::string& value) {
    return node.inputs[node.inputs[0] == value ? 1 : 0];
  }

  // residual + gate * y, as in diffusion transformers, or with a constant scale for each channel.
  void take_gate() {
    const Node* const product = editor_.sole_reader(result(), "Mul");
    if (product == nullptr || spec_.kind != LayerKind::linear || !inputs_[kLayerResidual].empty() ||
        editor_.sole_reader(product->outputs[0], "Add") == nullptr) {
      return;
    }
    inputs_[kLayerFactor] = other_input(*product, result());
    last_ = product;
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
    const std::optional<ActivationMatch> found = activation_after(editor_, result());
    if (!found) return;
    spec_.activation = found->activation;
    last_ = found->last;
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

  // Every band reads all the weights, so they must stay in the cache.
  void take_max_pool() {
    const Node* const pool = editor_.sole_reader(result());
    if (pool == nullptr || !is_runtime_step(*pool, "MaxPool")) return;
    const Constant& weights = spec_.weights.values;
    if (spec_.kind != LayerKind::conv || rank_of(weights.shape()) != 4 || !is_coded(spec_.left_type()) ||
        !inputs_[kLayerResidual].empty() || weights.size() > static_cast<Index>(cache_sizes().l2) / 8 ||
        !PooledImages{{}, 1, spec_.shape().outputs, spec_.output_dtype}.fills_vectors()) {
      return;
    }
    spec_.max_pool = with_context(describe(*pool), [&] {
      Attributes attributes(*pool);
      WindowAttributes window(attributes);
      window.ceil_mode = attributes.flag("ceil_mode");
      attributes.ignore("storage_order");  // it concerns the indices, which are not wanted
      attributes.require_all_read();
      return window;
    });
    last_ = pool;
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

void extend_layers(Editor& editor, void (Chain::*take)()) {
  editor.for_each_node([&](const Node& node) {
    const LayerSpec* const spec = layer_spec(node);
    if (spec == nullptr || spec->output_dtype != DType::f32 || spec->max_pool) return;
    Chain chain(editor, node);
    (chain.*take)();
    chain.replace_nodes(editor, node);
  });
}

}  // namespace

// Layers are merged once they have their biases, and before they quantize inputs that they had shared.
void fuse_epilogues(Editor& editor, const KnownTypes& types) {
  extend_layers(editor, &Chain::take_bias);
  merge_layers(editor, types);
  editor.for_each_node([&](const Node& node) {
    if (layer_spec(node) != nullptr) take_input_quantizing(editor, node);
  });
  extend_layers(editor, &Chain::take_later_stages);
}

}  // namespace bitwright
