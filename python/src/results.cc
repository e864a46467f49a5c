// The records that jobs return. _results.py copies each into its namesake.
#include "bindings.h"

namespace bitwright::python {
namespace {

void bind_reports(nb::module_& module) {
  nb::class_<Accuracy>(module, "Accuracy")
      .def_ro("name", &Accuracy::name)
      .def_ro("sqnr", &Accuracy::sqnr)
      .def_ro("cosine", &Accuracy::cosine)
      .def_ro("pcc", &Accuracy::pcc)
      .def_ro("gain", &Accuracy::gain)
      .def_ro("max_error", &Accuracy::max_error)
      .def_ro("top1", &Accuracy::top1);
  nb::class_<LayerPlan>(module, "LayerPlan")
      .def_ro("name", &LayerPlan::name)
      .def_ro("pattern", &LayerPlan::pattern)
      .def_ro("rule", &LayerPlan::rule)
      .def_ro("weights", &LayerPlan::weights)
      .def_ro("activations", &LayerPlan::activations)
      .def_ro("outputs", &LayerPlan::outputs)
      .def_ro("weight_count", &LayerPlan::weight_count)
      .def_ro("reason", &LayerPlan::reason);
  nb::class_<Report>(module, "Report")
      .def_ro("plan", &Report::plan)
      .def_ro("source_bytes", &Report::source_bytes)
      .def_ro("output_bytes", &Report::output_bytes)
      .def_ro("calibration_samples", &Report::calibration_samples)
      .def_ro("evaluation_samples", &Report::evaluation_samples)
      .def_ro("measured_on", &Report::measured_on)
      .def_ro("outputs", &Report::outputs)
      .def_ro("layers", &Report::layers)
      .def_ro("search", &Report::search)
      .def_ro("tenstorrent", &Report::tenstorrent)
      .def_ro("warnings", &Report::warnings);
  nb::class_<Comparison>(module, "Comparison")
      .def_ro("samples", &Comparison::samples)
      .def_ro("outputs", &Comparison::outputs)
      .def_ro("layers", &Comparison::layers)
      .def_ro("warnings", &Comparison::warnings);
}

void bind_tenstorrent(nb::module_& module) {
  nb::class_<TtnnSettings>(module, "TtnnSettings")
      .def_ro("role", &TtnnSettings::role)
      .def_ro("weight_dtype", &TtnnSettings::weight_dtype)
      .def_ro("bias_dtype", &TtnnSettings::bias_dtype)
      .def_ro("activation_dtype", &TtnnSettings::activation_dtype)
      .def_ro("output_dtype", &TtnnSettings::output_dtype)
      .def_ro("math_fidelity", &TtnnSettings::math_fidelity)
      .def_ro("fp32_dest_acc_en", &TtnnSettings::fp32_dest_acc_en)
      .def_ro("packer_l1_acc", &TtnnSettings::packer_l1_acc)
      .def_ro("k_block_tiles", &TtnnSettings::k_block_tiles)
      .def_ro("k_chunk_size", &TtnnSettings::k_chunk_size)
      .def_ro("emulation", &TtnnSettings::emulation);
  nb::class_<TenstorrentEstimate>(module, "TenstorrentEstimate")
      .def_ro("name", &TenstorrentEstimate::name)
      .def_ro("cycles", &TenstorrentEstimate::cycles)
      .def_ro("bytes_moved", &TenstorrentEstimate::bytes_moved)
      .def_ro("weight_bytes", &TenstorrentEstimate::weight_bytes)
      .def_ro("allocated_bytes", &TenstorrentEstimate::allocated_bytes)
      .def_ro("free_bytes", &TenstorrentEstimate::free_bytes);
  nb::class_<TenstorrentReport>(module, "TenstorrentReport")
      .def_ro("notes", &TenstorrentReport::notes)
      .def_ro("settings", &TenstorrentReport::settings)
      .def_ro("estimate", &TenstorrentReport::estimate)
      .def_ro("layer_estimates", &TenstorrentReport::layer_estimates);
}

void bind_descriptions(nb::module_& module) {
  nb::class_<LayerRole>(module, "LayerRole")
      .def_ro("name", &LayerRole::name)
      .def_ro("role", &LayerRole::role)
      .def_ro("fused", &LayerRole::fused)
      .def_ro("reason", &LayerRole::reason);
  nb::class_<NodePlan>(module, "NodePlan")
      .def_ro("name", &NodePlan::name)
      .def_ro("op", &NodePlan::op)
      .def_ro("pattern", &NodePlan::pattern)
      .def_ro("rule", &NodePlan::rule)
      .def_ro("reason", &NodePlan::reason);
  nb::class_<ModelSummary>(module, "ModelSummary")
      .def_ro("producer", &ModelSummary::producer)
      .def_ro("opset", &ModelSummary::opset)
      .def_ro("file_bytes", &ModelSummary::file_bytes)
      .def_ro("weight_count", &ModelSummary::weight_count)
      .def_ro("inputs", &ModelSummary::inputs)
      .def_ro("outputs", &ModelSummary::outputs)
      .def_ro("operators", &ModelSummary::operators)
      .def_ro("unsupported", &ModelSummary::unsupported)
      .def_ro("saved_plan", &ModelSummary::saved_plan)
      .def_ro("roles", &ModelSummary::roles)
      .def_ro("layers", &ModelSummary::layers)
      .def_ro("nodes", &ModelSummary::nodes)
      .def_ro("kept_whole", &ModelSummary::kept_whole)
      .def_ro("tenstorrent", &ModelSummary::tenstorrent)
      .def_ro("warnings", &ModelSummary::warnings);
  nb::class_<PlanInfo>(module, "PlanInfo")
      .def_ro("name", &PlanInfo::name)
      .def_ro("description", &PlanInfo::description)
      .def_ro("toml", &PlanInfo::toml);
  nb::class_<FormatInfo>(module, "FormatInfo")
      .def_ro("name", &FormatInfo::name)
      .def_ro("bits", &FormatInfo::bits)
      .def_ro("description", &FormatInfo::description);
}

void bind_findings(nb::module_& module) {
  nb::class_<Verdict>(module, "Verdict")
      .def_ro("metric", &Verdict::metric)
      .def_ro("output", &Verdict::output)
      .def_ro("budget", &Verdict::budget)
      .def_ro("value", &Verdict::value)
      .def_ro("low", &Verdict::low)
      .def_ro("high", &Verdict::high)
      .def_ro("met", &Verdict::met)
      .def_ro("certain", &Verdict::certain);
  nb::class_<PlanPoint>(module, "PlanPoint")
      .def_ro("name", &PlanPoint::name)
      .def_ro("cost", &PlanPoint::cost)
      .def_ro("values", &PlanPoint::values)
      .def_ro("samples", &PlanPoint::samples)
      .def_ro("meets", &PlanPoint::meets)
      .def_ro("chosen", &PlanPoint::chosen);
  nb::class_<FormatEffect>(module, "FormatEffect")
      .def_ro("format", &FormatEffect::format)
      .def_ro("cost", &FormatEffect::cost)
      .def_ro("layer_sqnr", &FormatEffect::layer_sqnr)
      .def_ro("sqnr", &FormatEffect::sqnr)
      .def_ro("share", &FormatEffect::share)
      .def_ro("measured", &FormatEffect::measured);
  nb::class_<LayerSensitivity>(module, "LayerSensitivity")
      .def_ro("name", &LayerSensitivity::name)
      .def_ro("pattern", &LayerSensitivity::pattern)
      .def_ro("formats", &LayerSensitivity::formats)
      .def_ro("chosen", &LayerSensitivity::chosen)
      .def_ro("bytes", &LayerSensitivity::bytes)
      .def_ro("seconds", &LayerSensitivity::seconds);
  nb::class_<SearchReport>(module, "SearchReport")
      .def_ro("target", &SearchReport::target)
      .def_ro("minimize", &SearchReport::minimize)
      .def_ro("cost_unit", &SearchReport::cost_unit)
      .def_ro("cost", &SearchReport::cost)
      .def_ro("float_cost", &SearchReport::float_cost)
      .def_ro("timed_shapes", &SearchReport::timed_shapes)
      .def_ro("verdicts", &SearchReport::verdicts)
      .def_ro("selection_samples", &SearchReport::selection_samples)
      .def_ro("attempts", &SearchReport::attempts)
      .def_ro("curve", &SearchReport::curve)
      .def_ro("layers", &SearchReport::layers)
      .def_ro("plan", &SearchReport::plan);
}

}  // namespace

void bind_results(nb::module_& module) {
  nb::class_<MemoryStats>(module, "MemoryStats")
      .def_ro("resident_bytes", &MemoryStats::resident_bytes)
      .def_ro("peak_bytes", &MemoryStats::peak_bytes)
      .def_ro("limit_bytes", &MemoryStats::limit_bytes)
      .def_ro("free_bytes", &MemoryStats::free_bytes)
      .def_ro("evictions", &MemoryStats::evictions)
      .def_ro("reloads", &MemoryStats::reloads);
  bind_tenstorrent(module);
  bind_findings(module);
  bind_reports(module);
  bind_descriptions(module);
}

}  // namespace bitwright::python
