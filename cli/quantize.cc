#include <algorithm>

#include "commands.h"
#include "json.h"
#include "progress.h"
#include "search.h"
#include "tenstorrent.h"
#include "text.h"

namespace bitwright::cli {
namespace {

void print_report(const Report& report, const Arguments& arguments) {
  if (report.search) print_verdicts(*report.search, report.evaluation_samples);
  fmt::print("Wrote {}{}\n", arguments.output, report.search ? "" : " with the plan " + report.plan);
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
  if (report.calibration_samples > 0) {
    table.add({"calibrated", "on " + counted(report.calibration_samples, "sample")});
  } else if (!arguments.calib.empty()) {
    table.add({"calibrated", "nothing, as this plan needs no data for this model"});
  }
  table.print();

  if (report.search) {
    print_findings(*report.search);
  } else if (!report.outputs.empty()) {
    fmt::print("\nThe written file against the original, on {} ({}):\n", report.measured_on,
               report.evaluation_samples);
    print_accuracy("output", report.outputs);
    if (report.measured_on != "evaluation samples" && report.measured_on != "held-out samples")
      fmt::print("  Give --eval DATA to measure on real, unseen samples.\n");
  }
  if (!report.search) print_float_layers(report.layers);
  if (report.tenstorrent) print_card_summary(*report.tenstorrent);
  if (!arguments.save_plan.empty()) fmt::print("Wrote the plan {}\n", arguments.save_plan);
  if (!arguments.report.empty()) fmt::print("Wrote the report {}\n", arguments.report);
}

}  // namespace

void quantize_command(const Arguments& arguments) {
  const bool is_silent = arguments.cluster != nullptr && arguments.cluster->rank() != 0;
  ProgressLine progress(is_silent);
  QuantizeOptions options{.plan = arguments.plan,
                          .budget = arguments.budget,
                          .minimize = arguments.minimize,
                          .target = arguments.target,
                          .save_plan = arguments.save_plan,
                          .report = arguments.report,
                          .checkpoint = arguments.checkpoint,
                          .threads = arguments.threads,
                          .memory_limit = arguments.memory_limit,
                          .progress = progress.callback()};
  if (!arguments.calib.empty()) options.calib = Data::from_path(arguments.calib, arguments.images);
  if (!arguments.eval.empty()) options.eval = Data::from_path(arguments.eval, arguments.images);
  defer_signals();
  const Report report =
      detail::quantize_as_rank(arguments.cluster, arguments.model, arguments.output, options);
  progress.erase();
  if (is_silent) return;

  print_warnings(report.warnings);
  return arguments.json ? Json(report).with("output", arguments.output).print()
                        : print_report(report, arguments);
}

}  // namespace bitwright::cli
