#include "bench_profile.h"

#include <algorithm>
#include <set>

#include "text.h"

namespace bitwright::cli {
namespace {

// One step, or the sum of several.
struct Tally {
  std::string op;
  std::int64_t steps = 0;
  double seconds = 0;
  double limit_seconds = 0;
  double compute_bound_seconds = 0;  // the part of the limit that compute sets
  double operations = 0;
  std::set<std::string> operands;  // the peaks that the operations count against
  std::uint64_t bytes = 0;

  void add(const detail::StepTime& step, const detail::StepLimit& limit) {
    steps += 1;
    seconds += step.seconds;
    limit_seconds += std::max(limit.compute_seconds, limit.memory_seconds);
    if (limit.compute_seconds > limit.memory_seconds) compute_bound_seconds += limit.compute_seconds;
    for (const auto& [type, count] : step.operations) {
      operands.insert(type);
      operations += count;
    }
    bytes += step.weight_bytes + step.activation_bytes;
  }

  // Both are absent for a step that computes and moves nothing that we can count.
  std::optional<double> share_of_limit() const {
    return limit_seconds > 0 && seconds > 0 ? std::optional(limit_seconds / seconds) : std::nullopt;
  }
  std::optional<std::string> limit() const {
    if (limit_seconds == 0) return std::nullopt;
    return compute_bound_seconds > limit_seconds / 2 ? "compute" : "memory";
  }
};

Tally tally_of(const Profile& profile, std::size_t first, std::size_t end) {
  Tally tally;
  for (std::size_t i = first; i < end; ++i) tally.add(profile.steps[i], profile.limits.steps[i]);
  return tally;
}

/// The slowest comes first.
std::vector<Tally> by_operator(const Profile& profile) {
  std::vector<Tally> totals;
  for (std::size_t i = 0; i < profile.steps.size(); ++i) {
    auto total = std::ranges::find(totals, profile.steps[i].op, &Tally::op);
    if (total == totals.end()) total = totals.insert(total, {profile.steps[i].op});
    total->add(profile.steps[i], profile.limits.steps[i]);
  }
  std::ranges::sort(totals, std::greater(), &Tally::seconds);
  return totals;
}

std::vector<std::string> tally_cells(const Tally& tally, double total_seconds,
                                     const std::vector<std::string>& more) {
  const auto rate = [&](double amount) {
    return amount > 0 && tally.seconds > 0 ? fmt::format("{:.1f}", amount / tally.seconds / 1e9) : "";
  };
  std::string limit = tally.limit().value_or("");
  if (limit == "compute" && tally.operands.size() == 1) limit += ", " + *tally.operands.begin();
  const std::optional<double> share = tally.share_of_limit();
  std::vector<std::string> cells = {fmt::format("{:.3f}", 1e3 * tally.seconds),
                                    fmt::format("{:.1f}%", 100 * tally.seconds / total_seconds),
                                    rate(tally.operations),
                                    rate(static_cast<double>(tally.bytes)),
                                    share ? fmt::format("{:.0f}%", 100 * *share) : "",
                                    limit};
  cells.insert(cells.end(), more.begin(), more.end());
  return cells;
}

Json tally_json(Json::Fields fields, const Tally& tally) {
  fields.insert(fields.end(), {{"ms", 1e3 * tally.seconds},
                               {"operations", tally.operations},
                               {"operands", std::vector(tally.operands.begin(), tally.operands.end())},
                               {"bytes", tally.bytes},
                               {"limit", tally.limit()},
                               {"limit_ms", 1e3 * tally.limit_seconds},
                               {"share_of_limit", tally.share_of_limit()}});
  return Json::object(fields);
}

}  // namespace

Profile::Profile(const Session& session, const TensorMap& inputs, int runs)
    : steps(detail::Profiler::run(session, inputs, runs)),
      limits(detail::measure_limits(steps, session.threads())) {}

void Profile::print() const {
  const Tally all = tally_of(*this, 0, steps.size());
  fmt::print("\nEach step's best time, in order:\n");
  Table by_step("rrrrrllll");
  by_step.add({"ms", "share", "Gop/s", "GB/s", "of limit", "limit", "operator", "shape", "step"});
  for (std::size_t i = 0; i < steps.size(); ++i)
    by_step.add(tally_cells(tally_of(*this, i, i + 1), all.seconds,
                            {steps[i].op, to_string(steps[i].shape), steps[i].name}));
  by_step.print();

  fmt::print("\nBy operator:\n");
  Table totals("rrrrrllr");
  totals.add({"ms", "share", "Gop/s", "GB/s", "of limit", "limit", "operator", "steps"});
  for (const Tally& row : by_operator(*this))
    totals.add(tally_cells(row, all.seconds, {row.op, std::to_string(row.steps)}));
  if (!steps.empty()) totals.add(tally_cells(all, all.seconds, {"(all)", std::to_string(all.steps)}));
  totals.print();

  std::string peaks;
  for (const auto& [operands, rate] : limits.peaks)
    peaks += fmt::format("{}{} {:.0f}", peaks.empty() ? "" : ", ", operands, rate / 1e9);
  fmt::print("\nPeaks measured just now, in Gop/s: {}. This many weights are read at {:.1f} GB/s.\n", peaks,
             limits.weight_bandwidth / 1e9);
}

void Profile::add_to(Json::Fields& fields) const {
  std::vector<Json> by_step;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    by_step.push_back(tally_json({{"name", steps[i].name}, {"op", steps[i].op}, {"shape", steps[i].shape}},
                                 tally_of(*this, i, i + 1)));
  }
  std::vector<Json> totals;
  for (const Tally& row : by_operator(*this))
    totals.push_back(tally_json({{"op", row.op}, {"steps", row.steps}}, row));
  Json::Fields peaks;
  for (const auto& [operands, rate] : limits.peaks) peaks.emplace_back(operands + "_gops", rate / 1e9);
  peaks.emplace_back("weights_gb_s", limits.weight_bandwidth / 1e9);
  fields.emplace_back("steps", by_step);
  fields.emplace_back("operators", totals);
  fields.emplace_back("share_of_limit", tally_of(*this, 0, steps.size()).share_of_limit());
  fields.emplace_back("peaks", Json::object(peaks));
}

}  // namespace bitwright::cli
