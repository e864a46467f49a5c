#include "quantize/search/search.h"

#include <algorithm>
#include <cmath>

#include "base/huge_blocks.h"
#include "quantize/search/findings.h"
#include "quantize/search/plan_text.h"

namespace bitwright {
namespace {

constexpr Split kSplitAlone{2, 3, 3};
constexpr Split kSplitBesideEval{3, 5, 0};
// With fewer, the spread between batches says nothing.
constexpr Index kLeastVerdictBatches = 3;
// After each miss, the next file has this share of the last one's noise. The final one is the most accurate.
constexpr std::array kRetreats = {0.75, 0.5, 0.25, 0.0};

std::optional<Objective> objective_named(const std::string& name) {
  if (name.empty()) return std::nullopt;
  if (name != "latency" && name != "size") fail(R"(cannot minimize "{}"; give "latency" or "size")", name);
  return name == "size" ? Objective::size : Objective::latency;
}

std::string describe_count(Index batches, Index samples) {
  if (batches == samples) return text("{} sample{}", samples, samples == 1 ? "" : "s");
  return text("{} batch{} ({} samples, but the model's inputs do not show where one ends)", batches,
              batches == 1 ? "" : "es", samples);
}

void require_enough_batches(const DividedSamples& samples, const Split& split) {
  using enum Split::Use;
  Index batches = 0;
  Index count = 0;
  for (const Split::Use use : {calibration, selection, verdict}) {
    if (use == verdict && split.verdict == 0) continue;
    batches += samples.batches(use).size();
    count += samples.sample_count(use);
  }
  if (batches < split.group()) {
    fail(
        "too few samples for a verdict: --calib holds {}, and a search needs at least {}, to calibrate on "
        "some, "
        "select on others and judge on the rest. About 100 is a good number",
        describe_count(batches, count), split.group());
  }
  if (samples.batches(verdict).size() < kLeastVerdictBatches) {
    fail("too few samples for a verdict: --eval holds {}, and a confidence interval needs at least {}",
         describe_count(samples.batches(verdict).size(), samples.sample_count(verdict)),
         kLeastVerdictBatches);
  }
}

// For each layer that the rules quantize, its first node and the position of its rule.
std::map<std::string, Index> claims_of(const Graph& graph, const std::string& rules) {
  const Plan plan = parse_plan("searched", rules);
  std::map<std::string, Index> claims;
  for (const Annotation& each : annotate(graph, plan, true).layers) {
    if (!each.is_float())
      claims[each.layer.nodes[0]] =
          std::ranges::find(plan.rules, each.rule, &Rule::place) - plan.rules.begin();
  }
  return claims;
}

Bytes costs_bytes(const Costs& costs) {
  std::vector<Bytes> couplings;
  std::vector<Bytes> shared;
  for (const Coupling& each : costs.couplings)
    couplings.push_back(to_bytes(each.sites, each.extra, each.stands_for_shared));
  for (const SharedCost& each : costs.shared) shared.push_back(to_bytes(each.users, each.cost, each.share));
  return to_bytes(costs.constant, costs.own, costs.fixed_plans, costs.warnings, couplings, shared);
}

template <class... Values>
void read_into(std::string_view bytes, Values&... values) {
  ByteReader reader(bytes);
  ((values = reader.get<Values>()), ...);
}

Costs costs_from_bytes(std::string_view bytes) {
  Costs costs;
  std::vector<Bytes> couplings;
  std::vector<Bytes> shared;
  read_into(bytes, costs.constant, costs.own, costs.fixed_plans, costs.warnings, couplings, shared);
  for (const Bytes& each : couplings) {
    Coupling& coupling = costs.couplings.emplace_back();
    read_into(each, coupling.sites, coupling.extra, coupling.stands_for_shared);
  }
  for (const Bytes& each : shared) {
    SharedCost& cost = costs.shared.emplace_back();
    read_into(each, cost.users, cost.cost, cost.share);
  }
  return costs;
}

}  // namespace

void check_search_options(const QuantizeOptions& options) {
  if (options.budget.empty()) {
    if (!options.minimize.empty())
      fail("there is nothing to minimize without a budget, such as cosine=0.999");
    return;
  }
  check_budgets(options.budget);
  objective_named(options.minimize);
  if (!options.plan.empty()) fail("give a plan to apply or a budget to search for, not both");
  if (!options.calib) fail("a search needs samples; give some with --calib (about 100 is a good number)");
}

class Search::State {
 public:
  State(const Model& source, const QuantizeOptions& options, Workspace& workspace, Trials& trials)
      : source_(source),
        options_(options),
        pool_(workspace.pool),
        target_(make_target(options.target, objective_named(options.minimize))),
        menu_(target_->menu(source.graph)),
        split_(options.eval ? kSplitBesideEval : kSplitAlone),
        samples_(*options.calib, options.eval, source.graph.inputs, split_, options.progress),
        selecting_(source.graph, samples_.batches(Split::Use::selection), pool_),
        tuner_(source.graph, samples_.stream(Split::Use::calibration), workspace),
        rounds_(trials, options.progress),
        job_{source,
             *target_,
             menu_,
             costs_,
             criteria_,
             selecting_,
             samples_.batches(Split::Use::calibration).size(),
             samples_.batches(Split::Use::verdict).size(),
             tuner_,
             pool_,
             rounds_} {
    require_enough_batches(samples_, split_);
    set_criteria();
    if (menu_.sites.empty())
      fail("the target has a format for no layer of this model, so there is no plan to search");
    price();
    gather_ranges();
    selection_ = std::make_unique<Selection>(job_);
    std::optional<Contender> found = selection_->run();
    rounds_.finish();
    if (!found)
      refuse_budget(job_, *selection_, verdicts_on(selection_->gentlest().run.evidence), "selection samples");
    propose(*std::move(found));
  }

