#include "bench_record.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "bitwright/detail/files.h"
#include "bitwright/detail/profile.h"
#include "progress.h"
#include "text.h"

namespace bitwright::cli {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BenchRecord::Conditions, model, plan, inputs, input_values, cpu,
                                   instruction_set, threads, memory_limit)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BenchRecord::Step, name, op, ms)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BenchRecord, conditions, bitwright, ms, steps, peak_gops)

namespace {

constexpr int kRecordVersion = 1;
constexpr const char* kRecordVersionKey = "bitwright_benchmark";
constexpr int kRecordedRounds = 11;
constexpr double kSecondsPerRound = 0.05;  // for whole runs, and again for steps

// It tells files apart, and is no defence against forgery.
class ContentDigest {
 public:
  void add(std::string_view bytes) { state_ = state_ * 0x100000001B3 + std::hash<std::string_view>()(bytes); }
  void add_file(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    std::string chunk(std::size_t{1} << 20, '\0');
    while (file.read(chunk.data(), std::ssize(chunk)).gcount() > 0)
      add(std::string_view(chunk).substr(0, file.gcount()));
  }
  std::string hex() const { return fmt::format("{:016x}", state_); }

 private:
  std::uint64_t state_ = 0;
};

// Virtual machines give different CPUs one name, so the numbers are added. Arm has only numbers.
std::string cpu_description() {
  std::ifstream info("/proc/cpuinfo");
  std::string description;
  for (std::string line; std::getline(info, line) && !line.empty();) {
    const std::size_t colon = line.find(": ");
    const std::string key = line.substr(0, line.find_first_of("\t:"));
    if (colon == std::string::npos) continue;
    if (key == "model name") description.insert(0, line.substr(colon + 2));
    if (key == "cpu family" || key == "model" || key == "CPU implementer" || key == "CPU part")
      description += fmt::format(", {} {}", key, line.substr(colon + 2));
  }
  return description.starts_with(", ") ? description.substr(2) : description;
}

double best_run_ms(const Session& session, const TensorMap& inputs, TensorMap& outputs, int runs) {
  std::chrono::duration<double, std::milli> best = std::chrono::hours(1000);
  for (int run = 0; run < runs; ++run) {
    const auto start = std::chrono::steady_clock::now();
    session.run_into(inputs, outputs);
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

std::vector<BenchRecord::Step> uniquely_named(const std::vector<detail::StepTime>& steps) {
  std::map<std::string, int> uses;
  std::vector<BenchRecord::Step> named;
  for (const detail::StepTime& step : steps) {
    const int use = ++uses[step.name];
    named.push_back({use == 1 ? step.name : fmt::format("{}#{}", step.name, use), step.op});
  }
  return named;
}

nlohmann::json read_record_json(const std::string& path) {
  std::ifstream file(path);
  std::error_code ignored;
  if (!file || !std::filesystem::is_regular_file(path, ignored))
    throw Error(fmt::format("{}: cannot read this file", path));
  const nlohmann::json json = nlohmann::json::parse(file, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object() || !json.contains(kRecordVersionKey))
    throw Error(fmt::format("{}: this is not a benchmark that `bench --save` wrote", path));
  return json;
}

}  // namespace

BenchRecord::Conditions bench_conditions(const Arguments& arguments, const Session& session,
                                         const TensorMap& inputs) {
  ContentDigest model;
  model.add_file(arguments.model);
  model.add_file(arguments.model + ".data");
  ContentDigest plan;
  plan.add_file(arguments.plan);
  const bool plan_is_file = plan.hex() != ContentDigest().hex();
  ContentDigest values;
  std::string types;
  for (const auto& [name, tensor] : inputs) {
    types += fmt::format("{}{} {}", types.empty() ? "" : ", ", name, type_text(tensor));
    values.add({reinterpret_cast<const char*>(tensor.bytes()), tensor.byte_size()});
  }
  return {model.hex(),
          plan_is_file ? "file " + plan.hex() : arguments.plan,
          types,
          values.hex(),
          cpu_description(),
          instruction_set(),
          session.threads(),
          arguments.memory_limit};
}

BenchRecord record_benchmark(BenchRecord::Conditions conditions, const Session& session,
                             const TensorMap& inputs, double seconds) {
  const int runs = static_cast<int>(std::clamp(kSecondsPerRound / seconds, 1.0, 200.0));
  const auto peak = [&] { return detail::measure_limits({}, session.threads()).peaks.at("f32") / 1e9; };
  BenchRecord record{.conditions = std::move(conditions), .bitwright = version(), .peak_gops = {peak()}};
  ProgressLine progress;
  TensorMap outputs;
  session.run_into(inputs, outputs);
  for (int round = 0; round < kRecordedRounds; ++round) {
    progress.update("recording", round, kRecordedRounds);
    record.ms.push_back(best_run_ms(session, inputs, outputs, runs));
    const std::vector<detail::StepTime> steps = detail::Profiler::run(session, inputs, runs);
    if (round == 0) record.steps = uniquely_named(steps);
    for (std::size_t i = 0; i < steps.size(); ++i) record.steps[i].ms.push_back(1e3 * steps[i].seconds);
  }
  record.peak_gops.push_back(peak());
  return record;
}

void check_record_path(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::absolute(path).parent_path();
  if (access(folder.c_str(), W_OK) != 0)
    throw Error(fmt::format("{}: cannot write in the folder {}", path, folder.string()));
  std::error_code absent;
  if (!std::filesystem::exists(path, absent) || std::filesystem::file_size(path, absent) == 0) return;
  try {
    read_record_json(path);
  } catch (const Error& error) {
    throw Error(fmt::format("{}, so it is not replaced", error.what()));
  }
}

void save_record(const BenchRecord& record, const std::string& path) {
  nlohmann::json json = record;
  json[kRecordVersionKey] = kRecordVersion;
  detail::replace_file(path, json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n');
}

BenchRecord load_record(const std::string& path) {
  const nlohmann::json json = read_record_json(path);
  if (json[kRecordVersionKey] != kRecordVersion)
    throw Error(
        fmt::format("{}: its version is {}, and this bitwright reads only version {}; install a newer one",
                    path, json[kRecordVersionKey].dump(), kRecordVersion));
  BenchRecord record;
  try {
    json.get_to(record);
  } catch (const nlohmann::json::exception& error) {
    throw Error(fmt::format("{}: the saved benchmark is damaged: {}", path, error.what()));
  }
  const auto is_usable = [](const std::vector<double>& values) {
    return !values.empty() && std::ranges::min(values) >= 0;
  };
  if (!is_usable(record.ms) || !is_usable(record.peak_gops) ||
      !std::ranges::all_of(record.steps, is_usable, &BenchRecord::Step::ms))
    throw Error(
        fmt::format("{}: the saved benchmark is damaged: a list of times is empty or negative", path));
  return record;
}

}  // namespace bitwright::cli
