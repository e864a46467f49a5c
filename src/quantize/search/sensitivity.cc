#include "quantize/search/sensitivity.h"

#include <algorithm>
#include <cmath>

namespace bitwright {
namespace {

constexpr Index kLeastProbeSamples = 2;
constexpr Index kMostProbeSamples = 128;
constexpr Index kMostLocalSamples = 16;
// Small models are measured in every format, if that leaves this many samples for each.
constexpr Index kAmpleProbeSamples = 32;
// The first probe is of the format nearest to this noise, 35 dB: far above float's rounding, and small enough
// for the rest of the model to treat it linearly.
constexpr double kProbedNoise = 3e-4;
// How much of a variant's noise a measurement, or an algorithm, might take away.
constexpr double kScalingDoubt = 0.6;
constexpr double kTuningHope = 0.4;
// An algorithm must leave no more than this share of the noise, at the layer and at the outputs.
constexpr double kWorthwhileAtLayer = 0.98;
constexpr double kWorthwhileAtOutputs = 0.9;
// No sum of loads is infinite, so that changes can be subtracted from it.
constexpr double kHeaviestLoad = 1e9;

void put_effect(ByteWriter& writer, const Effect& effect) {
  writer.put(effect.local);
  writer.put(effect.at_outputs);
  writer.put(effect.noise);
}

Effect get_effect(ByteReader& reader) {
  return {reader.get<double>(), reader.get<double>(), reader.get<std::vector<double>>()};
}

bool is_scalable(const Effect& effect) { return effect.local > 0 && std::isfinite(effect.local); }

Index samples_within(double work, double work_per_sample, Index least, Index most) {
  const double affordable = std::min(work / work_per_sample, static_cast<double>(most));
  return std::max(static_cast<Index>(affordable), std::min(least, most));
}

bool is_clearly_better(const Effect& tuned, const Effect& plain) {
  return std::ranges::equal(tuned.noise, plain.noise, std::less_equal()) &&
         !std::ranges::equal(tuned.noise, plain.noise,
                             [](double now, double was) { return now >= was * kWorthwhileAtOutputs; });
}

}  // namespace

// To try sets of algorithms on a candidate; or if there are none, to measure it at the outputs.
struct Sensitivity::Question {
  std::size_t site = 0;
  std::size_t candidate = 0;
  double work = 0;
  std::vector<AlgorithmTrial> sets;
  double value = 0;  // the cost that the answer might save
};

Sensitivity::Sensitivity(const SearchJob& job) : job_(job), prober_(job) {
  for (const Site& site : job.menu.sites) {
    std::vector<Variant>& variants = variants_.emplace_back();
    for (std::size_t candidate = 0; candidate < site.candidates.size(); ++candidate)
      variants.push_back({candidate});
  }
  if (job.target.objective() == Objective::latency) charge_for_tables();
  choose_sample_counts();
}

// A table takes no time in any format. So that one is made smaller where that costs little of the budget, the
// float model's bytes count as this share of its time.
void Sensitivity::charge_for_tables() {
  constexpr double kWorthOfSize = 0.01;
  const double per_byte =
      kWorthOfSize * job_.costs.total(Choice(variants_.size())) / static_cast<double>(job_.source.file_bytes);
  for (std::size_t site = 0; site < variants_.size(); ++site) {
    if (job_.menu.sites[site].layer().kernel != Layer::Kernel::lookup) continue;
    for (Variant& variant : variants_[site])
      variant.surcharge = per_byte * stored_bytes(annotation(site, variant));
  }
}

Annotation Sensitivity::annotation(std::size_t site, const Variant& variant) const {
  Annotation annotation = job_.menu.sites[site].candidates[variant.candidate].annotation;
  if (!variant.algorithms.is_empty()) use_algorithms(annotation, variant.algorithms);
  return annotation;
}

std::string Sensitivity::label(std::size_t site, const Variant& variant) const {
  std::vector<std::string> parts = variant.algorithms.names();
  parts.insert(parts.begin(), job_.menu.sites[site].candidates[variant.candidate].label);
  return join(parts, "+");
}

bool Sensitivity::is_float(std::size_t site, const Variant& variant) const {
  return job_.menu.sites[site].candidates[variant.candidate].annotation.is_float();
}

void Sensitivity::choose_sample_counts() {
  double layers_alone = 0;
  double one_of_each = 0;
  double all_of_each = 0;
  for (std::size_t site = 0; site < variants_.size(); ++site) {
    const Prober::Work& work = prober_.work(site);
    double slowest = 0;
    for (const Candidate& candidate : job_.menu.sites[site].candidates) {
      if (candidate.annotation.is_float()) continue;
      const double layer = work.layer * slowdown(candidate.annotation);
      layers_alone += layer;
      all_of_each += layer + work.downstream;
      slowest = std::max(slowest, layer);
    }
    one_of_each += slowest + work.downstream;
  }
  const Index most = std::min(job_.samples.size(), kMostProbeSamples);
  probes_all_ = all_of_each * static_cast<double>(std::min(most, kAmpleProbeSamples)) <= kSpareWork / 4;
  samples_ = probes_all_ ? samples_within(kSpareWork / 4, all_of_each, kLeastProbeSamples, most)
                         : samples_within(kSpareWork / 2, one_of_each, kLeastProbeSamples, most);
  local_samples_ = samples_within(kSpareWork / 8, layers_alone, 1, std::min(samples_, kMostLocalSamples));
  prober_.use_samples(local_samples_, samples_);
}

double Sensitivity::local_work(std::size_t site, const Variant& variant) const {
  if (is_float(site, variant)) return 0;
  const Prober::Work& work = prober_.work(site);
  const double slower = slowdown(job_.menu.sites[site].candidates[variant.candidate].annotation);
  return work.building + static_cast<double>(local_samples_) * work.layer * slower;
}

double Sensitivity::probe_work(std::size_t site, const Variant& variant) const {
  if (is_float(site, variant)) return 0;
  const Prober::Work& work = prober_.work(site);
  const double slower = slowdown(job_.menu.sites[site].candidates[variant.candidate].annotation);
  return local_work(site, variant) + static_cast<double>(samples_) * (work.layer * slower + work.downstream);
}

double Sensitivity::site_survey_work(std::size_t site) const {
  double work = probes_all_ ? 0 : probe_work(site, variants_[site].back());
  for (const Variant& variant : variants_[site])
    work += probes_all_ ? probe_work(site, variant) : local_work(site, variant);
  return work;
}

double Sensitivity::survey_work() const {
  double work = 0;
  for (std::size_t site = 0; site < variants_.size(); ++site) work += site_survey_work(site);
  return work;
}

double Sensitivity::refining_work() const { return std::max(kSpareWork / 2, survey_work() / 4); }

Bytes Sensitivity::survey_site(std::size_t site) {
  const std::vector<Variant>& variants = variants_[site];
  const std::vector<double> none(job_.criteria.size());
  std::vector<Effect> effects;
  for (const Variant& variant : variants) {
    if (is_float(site, variant)) {
      effects.push_back({.noise = none});
    } else {
      const Annotation layer = annotation(site, variant);
      effects.push_back(probes_all_ ? prober_.measure(site, layer) : prober_.measure_locally(site, layer));
    }
  }
  const auto distance = [](const Effect& effect) { return std::abs(std::log(effect.local / kProbedNoise)); };
  const auto probed = std::ranges::min_element(effects, {}, distance);
  if (probed->noise.empty())
    *probed = prober_.measure(site, annotation(site, variants[probed - effects.begin()]));
  ByteWriter writer;
  for (const Effect& effect : effects) put_effect(writer, effect);
  return writer.take();
}

void Sensitivity::survey() {
  job_.samples.prepare(samples_, job_.rounds);
  std::vector<double> works;
  for (std::size_t site = 0; site < variants_.size(); ++site) works.push_back(site_survey_work(site));
  const std::vector<Bytes> results =
      job_.rounds.run("measuring layers", works, [&](Index site) { return survey_site(site); });
  for (std::size_t site = 0; site < variants_.size(); ++site) {
    ByteReader reader(results[site]);
    for (Variant& variant : variants_[site]) {
      variant.effect = get_effect(reader);
      variant.is_measured = !variant.effect.noise.empty();
    }
    scale_unmeasured(site);
  }
}

// From the measured variant that is most alike. Errors of weights are the same for every token and those of
// activations are not, so the model treats them differently.
void Sensitivity::scale_unmeasured(std::size_t site) {
  const std::vector<Candidate>& candidates = job_.menu.sites[site].candidates;
  for (Variant& variant : variants_[site]) {
    if (variant.is_measured) continue;
    Effect& effect = variant.effect;
    const auto distance = [&](const Variant& other) -> double {
      if (!other.is_measured || !is_scalable(other.effect) || !other.algorithms.is_empty()) return INFINITY;
      const Annotation& own = candidates[variant.candidate].annotation;
      const Annotation& theirs = candidates[other.candidate].annotation;
      return std::abs(std::log(effect.local / other.effect.local)) + (own.weights == theirs.weights ? 0 : 1) +
             (own.activations == theirs.activations ? 0 : 1);
    };
    const Variant& model = *std::ranges::min_element(variants_[site], {}, distance);
    if (std::isinf(distance(model))) {  // it has no error, or no finite one
      effect = {effect.local, effect.local, std::vector(job_.criteria.size(), effect.local)};
      continue;
    }
    const double ratio = effect.local / model.effect.local;
    effect = {effect.local, model.effect.at_outputs * ratio, model.effect.noise};
    for (double& noise : effect.noise) noise *= ratio;
  }
}

// The cost tables take layers that share a weight to store it once, which new codes would undo.
std::vector<AlgorithmTrial> Sensitivity::untried_algorithms(std::size_t site, const Variant& variant) const {
  if (is_float(site, variant)) return {};
  const bool is_tied = std::ranges::any_of(job_.costs.couplings, [&](const Coupling& coupling) {
    return coupling.stands_for_shared && std::ranges::count(coupling.sites, site) > 0;
  });
  std::vector<AlgorithmTrial> trials = algorithms_to_try(annotation(site, variant));
  std::erase_if(trials, [&](const AlgorithmTrial& trial) {
    return is_tied && (trial.algorithms.chooses_codes() || trial.algorithms.smooths());
  });
  trials.erase(trials.begin(), trials.begin() + static_cast<std::ptrdiff_t>(variant.sets_tried));
  return trials;
}

// The cheapest sets come first. Costly ones wait for a later question, so that they do not crowd out the
// cheap ones on other layers.
Sensitivity::Question Sensitivity::tuning_question(std::size_t site, std::size_t candidate) const {
  // Beyond this, more calibration samples buy the user a longer search rather than a narrower one.
  constexpr Index kCountedBatches = 32;
  const double rows =
      prober_.work(site).rows * static_cast<double>(std::min(job_.calibration_batches, kCountedBatches));
  const Variant& plain = variants_[site][candidate];
  Question question{site, candidate, probe_work(site, plain)};
  const double most = std::max(2 * question.work, kSpareWork / 100);
  for (const AlgorithmTrial& trial : untried_algorithms(site, plain)) {
    const double work = trial.fixed_work + trial.work_per_row * rows + local_work(site, plain);
    if (!question.sets.empty() && question.work + work > most) break;
    question.work += work;
    question.sets.push_back(trial);
  }
  return question;
}

// The tables know nothing of algorithms. Smoothing may leave a Mul and its factors, and bias correction
// may give a bias to a layer that had none.
double Sensitivity::surcharge(std::size_t site, std::size_t candidate, const AlgorithmTrial& trial) const {
  constexpr double kShareOfTime = 0.04;
  constexpr double kShareOfTimeIfParted = 0.4;  // from the layers with its input, with which it was merged
  constexpr double kNodeBytes = 200;
  const Layer& layer = job_.menu.sites[site].layer();
  if (job_.target.objective() == Objective::latency) {
    if (!trial.may_add_a_step) return 0;
    const auto readers = std::ranges::count_if(job_.menu.sites, [&](const Site& other) {
      return has_product(other.layer()) && other.layer().inputs[0].value == layer.inputs[0].value;
    });
    return (readers > 1 ? kShareOfTimeIfParted : kShareOfTime) * job_.costs.own[site][candidate];
  }
  if (layer.weights.empty()) return 0;
  const auto vector_bytes = [&](Index length) { return kNodeBytes + 4 * static_cast<double>(length); };
  const RowLayout& layout = layer.weights[0].layout;
  return (trial.may_add_a_step ? vector_bytes(layout.row_length()) : 0) +
         (trial.algorithms.bias_correction && !layer.bias ? vector_bytes(layout.rows()) : 0);
}

// At the knapsack's price for noise, a variant is behind the picked one by so much. It is worth a question if
// the doubt about its noise is more than that.
std::vector<Sensitivity::Question> Sensitivity::questions(const Knapsack& knapsack,
                                                          const Picks& picks) const {
  const double price = knapsack.price(1);
  const double negligible = 1e-4 * knapsack.cost(picks);
  std::vector<Question> asked;
  for (std::size_t site = 0; site < variants_.size(); ++site) {
    const std::vector<Variant>& variants = variants_[site];
    for (std::size_t candidate = 0; candidate < job_.menu.sites[site].candidates.size(); ++candidate) {
      double load = INFINITY;
      for (std::size_t i = 0; i < variants.size(); ++i)
        load = variants[i].candidate == candidate ? std::min(load, knapsack.load(site, i)) : load;
      const double behind =
          knapsack.cost_of_change(picks, site, candidate) + price * (load - knapsack.load(site, picks[site]));
      const bool is_measured = variants[candidate].is_measured;
      const double doubt = is_measured ? kTuningHope : kScalingDoubt;
      const double value = doubt * price * load - std::max(behind, 0.0);
      if (value <= negligible || (1 - doubt) * load > 1.5) continue;
      Question question = is_measured ? tuning_question(site, candidate)
                                      : Question{site, candidate, probe_work(site, variants[candidate])};
      question.value = value;
      if (!is_measured || !question.sets.empty()) asked.push_back(std::move(question));
    }
  }
  std::ranges::stable_sort(asked, std::greater(),
                           [](const Question& each) { return each.value / each.work; });
  return asked;
}

// For a measurement, its effect. For algorithms, the position and the effect of the best, if any is better.
Bytes Sensitivity::answer(const Question& question) {
  const std::size_t site = question.site;
  Variant variant = variants_[site][question.candidate];
  ByteWriter writer;
  if (!question.sets.empty()) {
    double to_beat = INFINITY;
    for (const Variant& each : variants_[site])
      to_beat = each.candidate == question.candidate ? std::min(to_beat, each.effect.local) : to_beat;
    std::optional<std::size_t> best;
    for (std::size_t i = 0; i < question.sets.size(); ++i) {
      variant.algorithms = question.sets[i].algorithms;
      const double noise = prober_.measure_locally(site, annotation(site, variant)).local;
      if (noise >= to_beat * kWorthwhileAtLayer) continue;
      best = i;
      to_beat = noise;
    }
    if (!best) return {};
    variant.algorithms = question.sets[*best].algorithms;
    writer.put(*best);
  }
  put_effect(writer, prober_.measure(site, annotation(site, variant)));
  return writer.take();
}

void Sensitivity::take_answer(const Question& question, std::string_view answer) {
  std::vector<Variant>& variants = variants_[question.site];
  Variant& plain = variants[question.candidate];
  ByteReader reader(answer);
  if (question.sets.empty()) {
    plain.effect = get_effect(reader);
    plain.is_measured = true;
    return scale_unmeasured(question.site);
  }
  plain.sets_tried += question.sets.size();
  if (reader.is_done()) return;
  const AlgorithmTrial& trial = question.sets.at(reader.get<std::size_t>());
  Variant tuned{plain.candidate, trial.algorithms,
                plain.surcharge + surcharge(question.site, plain.candidate, trial), get_effect(reader), true};
  if (is_clearly_better(tuned.effect, plain.effect)) variants.push_back(std::move(tuned));
}

void Sensitivity::refine(const Knapsack& knapsack, const Picks& picks) {
  std::vector<Question> chosen;
  double left = refining_work();
  for (const Question& question : questions(knapsack, picks)) {
    if (question.work > left) continue;
    left -= question.work;
    chosen.push_back(question);
  }
  std::ranges::stable_sort(chosen, {}, &Question::site);

  std::vector<double> works;
  std::vector<Annotation> tuned;
  for (const Question& question : chosen) {
    works.push_back(question.work);
    Variant variant = variants_[question.site][question.candidate];
    for (const AlgorithmTrial& trial : question.sets) {
      variant.algorithms = trial.algorithms;
      tuned.push_back(annotation(question.site, variant));
    }
  }
  job_.tuner.gather(tuned);
  const std::vector<Bytes> answers =
      job_.rounds.run("measuring close choices", works, [&](Index i) { return answer(chosen[i]); });
  for (std::size_t i = 0; i < chosen.size(); ++i) take_answer(chosen[i], answers[i]);
}

std::vector<double> Sensitivity::predicted_noise(const Picks& picks) const {
  std::vector<double> sums(job_.criteria.size());
  for (std::size_t site = 0; site < picks.size(); ++site) {
    for (std::size_t k = 0; k < sums.size(); ++k) sums[k] += variants_[site][picks[site]].effect.noise[k];
  }
  return sums;
}

Knapsack Sensitivity::knapsack(const std::vector<double>& allowances) const {
  std::vector<std::vector<Knapsack::Item>> items;
  for (const std::vector<Variant>& variants : variants_) {
    items.emplace_back();
    for (const Variant& variant : variants) {
      std::vector<double> loads = variant.effect.noise;
      for (std::size_t k = 0; k < loads.size(); ++k) {
        const double load = loads[k] > 0 ? loads[k] / allowances[k] : 0;
        loads[k] = load < kHeaviestLoad ? load : kHeaviestLoad;
      }
      items.back().push_back({variant.candidate, variant.surcharge, std::move(loads)});
    }
  }
  return {job_.costs, std::move(items)};
}

}  // namespace bitwright
