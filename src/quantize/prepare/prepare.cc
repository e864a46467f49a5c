#include "quantize/prepare/prepare.h"

#include "quantize/prepare/passes.h"
#include "rewrite/simplify.h"

namespace bitwright {

Preparation make_preparation(const Options& options) {
  constexpr Index kLargestMultiple = 4096;
  const OptionReader reader(options, {"rope", "interleave_gate", "pad_sequences"});
  return {
      reader.choice<Preparation::Rope>("rope", {"keep", "pairs", "matrix"}).value_or(Preparation::Rope::keep),
      reader.flag("interleave_gate").value_or(false),
      reader.integer("pad_sequences", 1, kLargestMultiple).value_or(1)};
}

std::vector<std::string> apply_preparation(Graph& graph, const Preparation& preparation) {
  Unprepared left;
  const auto run = [&](FunctionRef<void(Editor&, const KnownTypes&)> pass) {
    const KnownTypes types = infer_types(graph);
    edit_graphs(graph, [&](Editor& editor) { pass(editor, types); });
  };
  if (preparation.rope != Preparation::Rope::keep) {
    const bool by_matrix = preparation.rope == Preparation::Rope::matrix;
    run([&](Editor& editor, const KnownTypes& types) { pair_rotations(editor, types, by_matrix, left); });
  }
  if (preparation.interleave_gate)
    run([&](Editor& editor, const KnownTypes& types) { interleave_gates(editor, types, left); });
  if (preparation.pad_sequences > 1) {
    run([&](Editor& editor, const KnownTypes& types) {
      pad_sequences(editor, types, preparation.pad_sequences, left);
    });
    simplify(graph);  // which works out the padding of fixed lengths
  }
  std::vector<std::string> warnings;
  for (const auto& [reason, nodes] : left) {
    const std::string others = nodes.size() > 1 ? text(" and {} more", nodes.size() - 1) : "";
    warnings.push_back(text("{}{}: {}", nodes[0], others, reason));
  }
  return warnings;
}

}  // namespace bitwright