  const DividedSamples& samples() const { return samples_; }
  Batch typical_batch() const { return selecting_.typical(); }
  Tuner& tuner() { return tuner_; }
  Plan plan() const { return parse_plan("searched", toml_); }

  void judge(const TensorMap& reference, const TensorMap& found) {
    for (std::size_t k = 0; k < criteria_.size(); ++k)
      evidence_[k].add(criteria_[k].measure(reference, found));
  }

  bool accept() {
    const std::vector<Verdict> verdicts = verdicts_on(evidence_);
    if (std::ranges::all_of(verdicts, &Verdict::met)) return true;
    std::optional<Contender> safer;
    if (attempts_ <= std::ssize(kRetreats))
      safer = selection_->safer_than(chosen_, kRetreats.at(attempts_ - 1));
    if (!safer) refuse_budget(job_, *selection_, verdicts, "samples set aside for the verdict");
    ++attempts_;
    propose(*std::move(safer));
    return false;
  }

  void fill(Report& report) const {
    SearchReport& search = report.search.emplace();
    search.target = target_name();
    search.minimize = target_->objective() == Objective::size ? "size" : "latency";
    search.cost_unit = target_->unit();
    if (target_->objective() == Objective::latency) {
      const Batch typical = selecting_.typical();
      for (const auto& [name, array] : typical.arrays) search.timed_shapes[name] = array.shape();
    }
    search.verdicts = verdicts_on(evidence_);
    search.attempts = attempts_;
    search.plan = toml_;
    describe_findings(job_, *selection_, chosen_, search);
    std::ranges::copy(menu_.warnings, std::back_inserter(report.warnings));
    std::ranges::copy(costs_.warnings, std::back_inserter(report.warnings));
    add_warnings(search, report.warnings);
    for (LayerPlan& layer : report.layers) {
      if (layer.rule.empty() && !layer.reason.empty() &&
          std::ranges::count(menu_.sites, layer.name, &Site::name) > 0)
        layer.reason = "the search found nothing cheaper within the budget";
    }
  }

 private:
  std::string target_name() const { return options_.target.empty() ? "cpu" : options_.target; }

  void set_criteria() {
    selecting_.prepare(1, rounds_);
    const TensorMap first = selecting_.reference(0);
    criteria_ = make_criteria(options_.budget, source_.graph.inputs, source_.graph.outputs, first);
    if (std::ranges::count(criteria_, Metric::function, &Criterion::metric) == 0)
      selecting_.keep_only(job_.watched_outputs());
    for (Criterion& criterion : criteria_) {
      if (criterion.metric == Metric::top1)
        require_enough_rows(criterion, criterion.measure(first, first).rows);
      if (criterion.metric == Metric::function) score_float_model(criterion);
    }
  }

  // A budget that allows less than half a flip among the verdict's rows cannot be told from 1.
  void require_enough_rows(const Criterion& criterion, double rows_in_batch) const {
    const double rows = rows_in_batch * static_cast<double>(job_.verdict_batches);
    const double allowed = 1 - criterion.budget.value;
    if (allowed == 0 || rows * allowed >= 0.5 - 1e-9) return;
    const double share =
        options_.eval ? 1 : static_cast<double>(split_.verdict) / static_cast<double>(split_.group());
    const auto needed = [&](double flips) {
      return std::ceil(flips / allowed / rows_in_batch / share - 1e-6);
    };
    fail(
        "too few samples for a verdict on top1={}: it would rest on about {:.0f} predictions. {} needs at "
        "least {:.0f} "
        "batches like these, and {:.0f} for a firm verdict; sqnr, cosine and kl need far fewer",
        criterion.budget.value, rows, options_.eval ? "--eval" : "--calib",
        needed(0.5) + (options_.eval ? 0 : 3), needed(4));
  }

