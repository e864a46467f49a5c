#include "quantize/export/export.h"

#include <algorithm>

#include "quantize/algorithms/tuner.h"
#include "quantize/export/convert.h"
#include "quantize/export/functions.h"
#include "rewrite/import/import.h"
#include "rewrite/simplify.h"

namespace bitwright {
namespace {

// Of an exporter's notes, only the module path is of use once the graph has been rewritten. The rest, with
// stack traces, can outweigh a small model's weights.
bool is_dropped_note(const std::pair<const std::string, std::string>& note) {
  const std::string& key = note.first;
  if (key == "pkg.torch.onnx.name_scopes") return false;
  return key == kSourceWeightKey || key == "namespace" || key.starts_with("pkg.torch.") ||
         key.starts_with("pkg.onnxscript.");
}

// Copies of one constant come to go by one name in every graph, so the file holds it once.
void tidy(Graph& graph, std::unordered_map<const void*, std::string>& first_names) {
  std::map<std::string, Constant> kept;
  for (const ValueInfo& output : graph.outputs) {
    if (const auto found = graph.constants.find(output.name); found != graph.constants.end())
      kept.insert(*found);
  }
  for (Node& node : graph.nodes) {
    std::erase_if(node.metadata, is_dropped_note);
    for (std::string& input : node.inputs) {
      const auto found = graph.constants.find(input);
      if (found == graph.constants.end()) continue;
      input = first_names.try_emplace(found->second.identity(), input).first->second;
      kept.emplace(input, found->second);
    }
    edit_subgraphs(node, [&](Graph& subgraph) { tidy(subgraph, first_names); });
  }
  graph.constants = std::move(kept);
}

}  // namespace

void prepare_for_export(Model& model, const Plan& plan) {
  std::unordered_map<const void*, std::string> first_names;
  tidy(model.graph, first_names);
  set_versions(model);
  define_layer_functions(model);
  model.metadata[kPlanKey] = plan.toml;
  model.metadata[kFormatVersionKey] = std::to_string(kFormatVersion);
}

std::vector<std::string> file_warnings(const Annotations& annotations) {
  if (std::ranges::none_of(annotations.layers, &Arithmetic::is_tenstorrent, &Annotation::arithmetic))
    return {};
  return {
      "ONNX cannot spell the matrix engine's summation: other runtimes compute the nearest float form, with "
      "the "
      "same rounded operands and float32 sums"};
}

void require_no_calibration(const Annotations& annotations, const Plan& plan, std::string_view advice) {
  const auto found = std::ranges::find_if(annotations.layers, &Annotation::needs_data);
  if (found == annotations.layers.end()) return;
  fail(R"(plan "{}" needs calibration data, for the rule at {} on layer "{}"; {})", plan.name, found->rule,
       found->layer.name, advice);
}

std::vector<std::string> apply_plan(Model& model, const Plan& plan, Annotations* applied) {
  const std::vector<std::string> unprepared = apply_preparation(model.graph, plan.preparation);
  Annotations annotations = annotate(model.graph, plan, false);
  annotations.warnings.insert(annotations.warnings.begin(), unprepared.begin(), unprepared.end());
  require_no_calibration(annotations, plan, "quantize the model with --calib first, and run the result");
  tune_without_data(model.graph, annotations);
  convert(model.graph, annotations, {}, nullptr);
  prepare_for_export(model, plan);
  import_model(model);
  simplify(model.graph);
  if (applied != nullptr) *applied = annotations;
  return std::move(annotations.warnings);
}

}  // namespace bitwright
