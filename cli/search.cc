#include "search.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "text.h"

namespace bitwright::cli {
namespace {

std::string metric_text(const Verdict& verdict, double value) {
  if (verdict.metric == "sqnr") return fmt::format("{:.2f}", value);
  if (verdict.metric == "kl") return fmt::format("{:.3g}", value);
  // Two more digits than tell the budget from 1.
  const double nines = verdict.budget < 1 ? std::ceil(-std::log10(1 - verdict.budget) - 1e-6) : 4;
  return fmt::format("{:.{}f}", value, static_cast<int>(std::max(nines, 1.0)) + 2);
}

std::string search_cost_text(const SearchReport& search, double cost) {
  if (search.cost_unit == "bytes") return bytes_text(static_cast<std::uint64_t>(cost));
  if (search.cost_unit == "seconds") return fmt::format("{:.4g} ms", cost * 1e3);
  return fmt::format("{:.4g} {}", cost, search.cost_unit);
}

// For example "21 int8, 14 int4, 2 f32".
std::string formats_text(const SearchReport& search) {
  constexpr std::size_t kMostListed = 6;
  std::map<std::string, int> counts;
  for (const LayerSensitivity& layer : search.layers) {
    if (!layer.chosen) continue;
    const std::string& format = layer.formats[*layer.chosen].format;
    ++counts[format.substr(0, format.find('+'))];
  }
  std::vector<std::pair<std::string, int>> by_count(counts.begin(), counts.end());
  std::ranges::stable_sort(by_count, std::greater(), &std::pair<std::string, int>::second);
  std::string line;
  for (std::size_t i = 0; i < std::min(by_count.size(), kMostListed); ++i)
    line += fmt::format("{}{} {}", i > 0 ? ", " : "", by_count[i].second, by_count[i].first);
  return line + (by_count.size() > kMostListed ? ", ..." : "");
}

// That of the largest input, which the others usually follow.
std::string shape_text(const SearchReport& search) {
  const auto largest = std::ranges::max_element(search.timed_shapes, {}, [](const auto& input) {
    return std::accumulate(input.second.begin(), input.second.end(), std::int64_t{1}, std::multiplies());
  });
  return largest == search.timed_shapes.end() ? "" : ", at " + to_string(largest->second);
}

std::string fixed_plan_text(const SearchReport& search) {
  const auto is_fixed_and_meets = [](const PlanPoint& point) { return point.meets && !point.name.empty(); };
  const auto found = std::ranges::find_if(search.curve, is_fixed_and_meets);
  if (found == search.curve.end()) return "none meets the budget";
  if (found->chosen) return fmt::format("{} was chosen, as no mixture was cheaper", found->name);
  return fmt::format("the cheapest that meets the budget is {}, at {}; this saves {:.0f}%", found->name,
                     search_cost_text(search, found->cost), 100 * (1 - search.cost / found->cost));
}

}  // namespace

void print_verdicts(const SearchReport& search, std::int64_t samples) {
  fmt::print("The budget is met, by the written file on {} that the search did not see:\n",
             counted(samples, "sample"));
  Table table("llrrl");
  table.add({"output", "metric", "budget", "found", "95% interval"});
  for (const Verdict& verdict : search.verdicts) {
    table.add(
        {verdict.output, verdict.metric, fmt::format("{}", verdict.budget),
         metric_text(verdict, verdict.value),
         fmt::format("{} to {}", metric_text(verdict, verdict.low), metric_text(verdict, verdict.high))});
  }
  table.print();
  fmt::print("\n");
}

void print_findings(const SearchReport& search) {
  fmt::print("\nSearched for the least {} on {}, with {}:\n", search.minimize, search.target,
             counted(search.selection_samples, "sample"));
  Table table("ll");
  table.add({"predicted", fmt::format("{} -> {}{}", search_cost_text(search, search.float_cost),
                                      search_cost_text(search, search.cost), shape_text(search))});
  if (const std::string formats = formats_text(search); !formats.empty()) table.add({"layers", formats});
  const auto tuned = std::ranges::count_if(search.layers, [](const LayerSensitivity& layer) {
    return layer.chosen && layer.formats[*layer.chosen].format.find('+') != std::string::npos;
  });
  if (tuned > 0) table.add({"algorithms", "help in " + counted(tuned, "layer")});
  table.add({"fixed plans", fixed_plan_text(search)});
  table.print();
}

}  // namespace bitwright::cli