  void score_float_model(Criterion& criterion) {
    constexpr Index kMostScored = 32;
    const Index batches = std::min(selecting_.size(), kMostScored);
    selecting_.prepare(batches, rounds_);
    Evidence evidence;
    for (Index i = 0; i < batches; ++i)
      evidence.add(criterion.measure(selecting_.reference(i), selecting_.reference(i)));
    const Verdict verdict = criterion.verdict(evidence);
    criterion.float_score = verdict.value;
    if (verdict.met) return;
    throw BudgetNotMet(
        text("the budget of {} cannot be met: the float model itself scores {:.6g}. A higher score must "
             "be a better one, so negate a function that measures error, and its budget",
             criterion.describe(verdict.budget), verdict.value),
        {{verdict}, {}});
  }

  // Times differ from run to run, so one rank measures them for all, and a checkpoint keeps them.
  void price() {
    const auto measure = [&] {
      const Batch typical = selecting_.typical();
      return target_->price(source_, menu_, {typical.arrays, pool_, options_.progress, rounds_.trials()});
    };
    costs_ = target_->objective() == Objective::size
                 ? measure()
                 : costs_from_bytes(rounds_.trials().once("timing", [&] { return costs_bytes(measure()); }));
  }

  // All at once, so that the calibration samples are run once.
  void gather_ranges() {
    std::vector<Annotation> layers;
    for (const Site& site : menu_.sites) {
      for (const Candidate& candidate : site.candidates) layers.push_back(candidate.annotation);
    }
    for (const FixedPlan& fixed : menu_.fixed_plans) {
      const Plan plan = load_plan(fixed.name);
      std::ranges::copy(annotate(source_.graph, plan, true).layers, std::back_inserter(layers));
    }
    tuner_.gather(layers);
  }

  void propose(Contender contender) {
    chosen_ = std::move(contender);
    evidence_.assign(criteria_.size(), {});
    std::vector<std::string> budgets;
    for (const Budget& budget : options_.budget)
      budgets.push_back(text("{}={}", budget.metric, budget.value));
    const std::string heading = heading_text(
        {text("The {} plan found for {}, with the budget {}.",
              target_->objective() == Objective::size ? "smallest" : "fastest", target_name(),
              join(budgets, " and ")),
         target_->basis(),
         "Apply it with --plan and the same --calib, and the model gives the same results, bit for bit."},
        split_);
    const std::string in_full = selection_->rules_of(chosen_);
    const std::string in_short = selection_->rules_of(chosen_, true);
    toml_ = heading +
            (claims_of(source_.graph, in_short) == claims_of(source_.graph, in_full) ? in_short : in_full);
  }

  std::vector<Verdict> verdicts_on(const std::vector<Evidence>& evidence) const {
    std::vector<Verdict> verdicts;
    verdicts.reserve(criteria_.size());
    for (std::size_t k = 0; k < criteria_.size(); ++k)
      verdicts.push_back(criteria_[k].verdict(evidence[k], attempts_));
    return verdicts;
  }

  void add_warnings(const SearchReport& search, std::vector<std::string>& warnings) const {
    if (chosen_.run.is_float) {
      warnings.emplace_back(
          "every layer stays float, as no quantized plan that meets the budget was cheaper" +
          std::string(search.minimize == "size" ? "" : "; for a smaller file, minimize size"));
    }
    if (attempts_ > 1) {
      warnings.push_back(
          text("the plan that the search chose missed the budget on the verdict's samples, so a "
               "safer one was written (attempt {}); those samples may differ in kind from the others",
               attempts_));
    }
    for (std::size_t k = 0; k < criteria_.size(); ++k) {
      const Verdict& verdict = search.verdicts[k];
      const bool is_rough = !criteria_[k].is_smooth() || job_.verdict_batches < 16;
      if (verdict.certain || !is_rough) continue;
      warnings.push_back(
          text("the verdict's samples are too few to be sure of {}: the interval runs from {:.6g} to {:.6g}",
               criteria_[k].describe(verdict.budget), verdict.low, verdict.high));
    }
  }

  HugeBlockReuse reuse_;
  const Model& source_;
  const QuantizeOptions& options_;
  ThreadPool& pool_;
  std::unique_ptr<Target> target_;
  Menu menu_;
  Split split_;
  DividedSamples samples_;
  SelectionSamples selecting_;
  Tuner tuner_;
  Rounds rounds_;
  Costs costs_;
  std::vector<Criterion> criteria_;
  SearchJob job_;
  std::unique_ptr<Selection> selection_;

  Contender chosen_;
  std::string toml_;
  std::vector<Evidence> evidence_;  // of the written file, by criterion
  Index attempts_ = 1;
};

Search::Search(const Model& source, const QuantizeOptions& options, Workspace& workspace, Trials& trials)
    : state_(std::make_unique<State>(source, options, workspace, trials)) {}

Search::~Search() = default;

const DividedSamples& Search::samples() const { return state_->samples(); }
Batch Search::typical_batch() const { return state_->typical_batch(); }
Tuner& Search::tuner() { return state_->tuner(); }
Plan Search::plan() const { return state_->plan(); }
void Search::judge(const TensorMap& reference, const TensorMap& found) { state_->judge(reference, found); }
bool Search::accept() { return state_->accept(); }
void Search::fill(Report& report) const { state_->fill(report); }

}  // namespace bitwright
