#include "quantize/search/knapsack.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace bitwright {
namespace {

constexpr double kMostEnumerated = 30000;
constexpr int kMostImprovements = 16;

// The position of the least of `count` values; the first, if several are equal.
template <class Value>
std::size_t position_of_least(std::size_t count, Value value) {
  std::size_t best = 0;
  for (std::size_t i = 1; i < count; ++i) {
    if (value(i) < value(best)) best = i;
  }
  return best;
}

}  // namespace

// Dynamic programming over the sites in order. Partial picks compete only if their loads are alike and they
// agree at the two sites that matter most to those still to come, which is exact for a chain of neighbours.
class Knapsack::Table {
 public:
  Table(const Knapsack& knapsack, double room)
      : knapsack_(knapsack), price_(knapsack.price(room)), room_(std::max(room, 1e-300)) {}

  std::optional<Picks> solve() {
    const Picks lightest = knapsack_.lightest();
    std::vector<double> reserved = knapsack_.loads(lightest);  // for the sites still to come
    partials_ = {{{}, std::vector<double>(knapsack_.capacities_), 0}};
    for (std::size_t site = 0; site < lightest.size(); ++site) {
      for (std::size_t k = 0; k < reserved.size(); ++k)
        reserved[k] -= knapsack_.items_[site][lightest[site]].loads[k];
      extend(site, reserved);
    }
    if (partials_.empty()) return std::nullopt;
    return std::ranges::min_element(partials_, {}, &Partial::cost)->picks;
  }

 private:
  static constexpr std::size_t kBuckets = 256;

  struct Partial {
    Picks picks;
    std::vector<double> loads;
    double cost;
  };

  struct Extension {
    const Partial* from = nullptr;
    std::size_t item = 0;
    double cost = 0;
    double merit = INFINITY;  // the cost, with the load at its price
  };

  // Of the sites up to this one, the two with the most at stake in couplings to later ones.
  std::vector<std::size_t> telling_sites(std::size_t site) const {
    std::map<std::size_t, double> stakes;
    for (const Coupling& coupling : knapsack_.costs_.couplings) {
      if (coupling.sites[0] > site || coupling.sites[1] <= site) continue;
      double most = 0;
      for (const std::vector<double>& row : coupling.extra) most = std::max(most, std::ranges::max(row));
      stakes[coupling.sites[0]] += most;
    }
    std::vector<std::size_t> sites;
    for (const auto& [each, stake] : stakes) sites.push_back(each);
    std::ranges::stable_sort(sites, std::greater(), [&](std::size_t each) { return stakes.at(each); });
    if (sites.size() > 2) sites.erase(sites.begin() + 2, sites.end());
    return sites;
  }

  double cost_with(const Partial& partial, std::size_t site, std::size_t item) const {
    double cost = partial.cost + knapsack_.own_cost(site, item);
    for (const Coupling* coupling : knapsack_.couplings_[site]) {
      if (coupling->sites[1] == site)
        cost += knapsack_.extra(*coupling, partial.picks[coupling->sites[0]], item);
    }
    return cost;
  }

  void extend(std::size_t site, const std::vector<double>& reserved) {
    const std::vector<Item>& items = knapsack_.items_[site];
    const std::vector<std::size_t> telling = telling_sites(site);
    std::map<std::size_t, std::vector<Extension>> rivals;  // by the telling sites' candidates, then by load
    for (const Partial& partial : partials_) {
      for (std::size_t item = 0; item < items.size(); ++item) {
        double load = 0;
        for (std::size_t k = 0; k < reserved.size(); ++k)
          load = std::max(load, partial.loads[k] + items[item].loads[k] + reserved[k]);
        if (load > room_) continue;
        std::size_t key = 0;
        for (const std::size_t each : telling)
          key = (key << 16) + knapsack_.items_[each][each == site ? item : partial.picks[each]].candidate;
        const double cost = cost_with(partial, site, item);
        Extension& best = rivals.try_emplace(key, kBuckets + 1)
                              .first->second[static_cast<std::size_t>(load / room_ * kBuckets)];
        if (cost + price_ * load < best.merit) best = {&partial, item, cost, cost + price_ * load};
      }
    }
    std::vector<Partial> next;
    for (const auto& [key, by_load] : rivals) keep_undominated(by_load, items, next);
    partials_ = std::move(next);
  }

