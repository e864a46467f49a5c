#include "quantize/search/criteria.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/dtype.h"
#include "base/error.h"
#include "base/function_ref.h"
#include "quantize/search/statistics.h"
#include "quantize/stream/accuracy.h"

namespace bitwright {
namespace {

constexpr Index kMostGroups = 256;
constexpr double kMissChance = 0.05;

// In the order of `Metric`.
const std::vector<std::string> kMetricNames = {"sqnr", "cosine", "pcc", "top1", "kl"};

bool judges_classes(Metric metric) { return metric == Metric::top1 || metric == Metric::kl; }

// The number of classes of [classes], [batch, classes], [batch, tokens, classes] or [batch, classes, 1, 1].
// It is below 2 for anything else.
Index class_count(const Tensor& scores) {
  const Shape& shape = scores.shape();
  if (!is_floating(scores.dtype()) || shape.empty()) return 0;
  if (shape.size() == 4 && shape[2] == 1 && shape[3] == 1) return shape[1];
  return shape.size() <= 3 ? shape.back() : 0;
}

void tally_rows(Metric metric, std::span<const float> reference, std::span<const float> found, Index classes,
                Tally& tally) {
  std::vector<float> scratch;
  for (Index start = 0; classes > 0 && start < std::ssize(reference); start += classes) {
    const std::span<const float> x = reference.subspan(start, classes);
    const std::span<const float> y = found.subspan(start, classes);
    if (metric == Metric::kl) {
      const double nats = divergence(x, y, scratch);
      if (std::isnan(nats)) continue;  // the float model's row is no distribution either
      tally.total += nats;
    } else {
      const ChoiceDifference difference = compare_choices(x, y);
      tally.total += difference.flipped ? 1 : 0;
      tally.flip_chances += difference.flip_chance;
      tally.choice_noise += difference.noise;
    }
    tally.rows += 1;
  }
}

double per_row(double sum, const Tally& tally) { return tally.rows > 0 ? sum / tally.rows : 0; }

// A loss is the metric on a scale where less is better. Except for a function's, 0 is perfect.
double loss_of(Metric metric, const Tally& tally) {
  if (metric == Metric::function) return -per_row(tally.total, tally);
  if (tally.broken > 0) return metric == Metric::sqnr || metric == Metric::kl ? INFINITY : 1;
  if (metric == Metric::cosine) return 1 - tally.sums.cosine();
  if (metric == Metric::pcc) return 1 - tally.sums.pcc();
  return metric == Metric::sqnr ? noise_to_signal(tally) : per_row(tally.total, tally);
}

double loss_of_value(Metric metric, double value) {
  if (metric == Metric::sqnr) return std::pow(10, -value / 10);
  if (metric == Metric::function) return -value;
  return metric == Metric::kl ? value : 1 - value;
}

double value_of_loss(Metric metric, double loss) {
  if (metric == Metric::sqnr) return -10 * std::log10(loss);
  if (metric == Metric::function) return -loss;
  return metric == Metric::kl ? loss : std::max(1 - loss, -1.0);
}

struct LossEstimate {
  double value = 0;
  double error = 0;  // the standard one

  // Errors are skewed towards large ones, so the interval is even on a logarithmic scale.
  double scaled_by(double errors) const { return value > 0 ? value * std::exp(errors * error / value) : 0; }
  double shifted_by(double errors) const { return value + errors * error; }
};

LossEstimate estimate_loss(const Evidence& evidence, FunctionRef<double(const Tally&)> statistic) {
  const Tally total = evidence.total();
  std::vector<double> left_out;
  for (const Tally& group : evidence.groups()) {
    Tally rest = total;
    rest.add(group, -1);
    left_out.push_back(statistic(rest));
  }
  const double error = jackknife_error(left_out);
  return {statistic(total), std::isfinite(error) ? error : 0};
}

// Rows of one batch flip together, so they may count for fewer than they are.
Interval flip_interval(const LossEstimate& flips, double rows, double z) {
  const double variance = flips.error * flips.error;
  const double independent = variance > 0 ? flips.value * (1 - flips.value) / variance : rows;
  return wilson_interval(flips.value, std::max(std::min(independent, rows), 1.0), z);
}

double log_ratio(double loss, double allowed) {
  if (loss <= 0) return -INFINITY;
  return allowed > 0 ? std::log(loss / allowed) : INFINITY;
}

struct BudgetName {
  std::string output;  // empty if it names none
  std::string metric;
};

BudgetName parse_budget_name(const std::string& name) {
  const std::size_t colon = name.rfind(':');
  if (colon == std::string::npos) return {"", name};
  return {name.substr(0, colon), name.substr(colon + 1)};
}

Metric find_metric(const std::string& name) {
  const auto found = std::ranges::find(kMetricNames, name);
  if (found == kMetricNames.end()) {
    fail(R"(unknown metric "{}"; did you mean "{}"? The metrics are {})", name, nearest(name, kMetricNames),
         join(kMetricNames));
  }
  return static_cast<Metric>(found - kMetricNames.begin());
}

bool name_holds(const std::string& name, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return name.find(word) != name.npos; });
}

