// quantize, compare and inspect, with their data and results.
#include <nanobind/stl/function.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"

namespace bitwright::python {
namespace {

namespace fs = std::filesystem;

/// Python only notes a Ctrl-C while we compute. Asking at each unit of work turns it into an exception.
Progress interruptible(const Progress& progress) {
  return [progress](std::string_view stage, std::int64_t done, std::int64_t total) {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (progress) progress(stage, done, total);
  };
}

Data data_from_path(const fs::path& path, int resize, int crop, std::vector<float> mean,
                    std::vector<float> deviation) {
  return Data::from_path(path, {resize, crop, std::move(mean), std::move(deviation)});
}

Report run_quantize(const fs::path& model, const fs::path& output, const std::string& plan,
                    const std::optional<Data>& calib, const std::optional<Data>& eval, int threads,
                    const std::optional<Progress>& progress, const std::string& target,
                    const std::optional<fs::path>& report, const std::optional<fs::path>& checkpoint,
                    const std::vector<Budget>& budget, const std::string& minimize,
                    const std::optional<fs::path>& save_plan, std::uint64_t memory_limit) {
  return quantize(model, output,
                  {.plan = plan,
                   .calib = calib,
                   .eval = eval,
                   .threads = threads,
                   .progress = interruptible(progress.value_or(nullptr)),
                   .target = target,
                   .budget = budget,
                   .minimize = minimize,
                   .save_plan = save_plan.value_or(""),
                   .report = report.value_or(""),
                   .checkpoint = checkpoint.value_or(""),
                   .memory_limit = memory_limit});
}

Comparison run_compare(const fs::path& reference, const fs::path& other, const Data& data, int threads,
                       const std::optional<Progress>& progress, const std::optional<fs::path>& report,
                       std::uint64_t memory_limit) {
  return compare(reference, other, data,
                 {.threads = threads,
                  .progress = interruptible(progress.value_or(nullptr)),
                  .report = report.value_or(""),
                  .memory_limit = memory_limit});
}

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
  nb::class_<Cost>(module, "Cost")
      .def_ro("name", &Cost::name)
      .def_ro("cycles", &Cost::cycles)
      .def_ro("bytes_moved", &Cost::bytes_moved)
      .def_ro("weight_bytes", &Cost::weight_bytes)
      .def_ro("allocated_bytes", &Cost::allocated_bytes)
      .def_ro("free_bytes", &Cost::free_bytes);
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

}  // namespace

void bind_jobs(nb::module_& module) {
  bind_tenstorrent(module);
  bind_reports(module);
  bind_descriptions(module);
  nb::class_<Data>(module, "Data")
      .def_static("from_path", data_from_path, ReleaseGil())
      .def_static("from_batches", Data::from_batches)
      .def_static("from_function", Data::from_function);
  module.def("quantize", run_quantize, ReleaseGil());
  module.def("compare", run_compare, ReleaseGil());
  module.def("inspect", inspect, ReleaseGil());
  module.def("plans", plans);
  module.def("formats", formats);
}

}  // namespace bitwright::python
