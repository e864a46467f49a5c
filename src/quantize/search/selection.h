// Choosing the plan. The knapsack proposes, whole runs confirm, and what they show corrects its allowances.
#pragma once

#include "quantize/search/sensitivity.h"
#include "quantize/search/whole_runs.h"

namespace bitwright {

/// A whole plan, and what is known of it.
struct Contender {
  std::string name;            ///< of a fixed plan
  std::optional<Picks> picks;  ///< absent only for a fixed plan that the menu cannot spell
  double cost = 0;
  WholeRun run;                ///< without evidence if it was not run
  std::vector<double> excess;  ///< by criterion, with the safety margin
  bool meets = false;          ///< on all the selection batches

  /// Whether it is within every budget on the batches that it was run on, however few.
  bool passes() const;
};

class Selection {
 public:
  explicit Selection(const SearchJob& job);

  /// The cheapest plan found that meets the budget. Absent if none that quantizes anything does.
  std::optional<Contender> run();
  /// For when `failed` missed the verdict: a plan with about `share` of its noise, or less if no other is
  /// near. Absent if it was the most accurate. It runs nothing, and so learns nothing from the verdict.
  std::optional<Contender> safer_than(const Contender& failed, double share) const;

  /// The most accurate plan that quantizes something. After a `run` that found none, it has been run.
  Contender gentlest() const;
  const std::vector<Contender>& tried() const { return tried_; }
  const Sensitivity& sensitivity() const { return sensitivity_; }
  /// By criterion: the sum of the layers' noises that the runs so far suggest will just meet it.
  std::vector<double> allowances() const;
  Knapsack knapsack() const { return sensitivity_.knapsack(allowances()); }

  /// A cost from the tables, scaled as that of the nearest plan that was timed whole.
  double corrected(double cost) const;

  /// The plan's rules, as TOML.
  std::string rules_of(const Contender& contender, bool abbreviates = false) const;

 private:
  double whole_run_work(Index batches) const;
  void try_plans(std::string_view stage, std::vector<Contender> contenders, Index batches);
  void screen_fixed_plans();
  void refine();
  void confirm();
  void polish();
  void finish_fixed_plans();
  void time_finalists();

  double allowance(std::size_t k) const;  // of one criterion
  Contender contender_for(const Knapsack& knapsack, Picks picks) const;
  const Contender* find_tried(const Picks& picks) const;
  const Contender* cheapest_meeting(bool among_searched = false) const;
  double cost_to_beat() const;

  const SearchJob& job_;
  Sensitivity sensitivity_;
  double batch_work_;  // of one batch through a whole plan
  Index batches_;
  Index screening_batches_;
  std::vector<Contender> tried_;
  std::vector<std::array<double, 2>> timed_;  // costs from the tables, each with the time that was measured
};

}  // namespace bitwright
