// The command line's grammar and help. CLI11 is slow to compile, so only this file includes it.
#include <CLI/CLI.hpp>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "bitwright/detail/arguments.h"
#include "commands.h"
#include "json.h"
#include "progress.h"
#include "ranks.h"

namespace bitwright::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;
constexpr int kBudgetNotMet = 3;

constexpr const char* kDataHelp = R"(

DATA is an .npz, .safetensors or .npy file, a folder of them, ONNX's test_data_set_*
folders, or a folder of JPEG and PNG images. Arrays are named after the model's inputs.
Samples stacked along a first axis are split to fit the model.)";

// METRIC=VALUE. The library knows the metrics.
Budget parse_budget(const std::string& text) {
  const std::size_t equals = text.rfind('=');
  if (equals != std::string::npos && equals > 0 && equals + 1 < text.size()) {
    char* end = nullptr;
    const double value = std::strtod(&text[equals + 1], &end);
    if (*end == '\0' && std::isfinite(value)) return {text.substr(0, equals), value};
  }
  throw CLI::ValidationError("--budget", '"' + text +
                                             "\" is not METRIC=VALUE, such as cosine=0.999; "
                                             "the metrics are sqnr, cosine, pcc, top1, kl");
}

/// One subcommand's options.
class Subcommand {
 public:
  Subcommand(CLI::App& app, Arguments& arguments, void (*command)(const Arguments&), const std::string& name,
             const std::string& summary, const std::string& examples)
      : app_(*app.add_subcommand(name, summary)), arguments_(arguments) {
    app_.footer("Examples:" + examples);
    app_.callback([command, &arguments] { command(arguments); });
    app_.add_flag("--json", arguments.json, "Print only JSON on standard output");
  }

  Subcommand& option(const std::string& names, std::string& value, const std::string& kind,
                     const std::string& help, bool required = false) {
    // An unset shell variable must not pass for an option that was left out.
    const auto not_empty = [](const std::string& given) {
      return std::string(given.empty() ? "it is empty" : "");
    };
    app_.add_option(names, value, help)->type_name(kind)->required(required)->check(not_empty);
    return *this;
  }

  Subcommand& required(const std::string& names, std::string& value, const std::string& kind,
                       const std::string& help) {
    return option(names, value, kind, help, true);
  }

  Subcommand& flag(const std::string& names, bool& value, const std::string& help) {
    app_.add_flag(names, value, help);
    return *this;
  }

  /// Follows the option --plan.
  Subcommand& searches() {
    const auto set_budget = [&budget = arguments_.budget](const std::vector<std::string>& texts) {
      for (const std::string& text : texts) budget.push_back(parse_budget(text));
    };
    CLI::Option* const budget =
        app_.add_option_function<std::vector<std::string>>(
                "--budget", set_budget,
                "Search for the cheapest plan within this: sqnr, cosine, pcc, top1 or kl")
            ->type_name("METRIC=VALUE")
            ->allow_extra_args(false)
            ->excludes("--plan");
    app_.add_option("--minimize", arguments_.minimize, "The cost of a plan (default: latency)")
        ->type_name("latency|size")
        ->check(CLI::IsMember({"latency", "size"}).description(""))
        ->needs(budget);
    return *this;
  }

  /// The options of every subcommand that runs a model on data.
  Subcommand& computes() {
    ImageOptions& images = arguments_.images;
    const CLI::Validator count = CLI::Range(0, 65535).description("");
    const std::string group = "Image folders";
    app_.add_option("--threads", arguments_.threads, "Threads to use (default: every core)")
        ->type_name("N")
        ->check(count);
    const auto set_limit = [&limit = arguments_.memory_limit](const std::string& size) {
      try {
        limit = detail::parse_memory_size(size);
      } catch (const Error& error) {
        throw CLI::ValidationError("--memory-limit", error.what());
      }
    };
    app_.add_option_function<std::string>("--memory-limit", set_limit,
                                          "Keep resident memory under this, such as 512M or 2G")
        ->type_name("SIZE");
    app_.add_option("--resize", images.resize, "Resize the shorter side to this (default: the crop)")
        ->type_name("PIXELS")
        ->check(count)
        ->group(group);
    app_.add_option("--crop", images.crop, "Keep a central square (default: the model's size)")
        ->type_name("PIXELS")
        ->check(count)
        ->group(group);
    app_.add_option("--mean", images.mean, "Subtract this from pixels scaled to 0..1")
        ->type_name("R,G,B")
        ->delimiter(',')
        ->allow_extra_args(false)
        ->group(group);
    app_.add_option("--deviation", images.deviation, "Then divide by this; one value serves all channels")
        ->type_name("R,G,B")
        ->delimiter(',')
        ->allow_extra_args(false)
        ->group(group);
    app_.footer(app_.get_footer() + kDataHelp);
    return *this;
  }

 private:
  CLI::App& app_;
  Arguments& arguments_;
};

