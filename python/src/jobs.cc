// quantize, compare and inspect, with their data.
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
                    const std::optional<Data>& calib, const std::optional<Data>& eval,
                    const std::vector<Budget>& budget, const std::string& minimize, const std::string& target,
                    const std::optional<fs::path>& save_plan, const std::optional<fs::path>& report,
                    const std::optional<fs::path>& checkpoint, int threads, std::uint64_t memory_limit,
                    const std::optional<Progress>& progress) {
  return quantize(model, output,
                  {.plan = plan,
                   .calib = calib,
                   .eval = eval,
                   .budget = budget,
                   .minimize = minimize,
                   .target = target,
                   .save_plan = save_plan.value_or(""),
                   .report = report.value_or(""),
                   .checkpoint = checkpoint.value_or(""),
                   .threads = threads,
                   .memory_limit = memory_limit,
                   .progress = interruptible(progress.value_or(nullptr))});
}

Comparison run_compare(const fs::path& reference, const fs::path& other, const Data& data,
                       const std::optional<fs::path>& report, int threads, std::uint64_t memory_limit,
                       const std::optional<Progress>& progress) {
  return compare(reference, other, data,
                 {.report = report.value_or(""),
                  .threads = threads,
                  .memory_limit = memory_limit,
                  .progress = interruptible(progress.value_or(nullptr))});
}

ModelSummary run_inspect(const fs::path& model, const std::string& plan, const std::string& target) {
  return inspect(model, {.plan = plan, .target = target});
}

}  // namespace

void bind_jobs(nb::module_& module) {
  nb::class_<Data>(module, "Data")
      .def_static("from_path", data_from_path, ReleaseGil())
      .def_static("from_batches", Data::from_batches)
      .def_static("from_function", Data::from_function);
  module.def("quantize", run_quantize, ReleaseGil());
  module.def("compare", run_compare, ReleaseGil());
  module.def("inspect", run_inspect, ReleaseGil());
  module.def("plans", plans);
  module.def("formats", formats);
}

}  // namespace bitwright::python
