#include "commands.h"
#include "json.h"
#include "progress.h"
#include "text.h"

namespace bitwright::cli {

void compare_command(const Arguments& arguments) {
  ProgressLine progress;
  if (!arguments.report.empty()) defer_signals();
  const Comparison result =
      compare(arguments.model, arguments.other, Data::from_path(arguments.input, arguments.images),
              {.report = arguments.report,
               .threads = arguments.threads,
               .memory_limit = arguments.memory_limit,
               .progress = progress.callback()});
  progress.erase();

  print_warnings(result.warnings);
  if (arguments.json) return Json(result).print();
  fmt::print("{} against {}, on {}:\n", arguments.other, arguments.model, counted(result.samples, "sample"));
  print_accuracy("output", result.outputs);
  if (!result.layers.empty()) {
    fmt::print("\nAfter each layer, with the error of those before it:\n");
    print_accuracy("layer", result.layers);
  }
  if (!arguments.report.empty()) fmt::print("\nWrote the report {}\n", arguments.report);
}

}  // namespace bitwright::cli
