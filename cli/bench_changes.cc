#include "bench_changes.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "text.h"

namespace bitwright::cli {
namespace {

// Two processes differ by more than the rounds of one do, as their memory lies differently. A single step
// differs most, and there are many chances for one to stand out.
constexpr double kLeastChangeOfWhole = 0.05;
constexpr double kLeastChangeOfPart = 0.15;
constexpr double kLeastShareOfWhole = 0.002;  // that a part's change must amount to
constexpr double kStandardErrors = 4;
constexpr std::size_t kMostListedChanges = 12;

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// From the median deviation, which a few disturbed rounds do not move. The factor is a normal distribution's.
double error_of_median(std::vector<double> values) {
  const double middle = median_of(values);
  for (double& value : values) value = std::abs(value - middle);
  return 1.86 * median_of(values) / std::sqrt(static_cast<double>(values.size()));
}

// `least` is the smallest change that counts, as a share of the saved time.
TimeChange change_between(const std::vector<double>& saved, const std::vector<double>& now, double least) {
  const double before = median_of(saved);
  const double scatter = kStandardErrors * std::hypot(error_of_median(saved), error_of_median(now));
  return {.saved_ms = before, .ms = median_of(now), .noise_ms = std::max(scatter, least * before)};
}

std::vector<BenchRecord::Step> operator_sums(const std::vector<BenchRecord::Step>& steps) {
  std::vector<BenchRecord::Step> sums;
  for (const BenchRecord::Step& step : steps) {
    auto sum = std::ranges::find(sums, step.op, &BenchRecord::Step::op);
    if (sum == sums.end()) sum = sums.insert(sum, {step.op, step.op, std::vector<double>(step.ms.size())});
    for (std::size_t i = 0; i < std::min(sum->ms.size(), step.ms.size()); ++i) sum->ms[i] += step.ms[i];
  }
  return sums;
}

std::vector<TimeChange> changes_of_parts(const std::vector<BenchRecord::Step>& saved,
                                         const std::vector<BenchRecord::Step>& now, double least,
                                         double least_ms) {
  std::map<std::string, const BenchRecord::Step*> unmatched;
  for (const BenchRecord::Step& step : saved) unmatched.emplace(step.name, &step);
  std::vector<TimeChange> changes;
  for (const BenchRecord::Step& step : now) {
    const auto before = unmatched.extract(step.name);
    TimeChange change =
        before ? change_between(before.mapped()->ms, step.ms, least) : TimeChange{.ms = median_of(step.ms)};
    changes.push_back({step.name, step.op, change.saved_ms, change.ms, std::max(change.noise_ms, least_ms)});
  }
  for (const auto& [name, step] : unmatched)
    changes.push_back({name, step->op, median_of(step->ms), {}, least_ms});
  std::ranges::stable_sort(changes, std::greater(), [](const TimeChange& each) {
    return each.ms.value_or(0) - each.saved_ms.value_or(0);
  });
  return changes;
}

Json change_json(Json::Fields fields, const TimeChange& change) {
  fields.insert(fields.end(), {{"verdict", change.verdict()},
                               {"saved_ms", change.saved_ms},
                               {"ms", change.ms},
                               {"noise_ms", change.noise_ms}});
  return Json::object(fields);
}

void print_changes(const std::string& heading, const std::vector<TimeChange>& all) {
  const auto size = [](const TimeChange& each) {
    return std::abs(each.ms.value_or(0) - each.saved_ms.value_or(0));
  };
  std::vector<TimeChange> changes = all;
  std::erase_if(changes, [&](const TimeChange& each) { return size(each) <= each.noise_ms; });
  if (changes.empty()) return;
  const auto time = [](const std::optional<double>& ms) { return ms ? fmt::format("{:.3f}", *ms) : ""; };
  fmt::print("\n");
  Table table("lrrrl");
  table.add({"", "saved ms", "ms", "change", heading});
  for (const TimeChange& each : std::span(changes).first(std::min(changes.size(), kMostListedChanges))) {
    const std::string change = each.ms && each.saved_ms > 0
                                   ? fmt::format("{:+.0f}%", 100 * (*each.ms / each.saved_ms.value_or(1) - 1))
                                   : "";
    table.add({each.verdict(), time(each.saved_ms), time(each.ms), change, each.name});
  }
  table.print();
  if (changes.size() > kMostListedChanges)
    fmt::print("  and {} more; --json gives all\n", changes.size() - kMostListedChanges);
}

}  // namespace

std::vector<std::string> compare_conditions(const BenchRecord::Conditions& saved,
                                            const BenchRecord::Conditions& now, const std::string& path) {
  if (saved.inputs != now.inputs) {
    throw Error(fmt::format("{} was timed on other inputs: {}, and not {}; give the same --input", path,
                            saved.inputs, now.inputs));
  }
  if (saved.threads != now.threads) {
    throw Error(fmt::format("{} was timed with {}, and not {}; give --threads {}", path,
                            counted(saved.threads, "thread"), now.threads, saved.threads));
  }
  std::vector<std::string> warnings;
  const auto warn_unless = [&](bool is_same, const std::string& what) {
    if (!is_same) warnings.push_back(fmt::format("{} was timed {}", path, what));
  };
  warn_unless(saved.model == now.model, "on another model file");
  warn_unless(saved.plan == now.plan,
              saved.plan.empty() ? "without a plan" : "with another plan: " + saved.plan);
  warn_unless(saved.input_values == now.input_values, "on inputs with other values");
  warn_unless(saved.cpu == now.cpu, fmt::format("on another CPU: {}, and not {}", saved.cpu, now.cpu));
  warn_unless(saved.instruction_set == now.instruction_set,
              fmt::format("with {}, and not {}", saved.instruction_set, now.instruction_set));
  warn_unless(saved.memory_limit == now.memory_limit, "under another memory limit");
  return warnings;
}

std::string TimeChange::verdict() const {
  if (!saved_ms) return "new";
  if (!ms) return "gone";
  if (std::abs(*ms - *saved_ms) <= noise_ms) return "same";
  return *ms > *saved_ms ? "slower" : "faster";
}

BenchChanges::BenchChanges(const BenchRecord& saved, const BenchRecord& now) {
  // One machine is not always equally fast. What its own peak has moved by is noise too.
  const bool is_same_machine = saved.conditions.cpu == now.conditions.cpu &&
                               saved.conditions.instruction_set == now.conditions.instruction_set;
  const double before = std::ranges::max(saved.peak_gops);
  const double after = std::ranges::max(now.peak_gops);
  const double drift = is_same_machine && std::min(before, after) > 0
                           ? std::max(before, after) / std::min(before, after) - 1
                           : 0;
  if (drift > kLeastChangeOfWhole) {
    warnings.push_back(
        fmt::format("the machine itself has changed: its peak was {:.0f} Gop/s and is {:.0f}, so a change of "
                    "{:.0f}% more counts as noise",
                    before, after, 100 * drift));
  }
  whole = change_between(saved.ms, now.ms, kLeastChangeOfWhole + drift);
  const double least_ms = kLeastShareOfWhole * whole.saved_ms.value_or(0);
  operators = changes_of_parts(operator_sums(saved.steps), operator_sums(now.steps),
                               kLeastChangeOfPart + drift, least_ms);
  steps = changes_of_parts(saved.steps, now.steps, kLeastChangeOfPart + drift, least_ms);
}

void BenchChanges::print(const std::string& path) const {
  const double before = whole.saved_ms.value_or(0);
  const double after = whole.ms.value_or(0);
  fmt::print("\nAgainst {}: {}, {:.3f} ms -> {:.3f} ms ({:+.1f}%, where noise is up to {:.1f}%)\n", path,
             whole.verdict() == "same" ? "no change" : whole.verdict(), before, after,
             100 * (after / before - 1), 100 * whole.noise_ms / before);
  print_changes("operator", operators);
  print_changes("step", steps);
}

Json BenchChanges::json() const {
  std::vector<Json> by_operator;
  for (const TimeChange& each : operators) by_operator.push_back(change_json({{"op", each.op}}, each));
  std::vector<Json> by_step;
  for (const TimeChange& each : steps)
    by_step.push_back(change_json({{"name", each.name}, {"op", each.op}}, each));
  return change_json({{"operators", by_operator}, {"steps", by_step}}, whole);
}

}  // namespace bitwright::cli
