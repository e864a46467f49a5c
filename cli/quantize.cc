#include <algorithm>

#include "commands.h"
#include "json.h"
#include "progress.h"
#include "tenstorrent.h"
#include "text.h"

namespace bitwright::cli {
namespace {

void print_report(const Report& report, const std::string& output) {
  fmt::print("Wrote {} with the plan {}\n", output, report.plan);
  const auto quantized = std::ranges::count_if(report.layers, [](const LayerPlan& layer) {
    return layer.weight_count > 0 && layer.weights != "f32" && layer.reason.empty();
  });
  const auto weighted =
      std::ranges::count_if(report.layers, [](const LayerPlan& layer) { return layer.weight_count > 0; });
  Table table("ll");
  table.add({"size",
             fmt::format("{} -> {} ({:.2f} of the original)", bytes_text(report.source_bytes),
                         bytes_text(report.output_bytes), 1.0 * report.output_bytes / report.source_bytes)});
  table.add({"quantized", fmt::format("{} of {} with weights", quantized, counted(weighted, "layer"))});
  if (report.calibration_samples > 0)
    table.add({"calibrated", "on " + counted(report.calibration_samples, "sample")});
  table.print();

  if (!report.outputs.empty()) {
    fmt::print("\nThe written file against the original, on {} ({}):\n", report.measured_on,
               report.evaluation_samples);
    print_accuracy("output", report.outputs);
    if (report.measured_on != "evaluation samples")
      fmt::print("  Give --eval DATA to measure on real, unseen samples.\n");
  }
  print_float_layers(report.layers);
  if (report.tenstorrent) print_card_summary(*report.tenstorrent);
}

}  // namespace

void quantize_command(const Arguments& arguments) {
  ProgressLine progress;
  QuantizeOptions options{
      .threads = arguments.threads, .progress = progress.callback(), .target = arguments.target};
  if (!arguments.plan.empty()) options.plan = arguments.plan;
  if (!arguments.calib.empty()) options.calib = Data::from_path(arguments.calib, arguments.images);
  if (!arguments.eval.empty()) options.eval = Data::from_path(arguments.eval, arguments.images);
  defer_signals();
  const Report report = quantize(arguments.model, arguments.output, options);
  progress.erase();

  print_warnings(report.warnings);
  if (!arguments.json) return print_report(report, arguments.output);
  Json::object({{"output", arguments.output},
                {"plan", report.plan},
                {"source_bytes", report.source_bytes},
                {"output_bytes", report.output_bytes},
                {"calibration_samples", report.calibration_samples},
                {"evaluation_samples", report.evaluation_samples},
                {"measured_on", report.measured_on},
                {"outputs", report.outputs},
                {"layers", report.layers},
                {"tenstorrent", card_json(report.tenstorrent)},
                {"warnings", report.warnings}})
      .print();
}

}  // namespace bitwright::cli