void add_subcommands(CLI::App& app, Arguments& args) {
  const std::string plan_at_load = "Apply a plan that needs no data to a float model";
  const std::string target = "The card to estimate for: wormhole, blackhole or a file (default: the plan's)";
  const std::string report = "Also write a report, as one HTML file that needs no network";

  Subcommand(app, args, quantize_on_ranks, "quantize",
             "Write a smaller, faster model, and measure what it lost", R"(
  bitwright quantize model.onnx -o small.onnx
  bitwright quantize model.onnx -o small.onnx --calib calib.npz --eval test.npz
  bitwright quantize model.onnx -o small.onnx --calib calib.npz --budget cosine=0.999
  bitwright quantize resnet.onnx -o small.onnx --plan int8-static --calib photos/ \
      --resize 256 --mean 0.485,0.456,0.406 --deviation 0.229,0.224,0.225)")
      .required("MODEL", args.model, "", "The float ONNX model")
      .required("-o,--output", args.output, "OUT.onnx", "The model to write")
      .option("--plan", args.plan, "NAME|FILE", "A built-in plan or a TOML file (default: int8)")
      .option("--calib", args.calib, "DATA", "Samples that set the activations' scales")
      .option("--eval", args.eval, "DATA", "Samples on which to measure accuracy")
      .searches()
      .option("--target", args.target, "NAME|FILE",
              "Search for cpu (the default), onnxruntime, tenstorrent, cadence or a file; "
              "with a plan, the card to estimate for")
      .option("--save-plan", args.save_plan, "OUT.toml", "Also write the plan that was used")
      .option("--report", args.report, "OUT.html", report)
      .option("--checkpoint", args.checkpoint, "FILE",
              "Record the work here; the same command resumes from it")
      .computes();

  Subcommand(app, args, run_command, "run", "Run a model, and save its outputs", R"(
  bitwright run small.onnx --input test.npz -o out.npz
  bitwright run model.onnx --plan int8 --input test.npz -o out.npz)")
      .required("MODEL", args.model, "", "The ONNX model")
      .required("--input", args.input, "DATA", "The model's inputs")
      .required("-o,--output", args.output, "OUT.npz", "Gets one array for each output, under its name")
      .option("--plan", args.plan, "NAME|FILE", plan_at_load)
      .computes();

  Subcommand(app, args, compare_command, "compare", "Measure one model against another, layer by layer", R"(
  bitwright compare model.onnx small.onnx --input test.npz)")
      .required("MODEL", args.model, "", "The reference model")
      .required("OTHER", args.other, "", "The model to measure")
      .required("--input", args.input, "DATA", "Samples to run through both")
      .option("--report", args.report, "OUT.html", report)
      .computes();

  Subcommand(app, args, bench_command, "bench", "Measure latency and memory", R"(
  bitwright bench small.onnx --threads 2
  bitwright bench model.onnx --plan int8 --input sample.npz --profile
  bitwright bench small.onnx --baseline before.json --save after.json)")
      .required("MODEL", args.model, "", "The ONNX model")
      .option("--input", args.input, "DATA", "Its first batch is timed (default: made-up inputs)")
      .option("--plan", args.plan, "NAME|FILE", plan_at_load)
      .flag("--profile", args.profile, "Also give each step's time, and its share of its own limit")
      .option("--save", args.save, "OUT.json", "Keep this benchmark, to compare a later one with")
      .option("--baseline", args.baseline, "FILE", "Show what has changed since a saved benchmark")
      .computes();

  Subcommand(app, args, inspect_command, "inspect", "Describe a model, and what a plan would do to it", R"(
  bitwright inspect model.onnx
  bitwright inspect model.onnx --plan int8
  bitwright inspect model.onnx --plan tenstorrent/default --json)")
      .required("MODEL", args.model, "", "The ONNX model")
      .option("--plan", args.plan, "NAME|FILE", "Show which rule claims each layer")
      .option("--target", args.target, "NAME|FILE", target);

  Subcommand(app, args, plans_command, "plans", "List the built-in plans, or print one as TOML", R"(
  bitwright plans
  bitwright plans int8 > mine.toml)")
      .option("NAME", args.plan, "", "The plan to print");

  const Subcommand formats(app, args, formats_command, "formats",
                           "List the number formats that a plan can name", R"(
  bitwright formats --json)");
}

int report_failure(const std::string& message, bool json) {
  std::fprintf(stderr, "error: %s\n", message.c_str());
  if (json) Json::object({{"error", message}}).print();
  return kFailure;
}

int run(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Quantizes ONNX models, and runs them on the CPU.", "bitwright");
  app.get_formatter()->column_width(32);
  app.set_version_flag("--version", "bitwright " + version());
  app.require_subcommand(0, 1);
  add_subcommands(app, arguments);
  app.footer(R"(Start with:
  bitwright quantize model.onnx -o small.onnx

`bitwright SUBCOMMAND --help` gives options and examples.
Exit status: 0 done, 1 bad input or failure, 2 wrong usage, 3 budget not met.)");
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) {
      std::fputs(app.help().c_str(), stderr);
      return kWrongUsage;
    }
    return std::fflush(stdout) == 0 ? 0 : report_failure("cannot write to standard output", false);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  } catch (const Interrupted&) {
    return kFailure;
  } catch (const BudgetNotMet& refusal) {
    report_failure(refusal.what(), false);
    if (arguments.json) Json(refusal).print();
    return kBudgetNotMet;
  } catch (const std::bad_alloc&) {
    return report_failure("out of memory", arguments.json);
  } catch (const std::exception& error) {
    return report_failure(error.what(), arguments.json);
  }
}

}  // namespace
}  // namespace bitwright::cli

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // a write past `ulimit -f` then fails as one to a full disk does
  const int status = bitwright::cli::settle_with_ranks(bitwright::cli::run(argc, argv));
  bitwright::cli::raise_deferred_signal();
  return status;
}