// Which outputs each metric judges.
class OutputChooser {
 public:
  OutputChooser(const std::vector<ValueInfo>& inputs, const std::vector<ValueInfo>& outputs,
                const TensorMap& sample)
      : sample_(sample) {
    const bool takes_cache = std::ranges::any_of(
        inputs, [](const ValueInfo& input) { return name_holds(input.name, {"past", "cache"}); });
    std::vector<std::string> floats;
    for (const ValueInfo& output : outputs) {
      all_.push_back(output.name);
      if (!is_floating(sample.at(output.name).dtype())) continue;
      floats.push_back(output.name);
      const bool is_cache = output.name.starts_with("present") || name_holds(output.name, {"past_key"}) ||
                            (takes_cache && name_holds(output.name, {"past", "present", "cache"}));
      if (!is_cache) results_.push_back(output.name);
    }
    if (results_.empty()) results_ = floats;
  }

  /// A decoder's caches matter only through its next logits, so they are judged only if named.
  std::vector<std::string> choose(Metric metric, const BudgetName& name) const {
    if (metric == Metric::function) return results_.empty() ? all_ : results_;
    if (!name.output.empty() && !sample_.contains(name.output)) {
      fail(R"(the budget names the output "{}", but the model gives {})", name.output, describe(all_));
    }
    std::vector<std::string> chosen = name.output.empty() ? results_ : std::vector{name.output};
    std::erase_if(chosen, [&](const std::string& output) { return !fits(metric, sample_.at(output)); });
    if (chosen.empty()) {
      fail("{} needs {}, but the model gives {}; {}", name.metric,
           judges_classes(metric)
               ? "float class scores, as [batch, classes] or [batch, tokens, classes] with at least 2 classes"
               : "a float output",
           describe(name.output.empty() ? all_ : std::vector{name.output}),
           judges_classes(metric) && !results_.empty()
               ? "use sqnr, cosine or pcc, or from Python a function of your own"
               : "export the model with its scores as an output, or from Python judge it with a function");
    }
    if (!judges_classes(metric)) return chosen;
    std::vector<std::string> scores = chosen;
    std::erase_if(scores,
                  [](const std::string& each) { return !name_holds(each, {"logit", "prob", "score"}); });
    return scores.empty() ? std::vector{chosen[0]} : scores;
  }

 private:
  static bool fits(Metric metric, const Tensor& output) {
    return judges_classes(metric) ? class_count(output) > 1 : is_floating(output.dtype());
  }

  std::string describe(const std::vector<std::string>& names) const {
    constexpr std::size_t kMostListed = 6;
    std::vector<std::string> parts;
    for (const std::string& name : std::span(names).first(std::min(names.size(), kMostListed)))
      parts.push_back(text("\"{}\" {}", name, to_string(type_of(sample_.at(name)))));
    return join(parts) + (names.size() > kMostListed ? ", ..." : "");
  }

  const TensorMap& sample_;
  std::vector<std::string> all_;
  std::vector<std::string> results_;  // the float outputs that are not caches
};

}  // namespace

void Tally::add(const Tally& other, double times) {
  sums.add(other.sums, times);
  broken += times * other.broken;
  rows += times * other.rows;
  total += times * other.total;
  flip_chances += times * other.flip_chances;
  choice_noise += times * other.choice_noise;
}

void Evidence::add(const Tally& tally) {
  if (batches_ < kMostGroups) groups_.emplace_back();
  groups_[batches_++ % kMostGroups].add(tally);
}

Tally Evidence::total() const {
  Tally sum;
  for (const Tally& group : groups_) sum.add(group);
  return sum;
}

Tally Criterion::measure_noise(const TensorMap& reference, const TensorMap& found) const {
  Tally tally;
  for (const std::string& name : watched) {
    const Tensor x = as_float(reference.at(name));
    const Tensor y = as_float(found.at(name));
    if (x.shape() != y.shape() || std::isinf(add_errors(x.values<float>(), y.values<float>(), tally.sums))) {
      tally.broken = 1;
    } else if (judges_classes(metric)) {
      tally_rows(metric, x.values<float>(), y.values<float>(), class_count(x), tally);
    }
  }
  return tally;
}

Tally Criterion::measure(const TensorMap& reference, const TensorMap& found) const {
  Tally tally = measure_noise(reference, found);
  if (metric != Metric::function) return tally;
  tally.rows = 1;
  tally.total = budget.function(reference, found);
  if (!std::isnan(tally.total)) return tally;
  if (tally.broken == 0) fail("the budget's function \"{}\" returned NaN", budget.metric);
  tally.total = -INFINITY;
  return tally;
}

