#include "quantize/search/findings.h"

#include <algorithm>
#include <cmath>

namespace bitwright {
namespace {

double decibels(double noise_to_signal) { return -10 * std::log10(noise_to_signal); }

PlanPoint plan_point(const SearchJob& job, const Contender& contender, bool chosen) {
  PlanPoint point{contender.name, contender.cost, {}, contender.run.samples, contender.passes(), chosen};
  for (std::size_t k = 0; k < contender.run.evidence.size(); ++k)
    point.values.push_back(job.criteria[k].verdict(contender.run.evidence[k]).value);
  return point;
}

LayerSensitivity layer_sensitivity(const SearchJob& job, const Sensitivity& sensitivity,
                                   const Knapsack& knapsack, std::size_t site) {
  const Site& place = job.menu.sites[site];
  LayerSensitivity layer{place.name, place.candidates.back().annotation.pattern};
  for (std::size_t i = 0; i < sensitivity.variants()[site].size(); ++i) {
    const Variant& variant = sensitivity.variants()[site][i];
    const double for_algorithms =
        variant.surcharge - sensitivity.variants()[site][variant.candidate].surcharge;
    layer.formats.push_back({sensitivity.label(site, variant),
                             job.costs.own[site][variant.candidate] + for_algorithms,
                             decibels(variant.effect.local), decibels(variant.effect.at_outputs),
                             knapsack.load(site, i), variant.is_measured});
  }
  return layer;
}

// Each site's least share of the budget in any format but float, the largest first.
std::vector<std::pair<double, std::size_t>> least_shares(const SearchJob& job, const Selection& selection) {
  const Sensitivity& sensitivity = selection.sensitivity();
  std::vector<double> allowances = selection.allowances();
  for (std::size_t k = 0; k < allowances.size(); ++k)
    allowances[k] = job.criteria[k].allowed_noise().value_or(allowances[k]);
  std::vector<std::pair<double, std::size_t>> shares;
  for (std::size_t site = 0; site < job.menu.sites.size(); ++site) {
    double least = INFINITY;
    for (const Variant& variant : sensitivity.variants()[site]) {
      if (sensitivity.is_float(site, variant)) continue;
      double share = 0;
      for (std::size_t k = 0; k < allowances.size(); ++k)
        share = std::max(share, variant.effect.noise[k] / std::max(allowances[k], 1e-200));
      least = std::min(least, share);
    }
    shares.emplace_back(least, site);
  }
  std::ranges::stable_sort(shares, std::greater(), &std::pair<double, std::size_t>::first);
  return shares;
}

// Those that break the budget alone; or if none does, the worst, which make up half of the noise.
std::vector<std::size_t> sites_in_the_way(const SearchJob& job, const Selection& selection) {
  const std::vector<std::pair<double, std::size_t>> shares = least_shares(job, selection);
  double left = 0;
  for (const auto& [share, site] : shares) left += share / 2;
  std::vector<std::size_t> sites;
  for (const auto& [share, site] : shares) {
    if (share <= 1 && left <= 0 && !sites.empty()) break;
    sites.push_back(site);
    left = share > 1 ? 0 : left - share;
  }
  return sites;
}

std::string describe_obstacle(const SearchJob& job, const Sensitivity& sensitivity, std::size_t site) {
  const std::vector<Variant>& variants = sensitivity.variants()[site];
  const Variant& best = *std::ranges::min_element(variants, {}, [&](const Variant& each) -> double {
    return sensitivity.is_float(site, each) ? INFINITY : each.effect.at_outputs;
  });
  return text("\n  {}: {:.1f} dB at the outputs, in {}", job.menu.sites[site].name,
              decibels(best.effect.at_outputs), sensitivity.label(site, best));
}

}  // namespace

void describe_findings(const SearchJob& job, const Selection& selection, const Contender& chosen,
                       SearchReport& report) {
  report.cost = chosen.cost;
  report.float_cost = selection.corrected(job.costs.total(Choice(job.menu.sites.size())));
  for (const Contender& each : selection.tried()) {
    report.curve.push_back(plan_point(job, each, each.name == chosen.name && each.picks == chosen.picks));
    report.selection_samples = std::max(report.selection_samples, each.run.samples);
  }
  if (chosen.run.evidence.empty()) {  // a safer plan, which only the verdict has seen
    PlanPoint& point =
        report.curve.emplace_back(PlanPoint{.cost = chosen.cost, .meets = true, .chosen = true});
    for (const Verdict& verdict : report.verdicts) point.values.push_back(verdict.value);
  }
  std::ranges::stable_sort(report.curve, {}, &PlanPoint::cost);

  const Sensitivity& sensitivity = selection.sensitivity();
  const Knapsack knapsack = selection.knapsack();
  for (std::size_t site = 0; site < job.menu.sites.size(); ++site) {
    LayerSensitivity& layer = report.layers.emplace_back(layer_sensitivity(job, sensitivity, knapsack, site));
    if (!chosen.picks) continue;
    const std::size_t pick = (*chosen.picks)[site];
    const double cost = layer.formats[pick].cost;
    layer.chosen = pick;
    layer.bytes = stored_bytes(sensitivity.annotation(site, sensitivity.variants()[site][pick]));
    if (report.cost_unit == "bytes") layer.bytes = cost;
    if (report.cost_unit == "seconds") layer.seconds = cost;
  }
}

void refuse_budget(const SearchJob& job, const Selection& selection, std::vector<Verdict> best,
                   std::string_view where) {
  constexpr std::size_t kMostListed = 5;
  std::vector<std::string> asked;
  std::vector<std::string> reached;
  for (std::size_t k = 0; k < best.size(); ++k) {
    if (best[k].met) continue;
    asked.push_back(job.criteria[k].describe(best[k].budget));
    reached.push_back(job.criteria[k].describe(best[k].value));
  }
  std::string message = text(
      "the budget of {} cannot be met. The best that any quantized plan reached is {}, on the {}.\n"
      "The layers in the way, each alone in its most exact format:",
      join(asked, " and "), join(reached, " and "), where);
  std::vector<std::string> layers;
  for (const std::size_t site : sites_in_the_way(job, selection)) {
    if (layers.size() < kMostListed) message += describe_obstacle(job, selection.sensitivity(), site);
    layers.push_back(job.menu.sites[site].name);
  }
  if (layers.size() > kMostListed) message += text("\n  and {} more", layers.size() - kMostListed);
  throw BudgetNotMet(message, {std::move(best), std::move(layers)});
}

}  // namespace bitwright
