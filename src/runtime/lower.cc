#include "runtime/lower.h"

#include "ops/append.h"
#include "ops/attention.h"
#include "ops/code_blend.h"
#include "ops/code_table.h"
#include "ops/normalized_codes.h"
#include "ops/packed_matrix.h"
#include "ops/pooling.h"
#include "ops/rotary.h"
#include "ops/rounding.h"
#include "ops/split_operand.h"
#include "rewrite/fold_constants.h"
#include "runtime/lower/caches.h"
#include "runtime/lower/calls.h"
#include "runtime/lower/passes.h"
#include "runtime/lower/transformer.h"
#include "runtime/program.h"
#include "runtime/runtime_ops.h"

namespace bitwright {
namespace {

std::unique_ptr<Op> make_layer_op(Attributes& attributes) {
  return make_layer(std::any_cast<LayerSpec>(attributes.require<Payload>("spec").value));
}

}  // namespace

Node layer_node(LayerSpec spec, std::vector<std::string> inputs, std::string output) {
  const char* const op = spec.kind == LayerKind::linear ? "Linear" : "Conv";
  return {.op = op,
          .inputs = std::move(inputs),
          .outputs = {std::move(output)},
          .attributes = {{"spec", Payload{std::move(spec)}}},
          .domain = std::string(kRuntimeDomain)};
}

const LayerSpec* layer_spec(const Node& node) {
  const Payload* const payload = node.domain == kRuntimeDomain ? node.find<Payload>("spec") : nullptr;
  return payload != nullptr ? std::any_cast<LayerSpec>(&payload->value) : nullptr;
}

std::vector<OpDef> fused_ops() {
  std::vector<OpDef> ops = channels_last_pooling_ops();
  ops.push_back({"Append", make_append, 2, kAppendInputs});
  ops.push_back({"Attention", make_attention, 3, kAnyNumber});
  ops.push_back({"CodeBlend", make_code_blend, 2, 2});
  ops.push_back({"CodeTable", make_code_table, 2, 2});
  ops.push_back({"Conv", make_layer_op, 1, kLayerInputs});
  ops.push_back({"Linear", make_layer_op, 1, kLayerInputs});
  ops.push_back({"Lookup", make_lookup});
  ops.push_back({"Round", make_rounding});
  ops.push_back({"Normalize", make_rotary, 1, kRotaryBias + 1});
  ops.push_back({"NormalizedCodes", make_normalized_codes, 2, 3});
  ops.push_back({"Rotate", make_rotary, 3, kRotaryBias + 1});
  ops.push_back({"SplitOperand", make_split_operand});
  return ops;
}

// Each pass keeps the names of the values that survive it, so types are inferred once.
Graph lower(Graph graph) {
  expand_attention_calls(graph);
  const KnownTypes types = infer_types(graph);
  edit_graphs(graph, [&](Editor& editor) {
    fuse_attention(editor, types);
    fuse_rotations(editor, types);
    grow_caches_in_place(editor, types);
    use_cadence_arithmetic(editor, types);
    use_unsigned_codes(editor, types);
    make_layers(editor, types);
  });
  // Quantized weights that no layer took are decoded once, and may then make float layers.
  fold_constants(graph, /*dequantize=*/true);
  edit_graphs(graph, [&](Editor& editor) { make_layers(editor, types); });
  edit_graphs(graph, [&](Editor& editor) { spread_channels_last(editor, types); });
  edit_graphs(graph, [](Editor& editor) { hoist_quantizing(editor); });
  edit_graphs(graph, [](Editor& editor) { make_code_tables(editor); });
  edit_graphs(graph, [&](Editor& editor) { fuse_attention_outputs(editor, types); });
  edit_graphs(graph, [&](Editor& editor) { fuse_epilogues(editor, types); });
  edit_graphs(graph, [&](Editor& editor) { emit_normalized_codes(editor, types); });
  edit_graphs(graph, [](Editor& editor) { make_code_blends(editor); });
  edit_graphs(graph, [&](Editor& editor) { read_attention_in_place(editor, types); });
  return graph;
}

}  // namespace bitwright
