// The library's records as JSON, each under the names of its fields.
#include "json.h"

namespace bitwright::cli {

Json::Json(const Accuracy& accuracy)
    : Json(object({{"name", accuracy.name},
                   {"sqnr", accuracy.sqnr},
                   {"cosine", accuracy.cosine},
                   {"pcc", accuracy.pcc},
                   {"gain", accuracy.gain},
                   {"max_error", accuracy.max_error},
                   {"top1", accuracy.top1}})) {}

Json::Json(const Comparison& comparison)
    : Json(object({{"samples", comparison.samples},
                   {"outputs", comparison.outputs},
                   {"layers", comparison.layers},
                   {"warnings", comparison.warnings}})) {}

Json::Json(const FormatEffect& effect)
    : Json(object({{"format", effect.format},
                   {"cost", effect.cost},
                   {"layer_sqnr", effect.layer_sqnr},
                   {"sqnr", effect.sqnr},
                   {"share", effect.share},
                   {"measured", effect.measured}})) {}

Json::Json(const FormatInfo& format)
    : Json(object({{"name", format.name}, {"bits", format.bits}, {"description", format.description}})) {}

Json::Json(const LayerPlan& layer)
    : Json(object({{"name", layer.name},
                   {"pattern", layer.pattern},
                   {"rule", layer.rule},
                   {"weights", layer.weights},
                   {"activations", layer.activations},
                   {"outputs", layer.outputs},
                   {"weight_count", layer.weight_count},
                   {"reason", layer.reason}})) {}

Json::Json(const LayerRole& layer)
    : Json(object(
          {{"name", layer.name}, {"role", layer.role}, {"fused", layer.fused}, {"reason", layer.reason}})) {}

Json::Json(const LayerSensitivity& layer)
    : Json(object({{"name", layer.name},
                   {"pattern", layer.pattern},
                   {"formats", layer.formats},
                   {"chosen", layer.chosen},
                   {"bytes", layer.bytes},
                   {"seconds", layer.seconds}})) {}

Json::Json(const MemoryStats& stats)
    : Json(object({{"resident_bytes", stats.resident_bytes},
                   {"peak_bytes", stats.peak_bytes},
                   {"limit_bytes", stats.limit_bytes},
                   {"free_bytes", stats.free_bytes},
                   {"evictions", stats.evictions},
                   {"reloads", stats.reloads}})) {}

Json::Json(const ModelSummary& model)
    : Json(object({{"producer", model.producer},
                   {"opset", model.opset},
                   {"file_bytes", model.file_bytes},
                   {"weight_count", model.weight_count},
                   {"inputs", model.inputs},
                   {"outputs", model.outputs},
                   {"operators", model.operators},
                   {"unsupported", model.unsupported},
                   {"saved_plan", model.saved_plan},
                   {"roles", model.roles},
                   {"layers", model.layers},
                   {"nodes", model.nodes},
                   {"kept_whole", model.kept_whole},
                   {"tenstorrent", model.tenstorrent},
                   {"warnings", model.warnings}})) {}

Json::Json(const NodePlan& node)
    : Json(object({{"name", node.name},
                   {"op", node.op},
                   {"pattern", node.pattern},
                   {"rule", node.rule},
                   {"reason", node.reason}})) {}

Json::Json(const PlanInfo& plan)
    : Json(object({{"name", plan.name}, {"description", plan.description}, {"toml", plan.toml}})) {}

Json::Json(const PlanPoint& point)
    : Json(object({{"name", point.name},
                   {"cost", point.cost},
                   {"values", point.values},
                   {"samples", point.samples},
                   {"meets", point.meets},
                   {"chosen", point.chosen}})) {}

Json::Json(const Report& report)
    : Json(object({{"plan", report.plan},
                   {"source_bytes", report.source_bytes},
                   {"output_bytes", report.output_bytes},
                   {"calibration_samples", report.calibration_samples},
                   {"evaluation_samples", report.evaluation_samples},
                   {"measured_on", report.measured_on},
                   {"outputs", report.outputs},
                   {"layers", report.layers},
                   {"search", report.search},
                   {"tenstorrent", report.tenstorrent},
                   {"warnings", report.warnings}})) {}

Json::Json(const SearchReport& search)
    : Json(object({{"target", search.target},
                   {"minimize", search.minimize},
                   {"cost_unit", search.cost_unit},
                   {"cost", search.cost},
                   {"float_cost", search.float_cost},
                   {"timed_shapes", search.timed_shapes},
                   {"verdicts", search.verdicts},
                   {"selection_samples", search.selection_samples},
                   {"attempts", search.attempts},
                   {"curve", search.curve},
                   {"layers", search.layers},
                   {"plan", search.plan}})) {}

Json::Json(const TenstorrentEstimate& estimate)
    : Json(object({{"name", estimate.name},
                   {"cycles", estimate.cycles},
                   {"bytes_moved", estimate.bytes_moved},
                   {"weight_bytes", estimate.weight_bytes},
                   {"allocated_bytes", estimate.allocated_bytes},
                   {"free_bytes", estimate.free_bytes}})) {}

Json::Json(const TenstorrentReport& report)
    : Json(object({{"notes", report.notes},
                   {"settings", report.settings},
                   {"estimate", report.estimate},
                   {"layer_estimates", report.layer_estimates}})) {}

Json::Json(const TtnnSettings& settings)
    : Json(object({{"role", settings.role},
                   {"weight_dtype", settings.weight_dtype},
                   {"bias_dtype", settings.bias_dtype},
                   {"activation_dtype", settings.activation_dtype},
                   {"output_dtype", settings.output_dtype},
                   {"math_fidelity", settings.math_fidelity},
                   {"fp32_dest_acc_en", settings.fp32_dest_acc_en},
                   {"packer_l1_acc", settings.packer_l1_acc},
                   {"k_block_tiles", settings.k_block_tiles},
                   {"k_chunk_size", settings.k_chunk_size},
                   {"emulation", settings.emulation}})) {}

Json::Json(const Verdict& verdict)
    : Json(object({{"metric", verdict.metric},
                   {"output", verdict.output},
                   {"budget", verdict.budget},
                   {"value", verdict.value},
                   {"low", verdict.low},
                   {"high", verdict.high},
                   {"met", verdict.met},
                   {"certain", verdict.certain}})) {}

Json::Json(const BudgetNotMet& refusal)
    : Json(object(
          {{"error", std::string(refusal.what())}, {"best", refusal.best()}, {"layers", refusal.layers()}})) {
}

Json::Json(const Dimension& axis)
    : Json(axis.size || axis.name.empty() ? Json(axis.size) : Json(axis.name)) {}

Json::Json(const ValueInfo& value)
    : Json(object(
          {{"name", value.name}, {"dtype", std::string(dtype_name(value.dtype))}, {"shape", value.shape}})) {}

Json::Json(const TensorMap& arrays) {
  std::vector<Json> values;
  for (const auto& [name, tensor] : arrays) {
    values.push_back(object(
        {{"name", name}, {"dtype", std::string(dtype_name(tensor.dtype()))}, {"shape", tensor.shape()}}));
  }
  *this = array(values);
}

}  // namespace bitwright::cli