  static void keep_undominated(const std::vector<Extension>& by_load, const std::vector<Item>& items,
                               std::vector<Partial>& kept) {
    double least = INFINITY;
    for (const Extension& extension : by_load) {
      if (extension.from == nullptr || extension.cost >= least) continue;
      Partial& partial = kept.emplace_back(*extension.from);
      partial.picks.push_back(extension.item);
      partial.cost = least = extension.cost;
      for (std::size_t k = 0; k < partial.loads.size(); ++k)
        partial.loads[k] += items[extension.item].loads[k];
    }
  }

  const Knapsack& knapsack_;
  double price_;
  double room_;
  std::vector<Partial> partials_;
};

Knapsack::Knapsack(const Costs& costs, std::vector<std::vector<Item>> items)
    : costs_(costs),
      items_(std::move(items)),
      couplings_(items_.size()),
      capacities_(items_[0][0].loads.size()) {
  for (const Coupling& coupling : costs.couplings) {
    for (const std::size_t site : coupling.sites) couplings_[site].push_back(&coupling);
  }
  double possible = 1;
  for (const std::vector<Item>& each : items_) possible *= static_cast<double>(each.size());
  is_small_ = possible <= kMostEnumerated;
}

double Knapsack::cost(const Picks& picks) const {
  Choice choice;
  double surcharges = 0;
  for (std::size_t site = 0; site < picks.size(); ++site) {
    choice.push_back(items_[site][picks[site]].candidate);
    surcharges += items_[site][picks[site]].surcharge;
  }
  return costs_.total(choice) + surcharges;
}

std::vector<double> Knapsack::loads(const Picks& picks) const {
  std::vector<double> sums(capacities_);
  for (std::size_t site = 0; site < picks.size(); ++site) {
    for (std::size_t k = 0; k < capacities_; ++k) sums[k] += items_[site][picks[site]].loads[k];
  }
  return sums;
}

double Knapsack::load(const Picks& picks) const { return std::ranges::max(loads(picks)); }

double Knapsack::load(std::size_t site, std::size_t item) const {
  return std::ranges::max(items_[site][item].loads);
}

double Knapsack::own_cost(std::size_t site, std::size_t item) const {
  return costs_.own[site][items_[site][item].candidate] + items_[site][item].surcharge;
}

double Knapsack::extra(const Coupling& coupling, std::size_t first_item, std::size_t second_item) const {
  return coupling.extra[items_[coupling.sites[0]][first_item].candidate]
                       [items_[coupling.sites[1]][second_item].candidate];
}

double Knapsack::table_cost(const Picks& picks) const {
  double sum = costs_.constant;
  for (std::size_t site = 0; site < picks.size(); ++site) sum += own_cost(site, picks[site]);
  for (const Coupling& each : costs_.couplings)
    sum += extra(each, picks[each.sites[0]], picks[each.sites[1]]);
  return sum;
}

double Knapsack::cost_of_change(const Picks& picks, std::size_t site, std::size_t item) const {
  double change = own_cost(site, item) - own_cost(site, picks[site]);
  for (const Coupling* coupling : couplings_[site]) {
    const auto [first, second] = coupling->sites;
    change += extra(*coupling, first == site ? item : picks[first], second == site ? item : picks[second]) -
              extra(*coupling, picks[first], picks[second]);
  }
  return change;
}

Picks Knapsack::lightest() const {
  Picks picks;
  for (std::size_t site = 0; site < items_.size(); ++site)
    picks.push_back(position_of_least(items_[site].size(), [&](std::size_t i) { return load(site, i); }));
  return picks;
}

