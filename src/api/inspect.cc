#include "bitwright/inspect.h"

#include <algorithm>

#include "base/float_mode.h"
#include "bitwright/detail/arguments.h"
#include "io/onnx.h"
#include "quantize/card/card_report.h"
#include "quantize/export/export.h"
#include "quantize/layers/layer_roles.h"
#include "quantize/plan/cadence_patterns.h"
#include "quantize/plan/engine_warnings.h"
#include "rewrite/import/import.h"
#include "rewrite/simplify.h"
#include "runtime/load.h"

namespace bitwright {
namespace {

// The model as its file has it.
ModelSummary summarize(const Model& model) {
  ModelSummary summary{.producer = model.producer, .file_bytes = model.file_bytes};
  if (const auto opset = model.opsets.find(""); opset != model.opsets.end()) summary.opset = opset->second;
  if (const auto saved = model.metadata.find(kPlanKey); saved != model.metadata.end())
    summary.saved_plan = saved->second;
  summary.inputs = model.graph.inputs;
  std::erase_if(summary.inputs,
                [&](const ValueInfo& input) { return model.graph.constants.contains(input.name); });
  summary.outputs = model.graph.outputs;

  std::unordered_set<const void*> counted;
  const auto count = [&](const Constant& constant) {
    const bool is_weight = constant.dtype() != DType::i64 && constant.dtype() != DType::boolean;
    if (is_weight && counted.insert(constant.identity()).second) summary.weight_count += constant.size();
  };
  for_each_graph(model.graph, [&](const Graph& graph) {
    for (const auto& [name, constant] : graph.constants) count(constant);
  });
  for_each_node(model.graph, [&](const Node& node) {
    ++summary.operators[qualified_op(node)];
    for (const auto& [key, attribute] : node.attributes) {
      if (const auto* const constant = std::get_if<Constant>(&attribute)) count(*constant);
    }
  });
  return summary;
}

}  // namespace

ModelSummary inspect(const std::filesystem::path& model, const InspectOptions& options) {
  const FloatScope standard_floats;
  if (options.plan.empty() && !options.target.empty()) fail("a target's estimate needs a plan");
  const std::optional<Card> card = find_target(options.target);
  const std::optional<Plan> rules =
      options.plan.empty() ? std::nullopt : std::optional(load_plan(options.plan));
  return with_context(model.string(), [&] {
    Model loaded = read_onnx(model);
    ModelSummary summary = summarize(loaded);
    import_model(loaded);
    summary.unsupported = find_unsupported(loaded);
    summary.warnings = engine_warnings(loaded.graph);
    if (!summary.unsupported.empty()) {
      if (rules)
        summary.warnings.emplace_back("the plan was not applied, as the model has unsupported parts");
      return summary;
    }
    simplify(loaded.graph);
    summary.roles = describe_roles(loaded.graph);
    if (!rules) return summary;
    summary.warnings = apply_preparation(loaded.graph, rules->preparation);
    Annotations annotations = annotate(loaded.graph, *rules, true);
    summary.layers = annotations.describe();
    summary.nodes = std::move(annotations.nodes);
    summary.kept_whole = operators_kept_whole(*rules);
    summary.warnings.insert(summary.warnings.end(), annotations.warnings.begin(), annotations.warnings.end());
    summary.tenstorrent = report_for_card(loaded.graph, annotations, card, {}, summary.warnings);
    return summary;
  });
}

std::vector<PlanInfo> plans() { return built_in_plans(); }

PlanInfo detail::plan_named(const std::string& name) {
  if (const PlanInfo* const found = find_built_in_plan(name)) return *found;
  fail(R"(unknown plan "{}"; did you mean "{}"?)", name, nearest_built_in_plan(name));
}

std::vector<FormatInfo> formats() {
  std::vector<FormatInfo> all;
  for (const NamedFormat& format : named_formats()) {
    all.push_back({format.name, bits_per_value(format), format.description});
  }
  return all;
}

}  // namespace bitwright
