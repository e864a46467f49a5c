#include <algorithm>
#include <chrono>
#include <fstream>

#include "commands.h"
#include "json.h"
#include "progress.h"
#include "text.h"

namespace bitwright::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kSecondsToMeasure = 1;
constexpr std::size_t kFewestRuns = 5;
constexpr std::size_t kMostRuns = 2000;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// The seconds that each run took, in rising order.
std::vector<double> time_runs(const Session& session, const TensorMap& inputs) {
  ProgressLine progress;
  progress.update("timing", 0, 0);
  TensorMap outputs;
  session.run_into(inputs, outputs);  // the first run plans memory and packs weights
  std::vector<double> times;
  const Clock::time_point start = Clock::now();
  while (times.size() < kFewestRuns ||
         (times.size() < kMostRuns && seconds_since(start) < kSecondsToMeasure)) {
    const Clock::time_point before = Clock::now();
    session.run_into(inputs, outputs);
    times.push_back(seconds_since(before));
  }
  std::ranges::sort(times);
  return times;
}

/// getrusage would report the parent's peak if that were higher.
std::uint64_t peak_memory_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  std::uint64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

struct OperatorTime {
  std::string op;
  std::int64_t steps = 0;
  double seconds = 0;
};

/// The slowest comes first.
std::vector<OperatorTime> by_operator(const std::vector<StepTime>& steps) {
  std::vector<OperatorTime> totals;
  for (const StepTime& step : steps) {
    auto total = std::ranges::find(totals, step.op, &OperatorTime::op);
    if (total == totals.end()) total = totals.insert(total, {step.op});
    total->steps += 1;
    total->seconds += step.seconds;
  }
  std::ranges::sort(totals, std::greater(), &OperatorTime::seconds);
  return totals;
}

void print_profile(const std::vector<StepTime>& steps) {
  double total = 0;
  for (const StepTime& step : steps) total += step.seconds;
  const auto milliseconds = [](double seconds) { return fmt::format("{:.3f}", 1e3 * seconds); };
  const auto share = [&](double seconds) { return fmt::format("{:.1f}%", 100 * seconds / total); };

  fmt::print("\nEach step's best time, in order:\n");
  Table by_step("rrlll");
  by_step.add({"ms", "share", "operator", "shape", "step"});
  for (const StepTime& step : steps) {
    by_step.add({milliseconds(step.seconds), share(step.seconds), step.op, to_string(step.shape), step.name});
  }
  by_step.print();

  fmt::print("\nBy operator:\n");
  Table totals("rrlr");
  totals.add({"ms", "share", "operator", "steps"});
  for (const OperatorTime& row : by_operator(steps)) {
    totals.add({milliseconds(row.seconds), share(row.seconds), row.op, std::to_string(row.steps)});
  }
  totals.print();
}

void add_profile(const std::vector<StepTime>& steps, Json::Fields& fields) {
  std::vector<Json> by_step;
  for (const StepTime& step : steps) {
    by_step.push_back(Json::object(
        {{"name", step.name}, {"op", step.op}, {"shape", step.shape}, {"ms", 1e3 * step.seconds}}));
  }
  std::vector<Json> totals;
  for (const OperatorTime& row : by_operator(steps)) {
    totals.push_back(Json::object({{"op", row.op}, {"steps", row.steps}, {"ms", 1e3 * row.seconds}}));
  }
  fields.emplace_back("steps", by_step);
  fields.emplace_back("operators", totals);
}

}  // namespace

void bench_command(const Arguments& arguments) {
  const Clock::time_point start = Clock::now();
  const Session session(arguments.model, {.threads = arguments.threads, .plan = arguments.plan});
  const double load_ms = 1e3 * seconds_since(start);
  const Data data =
      arguments.input.empty() ? Data::made_up() : Data::from_path(arguments.input, arguments.images);
  const Batch batch = data.first(session.get_inputs(), Stacks::whole);

  const std::vector<double> times = time_runs(session, batch.arrays);
  const double best_ms = 1e3 * times.front();
  const double median_ms = 1e3 * times[times.size() / 2];
  const std::uint64_t memory = peak_memory_bytes();
  std::vector<StepTime> steps;
  if (arguments.profile) steps = session.profile(batch.arrays, static_cast<int>(times.size()));

  print_warnings(session.warnings());
  if (arguments.json) {
    Json::Fields fields = {{"threads", session.threads()}, {"instruction_set", instruction_set()},
                           {"measured_on", batch.origin},  {"inputs", batch.arrays},
                           {"load_ms", load_ms},           {"runs", times.size()},
                           {"best_ms", best_ms},           {"median_ms", median_ms},
                           {"peak_memory_bytes", memory},  {"warnings", session.warnings()}};
    if (arguments.profile) add_profile(steps, fields);
    return Json::object(fields).print();
  }
  fmt::print("{} on {}, with {} and {}\n", arguments.model, batch.origin,
             counted(session.threads(), "thread"), instruction_set());
  Table table("ll");
  for (const auto& [name, tensor] : batch.arrays) table.add({"input", name + " " + type_text(tensor)});
  table.add({"latency", fmt::format("{:.3f} ms median, {:.3f} ms best, of {}", median_ms, best_ms,
                                    counted(std::ssize(times), "run"))});
  table.add({"loading", fmt::format("{:.1f} ms", load_ms)});
  table.add({"peak memory", bytes_text(memory)});
  table.print();
  if (arguments.profile) print_profile(steps);
}

}  // namespace bitwright::cli