double Criterion::noise(const Tally& tally) const {
  if (tally.broken > 0) return INFINITY;
  if (metric == Metric::function) return noise_to_signal(tally);
  return metric == Metric::top1 ? per_row(tally.choice_noise, tally) : std::max(loss_of(metric, tally), 0.0);
}

std::optional<double> Criterion::allowed_noise() const {
  if (metric == Metric::top1 || metric == Metric::function) return std::nullopt;
  return loss_of_value(metric, budget.value);
}

double Criterion::excess(const Evidence& evidence, double margin) const {
  const LossEstimate loss =
      estimate_loss(evidence, [&](const Tally& tally) { return loss_of(metric, tally); });
  const double allowed = loss_of_value(metric, budget.value);
  if (metric == Metric::function) {
    // A score that is infinite for the float model is taken to be in dB.
    if (std::isinf(float_score)) return (loss.shifted_by(margin) - allowed) * std::numbers::ln10 / 10;
    return log_ratio(loss.shifted_by(margin) + float_score, allowed + float_score);
  }
  if (metric != Metric::top1) return log_ratio(loss.scaled_by(margin), allowed);
  const LossEstimate chance =
      estimate_loss(evidence, [](const Tally& tally) { return per_row(tally.flip_chances, tally); });
  // Flips grow with the errors' size, which is the root of the noise.
  return 2 * log_ratio(std::max(loss.shifted_by(margin), chance.shifted_by(margin)), allowed);
}

Verdict Criterion::verdict(const Evidence& evidence, Index attempts) const {
  const double t =
      t_quantile(kMissChance / 2 / static_cast<double>(attempts), std::ssize(evidence.groups()) - 1);
  const LossEstimate loss =
      estimate_loss(evidence, [&](const Tally& tally) { return loss_of(metric, tally); });
  Interval losses{loss.scaled_by(-t), loss.scaled_by(t)};
  if (metric == Metric::top1) losses = flip_interval(loss, evidence.total().rows, t);
  if (metric == Metric::function) losses = {loss.shifted_by(-t), loss.shifted_by(t)};

  const auto meets = [&](double value) {
    return metric == Metric::kl ? value <= budget.value : value >= budget.value;
  };
  const double value = value_of_loss(metric, loss.value);
  const double best = value_of_loss(metric, losses.low);
  const double worst = value_of_loss(metric, losses.high);
  return {budget.metric,         output,       budget.value, value, std::min(best, worst),
          std::max(best, worst), meets(value), meets(worst)};
}

std::string Criterion::describe(double value) const {
  const std::string place = output.empty() ? "" : text(" on \"{}\"", output);
  if (metric == Metric::sqnr) return text("sqnr {:.4g} dB{}", value, place);
  const bool is_near_one = metric == Metric::cosine || metric == Metric::pcc;
  return text("{} {:.{}g}{}", budget.metric, value, is_near_one ? 12 : 6, place);
}

double safety_margin(const Evidence& evidence, Index fresh_batches) {
  // The other batches have an error of their own.
  const double share = static_cast<double>(evidence.batches()) / static_cast<double>(fresh_batches);
  return std::sqrt(1 + share) * t_quantile(kMissChance, std::ssize(evidence.groups()) - 1);
}

double noise_to_signal(const Tally& tally) {
  if (tally.broken > 0) return INFINITY;
  return tally.sums.ee > 0 ? tally.sums.ee / tally.sums.xx : 0;
}

void check_budgets(const std::vector<Budget>& budgets) {
  for (const Budget& budget : budgets) {
    if (!std::isfinite(budget.value)) fail("the budget for {} must be a finite number", budget.metric);
    if (budget.function) continue;
    const Metric metric = find_metric(parse_budget_name(budget.metric).metric);
    if (metric == Metric::kl && budget.value < 0)
      fail("the budget for kl is the most nats allowed, so it cannot be {}", budget.value);
    if (metric != Metric::kl && metric != Metric::sqnr && (budget.value <= 0 || budget.value > 1)) {
      fail("the budget for {} must be above 0 and at most 1, such as 0.99; found {}", budget.metric,
           budget.value);
    }
  }
}

std::vector<Criterion> make_criteria(const std::vector<Budget>& budgets, const std::vector<ValueInfo>& inputs,
                                     const std::vector<ValueInfo>& outputs, const TensorMap& sample) {
  const OutputChooser chooser(inputs, outputs, sample);
  std::vector<Criterion> criteria;
  for (const Budget& budget : budgets) {
    if (budget.function) {
      criteria.push_back({Metric::function, budget, "", chooser.choose(Metric::function, {})});
      continue;
    }
    const BudgetName name = parse_budget_name(budget.metric);
    const Metric metric = find_metric(name.metric);
    for (const std::string& output : chooser.choose(metric, name))
      criteria.push_back({metric, {name.metric, budget.value}, output, {output}});
  }
  return criteria;
}

}  // namespace bitwright
