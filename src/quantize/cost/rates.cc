#include "quantize/cost/rates.h"

#include <algorithm>

#include "quantize/cost/offers.h"
#include "quantize/cost/regions.h"

namespace bitwright {
namespace {

double cost_at_rates(const Rates& rates, const LayerLoad& load) {
  return rates.per_product * load.products + rates.per_weight * load.weights + rates.per_input * load.inputs +
         rates.per_output * load.outputs + rates.per_layer * load.calls;
}

}  // namespace

Costs price_by_rates(const Model& model, const Menu& menu, const Workload& workload,
                     const std::function<Rates(const Candidate&)>& rates_of) {
  const Regions regions(model.graph, menu, workload);
  Costs costs;
  for (const Regions::Member& member : regions.members()) {
    if (member.site == Regions::kNone) {
      costs.constant += cost_at_rates(rates_of({.annotation = {member.layer, member.pattern}}), member.load);
      continue;
    }
    std::vector<double>& own = costs.own.emplace_back();
    for (const Candidate& candidate : menu.sites[member.site].candidates)
      own.push_back(cost_at_rates(rates_of(candidate), member.load));
  }
  for (const Adjacency& each : regions.adjacencies()) {
    Coupling& coupling = costs.couplings.emplace_back(Coupling{each.sites});
    for (const Candidate& a : menu.sites[each.sites[0]].candidates) {
      std::vector<double>& row = coupling.extra.emplace_back();
      for (const Candidate& b : menu.sites[each.sites[1]].candidates) {
        const double rate = std::max(rates_of(a).per_conversion, rates_of(b).per_conversion);
        row.push_back(a.label == b.label ? 0 : rate * each.values);
      }
    }
  }
  price_nearest_choices(menu, costs);
  return costs;
}

Costs in_percent(Costs costs) {
  const double whole = costs.total(Choice(costs.own.size(), 0));
  if (whole <= 0) return costs;
  const auto rescale = [&](std::vector<double>& values) {
    for (double& value : values) value *= 100 / whole;
  };
  costs.constant *= 100 / whole;
  std::ranges::for_each(costs.own, rescale);
  for (Coupling& coupling : costs.couplings) std::ranges::for_each(coupling.extra, rescale);
  rescale(costs.fixed_plans);
  return costs;
}

}  // namespace bitwright
