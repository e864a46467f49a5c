// The passes of `lower`, in their order, and what they share.
#pragma once

#include "graph/editor.h"
#include "ops/layer.h"
#include "rewrite/infer_types.h"

namespace bitwright {

/// MatMul, Softmax and MatMul become one step.
void fuse_attention(Editor& editor, const KnownTypes& types);

/// Rescales the operators that compute as Cadence's kernels do, so that they round where those do.
void use_cadence_arithmetic(Editor& editor, const KnownTypes& types);

/// Gives each per-tensor pair of 8-bit QuantizeLinear and DequantizeLinear an explicit uint8 zero point, so
/// that later passes and the kernels meet one type of code.
void use_unsigned_codes(Editor& editor, const KnownTypes& types);

/// Products and convolutions with constant weights become layers. A convolution's comes between two
/// Transposes.
void make_layers(Editor& editor, const KnownTypes& types);

/// Moves those Transposes downstream until they meet and cancel, so that whole networks run channels-last.
void spread_channels_last(Editor& editor, const KnownTypes& types);

/// Moves each QuantizeLinear upstream of the steps that only select values, towards the layer that can absorb
/// it.
void hoist_quantizing(Editor& editor);

/// What maps each uint8 code to another, as a ReLU or a SiLU between two scalings does, becomes a table.
void make_code_tables(Editor& editor);

/// Has each attention write the next linear layer's operand, where that is codes or the split operand.
void fuse_attention_outputs(Editor& editor, const KnownTypes& types);

/// Gives each layer the bias, gate, residual, activation and quantizing that follow it, and the quantizing
/// before it. On the way it calls `merge_layers`.
void fuse_epilogues(Editor& editor, const KnownTypes& types);

/// A sum or a product that is quantized, and that no layer took, becomes one step.
void make_code_blends(Editor& editor);

std::optional<Constant> constant_input(const Editor& editor, const Node& node, std::size_t i);

/// Has each attention read its operands through the steps that only rearrange them.
void read_attention_in_place(Editor& editor, const KnownTypes& types);

/// The scaling of a QuantizeLinear or DequantizeLinear, if it is one constant, with uint8 codes.
std::optional<Scaling> unsigned_scaling(const Editor& editor, const Node& node);

/// The same codes as a value of int8, moved up by 128 into uint8.
std::string shift_to_unsigned(Editor& editor, const std::string& codes);

/// Replaces `node`, a linear layer of its first input, with one product of the split operand. `weights` are
/// float32 [outputs, inputs].
void lower_split_linear(Editor& editor, const Node& node, const Constant& weights,
                        const std::optional<Constant>& bias);

/// A node for a layer. Its spec is its one attribute.
Node layer_node(LayerSpec spec, std::vector<std::string> inputs, std::string output);
/// The spec of a product's or a convolution's node, with nothing fused yet.
LayerSpec start_spec(const Node& node, LayerWeights weights);
/// `last` is the last node that the layer stands for, and `named` the one whose name it takes.
void place_layer(Editor& editor, const Node& named, const Node& last, const LayerSpec& spec,
                 std::vector<std::string> inputs);
/// Null if the node is not a layer.
const LayerSpec* layer_spec(const Node& node);

/// Replaces `old` with `node`, which takes its first input and gives its output with the channels last.
void replace_channels_last(Editor& editor, const Node& old, Node node, Index rank);

}  // namespace bitwright
