#include "quantize/search/selection.h"

#include <algorithm>
#include <cmath>

#include "base/memory_limit.h"
#include "quantize/search/allowance.h"
#include "quantize/search/plan_text.h"

namespace bitwright {
namespace {

constexpr Index kLeastSelectionBatches = 32;
constexpr Index kMostSelectionBatches = 2048;
constexpr Index kLeastScreeningBatches = 4;
// Until a whole plan has been run, this share of the budget is left for the safety margin.
constexpr double kGuessedMargin = 0.2;
// A plan is run only if it would save this share of the best cost so far.
constexpr double kWorthRunning = 0.002;
constexpr int kMostConfirmingRounds = 10;
constexpr int kMostPolishingRounds = 8;

double whole_batch_work(const Menu& menu, double forward_work) {
  double slowest = 1;
  for (const Site& site : menu.sites)
    slowest = std::max(slowest, slowdown(site.candidates.back().annotation));
  return slowest * forward_work;
}

Index batches_within(double work, double batch_work, Index least, Index most) {
  return std::min(std::max(static_cast<Index>(work / batch_work), least), most);
}

bool is_searched(const Contender& contender) { return contender.name.empty(); }

}  // namespace

bool Contender::passes() const {
  return std::ranges::all_of(excess, [](double each) { return each <= 0; });
}

Selection::Selection(const SearchJob& job)
    : job_(job), sensitivity_(job), batch_work_(whole_batch_work(job.menu, sensitivity_.forward_work())) {
  // Counting flips takes many more samples than measuring a smooth error.
  const Index more = std::ranges::all_of(job.criteria, &Criterion::is_smooth) ? 1 : 8;
  batches_ =
      batches_within(kSpareWork / 4 * static_cast<double>(more), batch_work_, kLeastSelectionBatches * more,
                     std::min(job.samples.size(), kMostSelectionBatches));
  screening_batches_ = batches_within(kSpareWork / 100, batch_work_, kLeastScreeningBatches, batches_);
}

double Selection::whole_run_work(Index batches) const {
  return building_work(job_) + batch_work_ * static_cast<double>(batches);
}

std::optional<Contender> Selection::run() {
  const double confirming =
      std::max(5 * whole_run_work(batches_), std::min(kSpareWork, 16 * whole_run_work(batches_)));
  const double refining = std::min(sensitivity_.refining_work(), sensitivity_.survey_work());
  const double screening =
      static_cast<double>(job_.menu.fixed_plans.size()) * whole_run_work(screening_batches_);
  job_.rounds.expect(sensitivity_.survey_work() + screening + 3 * refining + confirming);
  job_.samples.prepare(batches_, job_.rounds);
  sensitivity_.survey();
  screen_fixed_plans();
  refine();
  refine();
  job_.rounds.expect(refining + confirming);
  confirm();
  sensitivity_.release();
  job_.rounds.expect(whole_run_work(batches_));
  polish();
  finish_fixed_plans();

  const auto quantizes_and_meets = [](const Contender& each) { return each.meets && !each.run.is_float; };
  if (std::ranges::none_of(tried_, quantizes_and_meets)) {
    if (const Contender last_hope = gentlest(); last_hope.run.evidence.empty())
      try_plans("trying the most accurate plan", {last_hope}, batches_);
  }
  if (std::ranges::any_of(tried_, quantizes_and_meets)) {
    // Under a limit, the plans would push each other's weights out of memory.
    if (job_.target.is_timed_here() && memory_limit() == 0) time_finalists();
    return *cheapest_meeting();
  }
  // If only the margin is lacking, the verdict may decide.
  Contender last_hope = gentlest();
  for (std::size_t k = 0; k < job_.criteria.size(); ++k) {
    if (!job_.criteria[k].verdict(last_hope.run.evidence[k]).met) return std::nullopt;
  }
  return last_hope;
}

std::string Selection::rules_of(const Contender& contender, bool abbreviates) const {
  if (!is_searched(contender) || !contender.picks) return inclusion_text(contender.name);
  return rules_text(job_.menu, sensitivity_, knapsack(), *contender.picks, abbreviates);
}

void Selection::try_plans(std::string_view stage, std::vector<Contender> contenders, Index batches) {
  std::vector<std::string> plans;
  plans.reserve(contenders.size());
  for (const Contender& contender : contenders) plans.push_back(rules_of(contender));
  std::vector<WholeRun> runs = run_whole_plans(job_, stage, plans, batches, batch_work_);
  for (std::size_t i = 0; i < runs.size(); ++i) {
    Contender& contender = tried_.emplace_back(
        Contender{contenders[i].name, contenders[i].picks, contenders[i].cost, std::move(runs[i])});
    for (std::size_t k = 0; k < job_.criteria.size(); ++k) {
      const Evidence& evidence = contender.run.evidence[k];
      contender.excess.push_back(
          job_.criteria[k].excess(evidence, safety_margin(evidence, job_.verdict_batches)));
    }
    contender.meets = batches == batches_ && contender.passes();
  }
}

void Selection::screen_fixed_plans() {
  std::vector<Contender> fixed;
  for (std::size_t i = 0; i < job_.menu.fixed_plans.size(); ++i)
    fixed.push_back(
        {job_.menu.fixed_plans[i].name, job_.menu.fixed_plans[i].choice, job_.costs.fixed_plans[i]});
  try_plans("trying fixed plans", fixed, screening_batches_);
}

// The cheapest that passed on the first few samples gets them all, and so do cheaper ones that those few did
// not rule out. It may win, and otherwise it is what the search is compared with.
void Selection::finish_fixed_plans() {
  double dearest = INFINITY;
  for (const Contender& each : tried_) {
    if (!is_searched(each) && each.passes()) dearest = std::min(dearest, each.cost);
  }
  const auto is_open = [&](const Contender& each) {
    if (each.run.evidence[0].batches() == batches_ || each.cost > dearest) return false;
    for (std::size_t k = 0; k < job_.criteria.size(); ++k) {
      if (job_.criteria[k].excess(each.run.evidence[k], -3) > std::log(1.5)) return false;
    }
    return true;
  };
  std::vector<Contender> open;
  std::ranges::copy_if(tried_, std::back_inserter(open), is_open);
  std::erase_if(tried_, is_open);
  try_plans("trying fixed plans", open, batches_);
}

// The tables come from a part of the model, which meets other caches than the whole does. So the best two
// mixtures and the best fixed plan are timed whole, and the others' costs follow. The float model takes turns
// with them, as a busy machine slows a whole run far more than the short steps that the tables come from.
void Selection::time_finalists() {
  const auto is_float_model = [](const Contender& each) { return each.name == "float"; };
  for (Contender& each : tried_) each.meets |= is_float_model(each) && each.passes();  // on any samples
  std::vector<Contender> by_cost = tried_;
  std::ranges::stable_sort(by_cost, {}, &Contender::cost);
  int mixtures = 2;
  int fixed = 1;
  std::vector<std::string> plans;
  for (const Contender& each : by_cost) {
    if (!is_float_model(each) && (!each.meets || (is_searched(each) ? mixtures : fixed)-- <= 0)) continue;
    plans.push_back(rules_of(each));
    timed_.push_back({each.cost, 0});
  }
  const std::vector<double> seconds = time_whole_plans(job_, plans);
  for (std::size_t i = 0; i < seconds.size(); ++i) timed_[i][1] = seconds[i];
  for (Contender& each : tried_) each.cost = corrected(each.cost);
}

double Selection::corrected(double cost) const {
  const auto nearest = std::ranges::min_element(
      timed_, {}, [&](const std::array<double, 2>& each) { return std::abs(each[0] - cost); });
  return nearest == timed_.end() || (*nearest)[0] <= 0 ? cost : cost * (*nearest)[1] / (*nearest)[0];
}

// The layers' noises do not quite add, and some metrics only follow the noise. Whole runs of the search's own
// plans correct both. Before there are any, the fixed plans show how the metric follows.
double Selection::allowance(std::size_t k) const {
  const Criterion& criterion = job_.criteria[k];
  std::vector<NoiseReading> searched;
  std::vector<NoiseReading> fixed;
  for (const Contender& each : tried_) {
    const Evidence& evidence = each.run.evidence[k];
    if (is_searched(each) && each.picks) {
      searched.push_back({sensitivity_.predicted_noise(*each.picks)[k], each.excess[k]});
    } else {
      fixed.push_back({criterion.noise(evidence.total()), criterion.excess(evidence, 1)});
    }
  }
  if (const std::optional<double> learnt = allowance_from(searched)) return *learnt;
  if (const std::optional<double> known = criterion.allowed_noise()) return *known * (1 - kGuessedMargin);
  return allowance_from(fixed).value_or(1e-3);
}

std::vector<double> Selection::allowances() const {
  std::vector<double> all(job_.criteria.size());
  for (std::size_t k = 0; k < all.size(); ++k) all[k] = allowance(k);
  return all;
}

void Selection::refine() {
  const Knapsack problem = knapsack();
  sensitivity_.refine(problem, problem.solve(1));
}

// Each round runs one plan on either side of where the budget is thought to be.
void Selection::confirm() {
  constexpr std::array kSpreads = {1.15, 1.04, 1.02};
  const double start = job_.rounds.spent();
  for (int round = 0; round < kMostConfirmingRounds; ++round) {
    const bool has_answer = cheapest_meeting(true) != nullptr;
    const int least_rounds = std::ranges::all_of(job_.criteria, &Criterion::is_smooth) ? 2 : 4;
    if (has_answer && round >= least_rounds && job_.rounds.spent() - start > kSpareWork) return;
    const Knapsack problem = knapsack();
    const double spread = kSpreads.at(std::min<std::size_t>(round, kSpreads.size() - 1));
    const double caution = has_answer || round == 0 ? 1 : std::pow(1.12, round * round);
    std::vector<Contender> proposals;
    for (const double room : {1 / spread / caution, spread / std::sqrt(caution)}) {
      Contender proposal = contender_for(problem, problem.solve(room));
      const bool is_new =
          proposal.run.evidence.empty() && (proposals.empty() || proposals[0].picks != proposal.picks);
      // The first round teaches the allowances, even if it cannot win.
      if (is_new && (round == 0 || proposal.cost < cost_to_beat() * (1 - kWorthRunning)))
        proposals.push_back(std::move(proposal));
    }
    if (proposals.empty() && has_answer && round > 1) return;
    try_plans("confirming", proposals, batches_);
    if (round == 0) refine();  // now at the right allowances
  }
}

// The sum of the layers' noises is off by some percent, so a cheaper plan just beyond the allowance may fit.
void Selection::polish() {
  constexpr std::size_t kPlansInRound = 4;
  constexpr double kDoubt = 0.07;
  constexpr double kFarthest = 1.4;
  if (!std::ranges::all_of(job_.criteria, &Criterion::is_smooth)) return;  // it would only find lucky plans
  const double rounds = kSpareWork / 4 / (kPlansInRound * whole_run_work(batches_));
  for (int round = 0; round < kMostPolishingRounds && round + 1 <= rounds; ++round) {
    const Contender* const best = cheapest_meeting(true);
    if (best == nullptr || !best->picks) return;
    const Knapsack problem = knapsack();
    const double to_beat = cost_to_beat();
    std::multimap<double, Picks, std::greater<>> by_promise;
    problem.for_each_cheaper(*best->picks, kFarthest, [&](const Picks& picks, double cost, double load) {
      const double promise = (1 - cost / to_beat) / (1 + std::pow(load, 1 / kDoubt));
      if (promise < kWorthRunning || find_tried(picks) != nullptr) return;
      by_promise.emplace(promise, picks);
      if (by_promise.size() > kPlansInRound) by_promise.erase(std::prev(by_promise.end()));
    });
    if (by_promise.empty()) return;
    std::vector<Contender> proposals;
    for (const auto& [promise, picks] : by_promise) proposals.push_back(contender_for(problem, picks));
    try_plans("confirming", proposals, batches_);
  }
}

Contender Selection::gentlest() const {
  const Knapsack problem = knapsack();
  const std::vector<std::vector<Variant>>& variants = sensitivity_.variants();
  const Picks lightest = problem.lightest();
  Picks best = lightest;
  std::pair<double, double> least = {INFINITY, INFINITY};  // load, then noise at the outputs
  for (std::size_t site = 0; site < variants.size(); ++site) {
    if (!sensitivity_.is_float(site, variants[site][lightest[site]])) return contender_for(problem, lightest);
    for (std::size_t i = 0; i < variants[site].size(); ++i) {
      const std::pair harm = {problem.load(site, i), variants[site][i].effect.at_outputs};
      if (sensitivity_.is_float(site, variants[site][i]) || harm >= least) continue;
      least = harm;
      best = lightest;
      best[site] = i;
    }
  }
  return contender_for(problem, best);
}

std::optional<Contender> Selection::safer_than(const Contender& failed, double share) const {
  const Knapsack problem = knapsack();
  const Contender last_hope = gentlest();
  if (failed.picks == last_hope.picks) return std::nullopt;
  const double failed_load = failed.picks ? problem.load(*failed.picks) : 1;
  Contender safer = contender_for(problem, problem.solve(share * failed_load));
  if (safer.picks == problem.lightest() || safer.picks == failed.picks) safer = last_hope;
  for (const Contender& each : tried_) {
    if (each.meets && !each.run.is_float && !is_searched(each) && each.cost > failed.cost &&
        each.cost < safer.cost)
      safer = each;
  }
  return safer;
}

Contender Selection::contender_for(const Knapsack& knapsack, Picks picks) const {
  if (const Contender* const known = find_tried(picks)) return *known;
  const double cost = corrected(knapsack.cost(picks));
  return {"", std::move(picks), cost};
}

const Contender* Selection::find_tried(const Picks& picks) const {
  const auto found = std::ranges::find_if(
      tried_, [&](const Contender& each) { return is_searched(each) && each.picks == picks; });
  return found == tried_.end() ? nullptr : &*found;
}

const Contender* Selection::cheapest_meeting(bool among_searched) const {
  const Contender* best = nullptr;
  for (const Contender& each : tried_) {
    if (each.meets && (!among_searched || is_searched(each)) && (best == nullptr || each.cost < best->cost))
      best = &each;
  }
  return best;
}

double Selection::cost_to_beat() const {
  const Contender* const best = cheapest_meeting();
  return best != nullptr ? best->cost : INFINITY;
}

}  // namespace bitwright
