#include <algorithm>
#include <chrono>

#include "bench_history.h"
#include "bench_profile.h"
#include "commands.h"
#include "json.h"
#include "progress.h"
#include "session.h"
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

}  // namespace

void bench_command(const Arguments& arguments) {
  const Clock::time_point start = Clock::now();
  const Session session = open_session(arguments);
  const double load_ms = 1e3 * seconds_since(start);
  const Data data =
      arguments.input.empty() ? Data::made_up() : Data::from_path(arguments.input, arguments.images);
  const Batch batch = data.first(session.get_inputs(), Stacks::whole);

  BenchHistory history(arguments, session, batch.arrays);
  const std::vector<double> times = time_runs(session, batch.arrays);
  const double best_ms = 1e3 * times.front();
  const double median_ms = 1e3 * times[times.size() / 2];
  const MemoryStats memory = session.memory_stats();
  std::optional<Profile> profile;
  if (arguments.profile) profile.emplace(session, batch.arrays, static_cast<int>(times.size()));
  history.record(times.front());

  std::vector<std::string> warnings = session.warnings();
  warn_if_over_limit(memory, warnings);
  history.add_warnings(warnings);
  print_warnings(warnings);
  if (arguments.json) {
    Json::Fields fields = {{"threads", session.threads()},
                           {"instruction_set", instruction_set()},
                           {"measured_on", batch.origin},
                           {"inputs", batch.arrays},
                           {"load_ms", load_ms},
                           {"runs", times.size()},
                           {"best_ms", best_ms},
                           {"median_ms", median_ms},
                           {"memory", memory},
                           {"warnings", warnings}};
    if (profile) profile->add_to(fields);
    history.add_to(fields);
    return Json::object(fields).print();
  }
  fmt::print("{} on {}, with {} and {}\n", arguments.model, batch.origin,
             counted(session.threads(), "thread"), instruction_set());
  Table table("ll");
  for (const auto& [name, tensor] : batch.arrays) table.add({"input", name + " " + type_text(tensor)});
  table.add({"latency", fmt::format("{:.3f} ms median, {:.3f} ms best, of {}", median_ms, best_ms,
                                    counted(std::ssize(times), "run"))});
  table.add({"loading", fmt::format("{:.1f} ms", load_ms)});
  table.add({"peak memory", bytes_text(memory.peak_bytes)});
  if (memory.limit_bytes) {
    table.add(
        {"limit", fmt::format("{}, with {} and {}", bytes_text(*memory.limit_bytes),
                              counted(memory.evictions, "eviction"), counted(memory.reloads, "reload"))});
  }
  table.print();
  if (profile) profile->print();
  history.print();
}

}  // namespace bitwright::cli
