#include "quantize/cost/timing.h"

#include <algorithm>
#include <chrono>
#include <set>

#include "kernels/bandwidth.h"
#include "quantize/cost/offers.h"
#include "quantize/cost/skeleton.h"
#include "rewrite/import/import.h"
#include "rewrite/simplify.h"

namespace bitwright {
namespace {

using TimingClock = std::chrono::steady_clock;

// Everything that is timed gets a turn in each round.
constexpr int kFewestRounds = 5;
constexpr int kMostRounds = 31;
constexpr double kSecondsOfRounds = 1;
// Layers with one input are merged if they agree. Parting them takes at least this share of one's time, for
// rounding the input again; that is less than the clock's noise in a probe.
constexpr double kLeastCostOfParting = 0.2;

double seconds_after(TimingClock::time_point start) {
  return std::chrono::duration<double>(TimingClock::now() - start).count();
}

void run_rounds(FunctionRef<void(int round)> body) {
  const TimingClock::time_point start = TimingClock::now();
  for (int round = 0; round < kMostRounds; ++round) {
    if (round >= kFewestRounds && seconds_after(start) > kSecondsOfRounds) break;
    body(round);
  }
}

// A model whose weights fit in the last cache takes about six runs to get them all there.
void warm_caches(FunctionRef<void()> run) {
  constexpr int kMostRuns = 10;
  constexpr double kMostSeconds = 0.02;
  const TimingClock::time_point start = TimingClock::now();
  for (int i = 0; i < kMostRuns && seconds_after(start) < kMostSeconds; ++i) run();
}

double median_time(std::vector<double> times) {
  if (times.empty()) return 0;
  std::ranges::sort(times);
  return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
}

bool is_fusible_product(const Layer& layer) {
  return layer.kernel == Layer::Kernel::linear || layer.kernel == Layer::Kernel::conv;
}

// The skeleton under one choice.
struct Probe {
  Choice choice;
  std::unique_ptr<Engine> engine;
  /// Of the weights that the whole model would read beside the skeleton's, and so push out of the caches.
  std::size_t other_bytes = 0;
  std::vector<StepTime> steps;
  std::vector<std::vector<double>> step_times;  // by step and round
  std::vector<double> member_seconds;
  double loose_seconds = 0;  // of the nodes in no region
};

class Timing {
 public:
  Timing(const Model& model, const Menu& menu, const Workload& workload)
      : model_(model), menu_(menu), workload_(workload) {
    const Regions regions(model.graph, menu, workload);  // its float engine goes before the probes come
    skeleton_ = std::make_unique<Skeleton>(model.graph, menu, regions, workload.sample);
    members_ = regions.members();
    adjacencies_ = regions.adjacencies();
    ranges_ = regions.ranges();
    std::vector<std::size_t> members_in_region(regions.count());
    std::map<std::pair<std::size_t, std::size_t>, std::size_t> numbers;
    for (const Regions::Member& member : members_) {
      const std::pair key(skeleton_->kinds[member.region], members_in_region[member.region]++);
      member_kinds_.push_back(numbers.try_emplace(key, numbers.size()).first->second);
    }
  }

  Costs price() && {
    plan_probes();
    for (std::size_t i = 0; i < probes_.size(); ++i) {
      report("preparing to time", static_cast<Index>(i), std::ssize(probes_));
      build(probes_[i]);
    }
    time_probes();
    for (Probe& probe : probes_) share_out(probe);
    add_own_costs();
    add_couplings();
    price_nearest_choices(menu_, costs_);
    return std::move(costs_);
  }

 private:
  void report(std::string_view stage, Index done, Index total) const {
    if (workload_.progress) workload_.progress(stage, done, total);
  }

  const std::string& label_at(std::size_t site, std::size_t candidate) const {
    return menu_.sites[site].candidates[candidate].label;
  }
  bool is_measured(std::size_t member) const { return skeleton_->is_measured[members_[member].region]; }

  bool is_table(std::size_t site) const { return menu_.sites[site].layer().kernel == Layer::Kernel::lookup; }

  // A table's rows are read in no time in any format, so it is not worth converting.
  std::size_t add_probe(Choice choice) {
    for (std::size_t i = 0; i < choice.size(); ++i) choice[i] = is_table(i) ? 0 : choice[i];
    const auto same = std::ranges::find(probes_, choice, &Probe::choice);
    if (same != probes_.end()) return same - probes_.begin();
    probes_.push_back({std::move(choice)});
    return probes_.size() - 1;
  }

