// What the budgets ask of a model's outputs, and what a set of samples says about that.
#pragma once

#include "base/shape.h"
#include "bitwright/search.h"
#include "kernels/compare/compare.h"

namespace bitwright {

enum class Metric : std::uint8_t { sqnr, cosine, pcc, top1, kl, function };

/// What some batches showed of one criterion.
struct Tally {
  ErrorSums sums;
  double broken = 0;  ///< batches with a wrong shape, or with a new NaN or infinity
  double rows = 0;    ///< of class scores; for a function, the batches
  double total = 0;   ///< of the rows' flips, divergences or scores
  double flip_chances = 0;
  double choice_noise = 0;

  /// Adds `other` this many times; -1 takes it out again.
  void add(const Tally& other, double times = 1);
};

/// The tallies of one criterion, a batch apart or, if there are many batches, in a bounded number of groups.
/// Their spread gives the confidence intervals, so batches are taken to be independent and rows are not.
class Evidence {
 public:
  void add(const Tally& tally);

  Index batches() const { return batches_; }
  const std::vector<Tally>& groups() const { return groups_; }
  Tally total() const;

 private:
  std::vector<Tally> groups_;
  Index batches_ = 0;
};

/// One budget on one output.
struct Criterion {
  Metric metric = Metric::sqnr;
  Budget budget;  ///< its `metric` is the name alone
  std::string output;
  /// What its noise is measured on: `output`, or for a function every output that could be judged.
  std::vector<std::string> watched;
  double float_score = 0;  ///< of a function

  /// Enough for `noise` and `sqnr`. It does not call a function.
  Tally measure_noise(const TensorMap& reference, const TensorMap& found) const;
  Tally measure(const TensorMap& reference, const TensorMap& found) const;

  /// A measure of error in which the parts of different layers roughly add.
  double noise(const Tally& tally) const;
  /// The noise that the budget allows, if that can be told without trying.
  std::optional<double> allowed_noise() const;
  /// Whether the metric is a smooth function of the errors, so that small differences in it are real.
  bool is_smooth() const { return allowed_noise().has_value(); }

  /// The logarithm of the factor by which the noise is too large, if the metric is `margin` standard errors
  /// worse than it seems. Not above 0, the budget is met.
  double excess(const Evidence& evidence, double margin) const;
  /// The interval is widened so that it holds for the best of several `attempts`.
  Verdict verdict(const Evidence& evidence, Index attempts = 1) const;

  /// For example "cosine 0.999 on "logits"".
  std::string describe(double value) const;
};

/// How many standard errors inside the budget a metric must lie for `fresh_batches` other batches to meet
/// it 19 times in 20.
double safety_margin(const Evidence& evidence, Index fresh_batches);

double noise_to_signal(const Tally& tally);

/// Throws for a name that is no metric, or a value that it cannot take.
void check_budgets(const std::vector<Budget>& budgets);

/// `sample` is the float model's result for one batch. Throws if a metric fits no output.
std::vector<Criterion> make_criteria(const std::vector<Budget>& budgets, const std::vector<ValueInfo>& inputs,
                                     const std::vector<ValueInfo>& outputs, const TensorMap& sample);

}  // namespace bitwright
