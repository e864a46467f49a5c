// Each layer's effect on the model's outputs, in each format.
//
// A format's error at the layer's own result is cheap to measure. What the rest of the model makes of that
// error is measured for one format of each layer, and scaled to the others. Further runs, and the accuracy
// algorithms, then go to the layers where they could change the choice.
#pragma once

#include "quantize/search/knapsack.h"
#include "quantize/search/probes.h"

namespace bitwright {

/// A candidate of the menu, perhaps with algorithms.
struct Variant {
  std::size_t candidate = 0;
  Algorithms algorithms;
  double surcharge = 0;  ///< what its algorithms, or a table's size, add to its cost
  Effect effect;
  bool is_measured = false;    ///< if not, `effect` is scaled from another variant's
  std::size_t sets_tried = 0;  ///< of algorithms, on a variant that has none
};

class Sensitivity {
 public:
  /// It measures nothing yet.
  explicit Sensitivity(const SearchJob& job);

  double forward_work() const { return prober_.forward_work(); }
  /// About what `survey` takes, and at most what one `refine` does.
  double survey_work() const;
  double refining_work() const;

  void survey();
  /// Measures what is most in doubt about `picks`, which solve `knapsack`. Variants keep their positions.
  void refine(const Knapsack& knapsack, const Picks& picks);
  void release() { prober_.release(); }

  /// Each site's candidates come first, in the menu's order.
  const std::vector<std::vector<Variant>>& variants() const { return variants_; }
  Annotation annotation(std::size_t site, const Variant& variant) const;
  std::string label(std::size_t site, const Variant& variant) const;
  bool is_float(std::size_t site, const Variant& variant) const;

  /// The sum of the layers' noises, by criterion.
  std::vector<double> predicted_noise(const Picks& picks) const;
  /// With an allowance of noise for each criterion.
  Knapsack knapsack(const std::vector<double>& allowances) const;

 private:
  struct Question;

  void charge_for_tables();
  void choose_sample_counts();
  double local_work(std::size_t site, const Variant& variant) const;
  double probe_work(std::size_t site, const Variant& variant) const;
  double site_survey_work(std::size_t site) const;
  Bytes survey_site(std::size_t site);

  std::vector<AlgorithmTrial> untried_algorithms(std::size_t site, const Variant& variant) const;
  Question tuning_question(std::size_t site, std::size_t candidate) const;
  double surcharge(std::size_t site, std::size_t candidate, const AlgorithmTrial& trial) const;
  std::vector<Question> questions(const Knapsack& knapsack, const Picks& picks) const;
  Bytes answer(const Question& question);
  void take_answer(const Question& question, std::string_view answer);
  void scale_unmeasured(std::size_t site);

  const SearchJob& job_;
  Prober prober_;
  std::vector<std::vector<Variant>> variants_;
  Index local_samples_ = 1;
  Index samples_ = 1;
  bool probes_all_ = false;  // the model is so small that nothing need be scaled
};

}  // namespace bitwright