  // In a mixed probe, as many neighbours as possible differ.
  void plan_probes() {
    std::vector<bool> stays_float(menu_.sites.size(), false);
    for (const Adjacency& each : adjacencies_) stays_float[each.sites[1]] = !stays_float[each.sites[0]];
    add_probe(Choice(menu_.sites.size(), 0));
    for (const Site& site : menu_.sites) {
      for (const Candidate& candidate : std::span(site.candidates).subspan(1)) {
        if (uniform_.contains(candidate.label)) continue;
        Choice choice = menu_.uniform(candidate.label);
        uniform_[candidate.label] = add_probe(choice);
        for (std::size_t i = 0; i < choice.size(); ++i) choice[i] = stays_float[i] ? 0 : choice[i];
        mixed_[candidate.label] = add_probe(choice);
      }
    }
  }

  void build(Probe& probe) const {
    Annotations annotations = annotate_choice(model_.graph, menu_, probe.choice);
    std::unordered_set<std::string> kept;
    for_each_node(skeleton_->graph, [&](const Node& node) { kept.insert(node_id(node)); });
    std::erase_if(annotations.layers, [&](const Annotation& each) {
      const bool goes = !kept.contains(each.layer.nodes[0]);
      if (goes && !each.layer.inputs.empty()) {
        probe.other_bytes += static_cast<std::size_t>(static_cast<double>(each.layer.weight_count()) *
                                                      bits_per_value(each.weights) / 8);
      }
      return goes;
    });
    Model converted = convert_roughly(model_, skeleton_->graph, std::move(annotations), {}, ranges_);
    import_model(converted);
    simplify(converted.graph);
    probe.engine = std::make_unique<Engine>(std::move(converted.graph), workload_.pool);
    probe.steps = probe.engine->profile(skeleton_->inputs, 1);  // the first run plans memory
    probe.step_times.resize(probe.steps.size());
  }

  // A run of the whole model finds in the caches what its own last run left there. So between a probe's
  // runs we read as much memory as the rest of the model would.
  void time_probes() {
    const std::size_t flooding = bytes_beyond_caches(workload_.pool.threads());
    const std::size_t most = std::ranges::max_element(probes_, {}, &Probe::other_bytes)->other_bytes;
    const MemoryReader rest(std::min(most, flooding), workload_.pool);
    run_rounds([&](int round) {
      report("timing", round, 0);
      for (Probe& probe : probes_) {
        warm_caches([&] {
          if (probe.other_bytes < flooding) probe.engine->profile(skeleton_->inputs, 1);
          rest.read(std::min(probe.other_bytes, flooding));
        });
        const std::vector<StepTime> steps = probe.engine->profile(skeleton_->inputs, 1);
        for (std::size_t i = 0; i < steps.size(); ++i) probe.step_times[i].push_back(steps[i].seconds);
      }
    });
  }

  // The member whose step does the work of one that has none of its own: a layer with the same input, with
  // which it was merged, or else the nearest before or after it.
  std::size_t host_of(std::size_t guest, const std::set<std::size_t>& working_regions) const {
    const Regions::Member& absorbed = members_[guest];
    std::size_t host = guest;
    std::pair best(true, Regions::kNone);
    for (std::size_t i = 0; i < members_.size(); ++i) {
      const Regions::Member& other = members_[i];
      if (!working_regions.contains(other.region) || !is_fusible_product(other.layer)) continue;
      const bool is_sibling = other.layer.inputs[0].value == absorbed.layer.inputs[0].value;
      const std::pair distance(
          !is_sibling, std::max(other.region, absorbed.region) - std::min(other.region, absorbed.region));
      if (distance >= best) continue;
      best = distance;
      host = i;
    }
    return host;
  }

  // Gives each step's median time to a region. A step that lowering made up, such as a change of layout,
  // serves the step after it. Members that share a step split its time by their products.
  void share_out(Probe& probe) const {
    std::map<std::size_t, double> seconds;  // by region
    std::set<std::size_t> working;
    std::size_t region = Regions::kNone;
    for (std::size_t i = probe.steps.size(); i-- > 0;) {
      const StepTime& step = probe.steps[i];
      const std::optional<std::size_t> named = Skeleton::region_of_step(step.name);
      region = named.value_or(region);
      seconds[region] += median_time(probe.step_times[i]);
      if (named && !step.operations.empty()) working.insert(region);
    }
    probe.loose_seconds = seconds[Regions::kNone];
    std::vector<std::size_t> pools(members_.size());
    std::map<std::size_t, double> products;  // by pool
    std::map<std::size_t, double> pooled;
    for (std::size_t i = 0; i < members_.size(); ++i) {
      const Regions::Member& member = members_[i];
      const bool is_absorbed = is_fusible_product(member.layer) && skeleton_->is_kept[member.region] &&
                               !working.contains(member.region);
      pools[i] = members_[is_absorbed ? host_of(i, working) : i].region;
      products[pools[i]] += member.load.products + 1;
      pooled[pools[i]] += std::exchange(seconds[member.region], 0);
    }
    for (std::size_t i = 0; i < members_.size(); ++i)
      probe.member_seconds.push_back(pooled[pools[i]] * (members_[i].load.products + 1) / products[pools[i]]);
  }