Picks Knapsack::best_at(double price) const {
  Picks picks;
  for (std::size_t site = 0; site < items_.size(); ++site) {
    const auto merit = [&](std::size_t item) { return own_cost(site, item) + price * load(site, item); };
    picks.push_back(position_of_least(items_[site].size(), merit));
  }
  return picks;
}

// The Lagrange multiplier of the problem without couplings.
double Knapsack::price(double room) const {
  const double scale = table_cost(lightest());
  double low = -25;  // logarithms of the price over `scale`
  double high = 25;
  for (int step = 0; step < 16; ++step) {
    const double middle = (low + high) / 2;
    (load(best_at(scale * std::exp(middle))) > room ? low : high) = middle;
  }
  return scale * std::exp(high);
}

Picks Knapsack::solve(double room) const {
  Picks best = Table(*this, room).solve().value_or(lightest());
  for (int step = 0; step < kMostImprovements; ++step) {
    const Picks start = best;
    double least = INFINITY;
    for_each_cheaper(start, room, [&](const Picks& other, double other_cost, double /*load*/) {
      if (other_cost >= least) return;
      least = other_cost;
      best = other;
    });
    if (is_small_ || best == start) break;
  }
  return best;
}

void Knapsack::for_each_cheaper(const Picks& picks, double room,
                                FunctionRef<void(const Picks&, double, double)> visit) const {
  const double to_beat = cost(picks);
  const auto offer = [&](const Picks& other) {
    const double other_cost = cost(other);
    if (other_cost < to_beat) visit(other, other_cost, load(other));
  };
  is_small_ ? for_each_possible(room, offer) : for_each_neighbour(picks, room, offer);
}

void Knapsack::for_each_possible(double room, FunctionRef<void(const Picks&)> visit) const {
  Picks picks(items_.size());
  for (std::size_t site = 0; site < picks.size();) {
    if (load(picks) <= room) visit(picks);
    for (site = 0; site < picks.size() && ++picks[site] == items_[site].size(); ++site) picks[site] = 0;
  }
}

// Only those that the tables say may be cheaper. One of two changes then saves something alone, unless the
// two sites are coupled.
void Knapsack::for_each_neighbour(const Picks& picks, double room,
                                  FunctionRef<void(const Picks&)> visit) const {
  const double untabled = std::max(cost(picks) - table_cost(picks), 0.0);
  const std::vector<double> start = loads(picks);
  std::vector<double> after(capacities_);
  const auto rise = [&](std::size_t site, std::size_t item, std::size_t k) {
    return items_[site][item].loads[k] - items_[site][picks[site]].loads[k];
  };
  Picks other = picks;
  const auto try_second_changes = [&](std::size_t site, double so_far) {
    for (std::size_t item = 0; item < items_[site].size(); ++item) {
      bool fits = item != picks[site];
      for (std::size_t k = 0; fits && k < capacities_; ++k) fits = after[k] + rise(site, item, k) <= room;
      if (!fits || so_far + cost_of_change(other, site, item) >= untabled) continue;
      other[site] = item;
      visit(other);
      other[site] = picks[site];
    }
  };
  for (std::size_t site = 0; site < picks.size(); ++site) {
    for (std::size_t item = 0; item < items_[site].size(); ++item) {
      if (item == picks[site]) continue;
      const double change = cost_of_change(picks, site, item);
      for (std::size_t k = 0; k < capacities_; ++k) after[k] = start[k] + rise(site, item, k);
      other[site] = item;
      if (change < untabled && std::ranges::max(after) <= room) visit(other);
      for (std::size_t second = 0; second < picks.size() && change < 0; ++second) {
        if (second != site) try_second_changes(second, change);
      }
      for (const Coupling* coupling : couplings_[site]) {
        if (change >= 0 && coupling->sites[0] == site) try_second_changes(coupling->sites[1], change);
      }
      other[site] = picks[site];
    }
  }
}

}  // namespace bitwright
