#include "runtime/lower/lower.h"

#include "rewrite/fold_constants.h"
#include "runtime/execute/program.h"
#include "runtime/lower/caches.h"
#include "runtime/lower/calls.h"
#include "runtime/lower/passes.h"
#include "runtime/lower/transformer.h"

namespace bitwright {
Node layer_node(LayerSpec spec, std::vector<std::string> inputs, std::string output) {
  const char* const op = spec.kind == LayerKind::linear ? "Linear" : "Conv";
  return {.op = op,
          .inputs = std::move(inputs),
          .outputs = {std::move(output)},
          .attributes = {{"spec", Payload{std::move(spec)}}},
          .domain = std::string(kRuntimeDomain)};
}

const LayerSpec* layer_spec(const Node& node) { return step_payload<LayerSpec>(node, "spec"); }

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