  // The mean over the measured members of one kind.
  double seconds_of_kind(std::size_t member, const Probe& probe) const {
    double sum = 0;
    double count = 0;
    for (std::size_t i = 0; i < members_.size(); ++i) {
      if (member_kinds_[i] != member_kinds_[member] || !is_measured(i)) continue;
      sum += probe.member_seconds[i];
      count += 1;
    }
    return sum / count;
  }

  void add_own_costs() {
    const Probe& all_float = probes_[0];
    costs_.constant = all_float.loose_seconds;
    for (std::size_t i = menu_.sites.size(); i < members_.size(); ++i)
      costs_.constant += seconds_of_kind(i, all_float);
    for (std::size_t i = 0; i < menu_.sites.size(); ++i) {
      std::vector<double>& own = costs_.own.emplace_back(1, seconds_of_kind(i, all_float));
      for (const Candidate& candidate : std::span(menu_.sites[i].candidates).subspan(1))
        own.push_back(is_table(i) ? own[0] : seconds_of_kind(i, probes_[uniform_.at(candidate.label)]));
    }
  }

  // The seconds for each value that passes between a label and float: first from layer to layer, and then for
  // layers with one input. It is what the mixed probe took beyond its sites' own costs.
  std::array<double, 2> boundary_rates(const Probe& mixed) const {
    std::vector<std::array<double, 2>> values(menu_.sites.size());
    for (const Adjacency& each : adjacencies_) {
      const auto [a, b] = each.sites;
      if (label_at(a, mixed.choice[a]) == label_at(b, mixed.choice[b])) continue;
      for (const std::size_t site : each.sites) values[site][each.share_input ? 1 : 0] += each.values / 2;
    }
    std::array<double, 2> excess = {};
    std::array<double, 2> crossing = {};
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (!is_measured(i)) continue;
      const Probe& alike = probes_[mixed.choice[i] == 0 ? 0 : uniform_.at(label_at(i, mixed.choice[i]))];
      const double all = values[i][0] + values[i][1];
      for (const std::size_t way : {0, 1}) {
        if (values[i][way] == 0) continue;
        excess[way] += (mixed.member_seconds[i] - alike.member_seconds[i]) * values[i][way] / all;
        crossing[way] += values[i][way];
      }
    }
    const auto rate = [&](std::size_t way) {
      return crossing[way] > 0 ? std::max(excess[way], 0.0) / crossing[way] : 0;
    };
    return {rate(0), rate(1)};
  }

  // Between two labels that are not float, the dearer of their boundaries with float is taken.
  void add_couplings() {
    std::map<std::string, std::array<double, 2>> rates;
    for (const auto& [label, probe] : mixed_) rates[label] = boundary_rates(probes_[probe]);
    for (const Adjacency& each : adjacencies_) {
      Coupling& coupling = costs_.couplings.emplace_back(Coupling{each.sites});
      const std::size_t way = each.share_input ? 1 : 0;
      const auto [first, second] = each.sites;
      for (std::size_t i = 0; i < costs_.own[first].size(); ++i) {
        std::vector<double>& row = coupling.extra.emplace_back();
        for (std::size_t j = 0; j < costs_.own[second].size(); ++j) {
          const std::string& a = label_at(first, i);
          const std::string& b = label_at(second, j);
          const double seen = each.values * std::max(rates[a][way], rates[b][way]);
          const double least =
              each.share_input ? kLeastCostOfParting * std::min(costs_.own[first][i], costs_.own[second][j])
                               : 0;
          row.push_back(a == b ? 0 : std::max(seen, least));
        }
      }
    }
  }

  const Model& model_;
  const Menu& menu_;
  const Workload& workload_;
  std::unique_ptr<Skeleton> skeleton_;
  std::vector<Regions::Member> members_;  // the sites first
  std::vector<std::size_t> member_kinds_;
  std::vector<Adjacency> adjacencies_;
  ValueRanges ranges_;
  std::vector<Probe> probes_;                   // the first is all float
  std::map<std::string, std::size_t> uniform_;  // each label's probes
  std::map<std::string, std::size_t> mixed_;
  Costs costs_;
};

}  // namespace

Costs price_by_timing(const Model& model, const Menu& menu, const Workload& workload) {
  return Timing(model, menu, workload).price();
}

std::vector<double> time_in_turns(std::span<const Engine* const> engines, const TensorMap& inputs) {
  std::vector<std::vector<double>> times(engines.size());
  TensorMap outputs;
  run_rounds([&](int) {
    for (std::size_t i = 0; i < engines.size(); ++i) {
      warm_caches([&] { engines[i]->run(inputs, outputs); });
      const TimingClock::time_point start = TimingClock::now();
      engines[i]->run(inputs, outputs);
      times[i].push_back(seconds_after(start));
    }
  });
  std::vector<double> medians(engines.size());
  std::ranges::transform(times, medians.begin(), median_time);
  return medians;
}

}  // namespace bitwright
