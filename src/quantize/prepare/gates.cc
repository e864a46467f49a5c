#include "kernels/gemm/epilogue.h"
#include "quantize/prepare/passes.h"
#include "rewrite/gating_match.h"

namespace bitwright {
namespace {

// Empty unless the sources are layers that could be one.
std::vector<Layer> gated_layers(const Editor& editor, const KnownTypes& types, const GatingMatch& found) {
  std::vector<Layer> layers;
  for (const std::string& source : found.sources) {
    std::optional<Layer> layer = linear_layer_giving(editor, types, source);
    if (!layer) return {};
    layers.push_back(*std::move(layer));
  }
  const Node& first = *editor.producer(layers.front().nodes[0]);
  const Node& last = *editor.producer(layers.back().nodes[0]);
  const bool agree = first.op == last.op && first.inputs[0] == last.inputs[0] &&
                     first.get<Index>("transB", 0) == last.get<Index>("transB", 0) &&
                     layers.front().weights[0].layout == layers.back().weights[0].layout;
  return agree ? layers : std::vector<Layer>();
}

void move_readers(Editor& editor, const std::string& from, const std::string& to) {
  for (const Node* reader : std::vector(editor.readers(from))) {
    for (std::size_t i = 0; i < reader->inputs.size(); ++i) {
      if (reader->inputs[i] == from) editor.set_input(*reader, i, to);
    }
  }
}

// The activation and the product work on [..., runs, kGatedRun], and a Reshape joins the runs again.
void interleave(Editor& editor, const Node& product, const GatingMatch& found,
                const std::vector<Layer>& layers, Index rank) {
  const Index count = rank_of(found.order) / 2;
  const std::string both = add_reordered_layer(editor, layers, found.order);
  const Node& split = editor.add({"Split",
                                  {reshape_tail(editor, both, rank - 1, {count / kGatedRun, 2 * kGatedRun})},
                                  {editor.fresh_name(both + "_gates"), editor.fresh_name(both + "_values")},
                                  {{"axis", Index{-1}}, {"num_outputs", Index{2}}}});
  move_readers(editor, found.gate, split.outputs[0]);
  move_readers(editor, found.value, split.outputs[1]);
  const std::string runs = editor.add(product.outputs[0] + "_runs", "Mul", product.inputs);
  editor.bypass(product, reshape_tail(editor, runs, rank - 1, {count}));
}

}  // namespace

void interleave_gates(Editor& editor, const KnownTypes& types, Unprepared& left) {
  editor.for_each_node([&](const Node& node) {
    const std::optional<GatingMatch> found = match_gating(editor, types, node);
    if (!found || found->is_cut) return;
    const std::vector<Layer> layers = gated_layers(editor, types, *found);
    if (layers.empty()) return;
    if (rank_of(found->order) % (2 * kGatedRun) != 0) {
      left[text("the gate is not interleaved, as its width is not a multiple of {}", kGatedRun)].push_back(
          describe(node));
    } else {
      interleave(editor, node, *found, layers, Channels(editor, types).rank(found->gate));
    }
  });
}

}  // namespace bitwright
