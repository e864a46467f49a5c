// What the search may choose from on a target, and what each choice costs there. docs/targets.md describes
// the targets.
//
//   const auto target = make_target("cpu", Objective::size);
//   const Menu menu = target->menu(model.graph);                // no clock, and no weight is read
//   const Costs costs = target->price(model, menu, workload);   // plain tables
#pragma once

#include <array>

#include "base/thread_pool.h"
#include "quantize/plan/annotate.h"

namespace bitwright {

class Trials;

enum class Objective : std::uint8_t { latency, size };

/// One way to store and compute a layer.
struct Candidate {
  std::string label;  ///< short, and the same at every site that offers these settings: "int8"
  /// A rule's keys but for `name`, as lines of TOML that each end in a newline. `pattern` is among them.
  std::string settings;
  Annotation annotation;                  ///< what that rule makes of the layer
  std::optional<std::size_t> offer = {};  ///< the target's rule that it came from; none for plain float
};

/// A layer for which there is a choice.
struct Site {
  std::string name;
  std::string glob;  ///< matches no other layer; its name, where that is enough
  /// The first is float, or the most exact on a device that has no float. The others are in no order: neither
  /// cost nor error need fall along them. Only such a device can leave a site with one candidate.
  std::vector<Candidate> candidates;

  const Layer& layer() const { return candidates[0].annotation.layer; }
};

/// For each site, the position of one of its candidates.
using Choice = std::vector<std::size_t>;

/// A built-in plan that suits the target, to compare a search with.
struct FixedPlan {
  std::string name;              ///< for `load_plan`
  std::optional<Choice> choice;  ///< if the candidates spell it exactly
  /// If each site has a candidate with the plan's operands. It then takes the same time as the plan.
  std::optional<Choice> nearest;
};

/// Everything that a search can choose, for one graph.
struct Menu {
  std::vector<Site> sites;  ///< in the graph's order
  std::vector<FixedPlan> fixed_plans;
  std::vector<std::size_t> idle_offers;  ///< those of the target's rules that took no layer
  std::vector<std::string> warnings;

  /// A rule for no site, which applies wherever it can: a sum that follows its convolutions into codes.
  struct Follower {
    std::string settings;
    std::string label;
    /// For each layer that it could take, the sites that must all have `label` for that.
    std::vector<std::vector<std::size_t>> leaders;
  };
  std::vector<Follower> followers;

  /// Each site's candidate with this label, or its first if it has none.
  Choice uniform(std::string_view label) const;
  /// The keys of each rule that must come after the sites' own.
  std::vector<std::string> closing_rules(const Choice& choice) const;
  /// A whole plan, with one rule for each set of settings in use and no comments.
  std::string plan_text(const Choice& choice) const;
};

/// Two sites that cost more if they choose differently: a fusion is lost, values are converted, or a weight
/// that they share is stored twice.
struct Coupling {
  std::array<std::size_t, 2> sites;        ///< the earlier one first
  std::vector<std::vector<double>> extra;  ///< by the first's candidate, then the second's; never negative
  bool stands_for_shared = false;  ///< it only approximates a `SharedCost`, which `total` uses instead
};

/// What is paid once if any of its users is chosen: a tied weight, or a function's body in the file.
struct SharedCost {
  std::vector<std::array<std::size_t, 2>> users;  ///< each a site and one of its candidates
  double cost = 0;
  double share = 0;  ///< what each user's own cost already holds of it
};

/// `constant`, `own` and `couplings` add up to a choice's cost, but for the few kilobytes in `shared`.
struct Costs {
  double constant = 0;                   ///< of all that no choice changes
  std::vector<std::vector<double>> own;  ///< by site and candidate, among neighbours that chose alike
  std::vector<Coupling> couplings;
  std::vector<SharedCost> shared;
  std::vector<double> fixed_plans;  ///< in the menu's order
  std::vector<std::string> warnings;

  /// The whole model's cost, with `shared` too. It runs nothing.
  double total(const Choice& choice) const;
};

/// The conditions under which latency counts. Size reads only the last two.
struct Workload {
  const TensorMap& sample;  ///< inputs of the usual shapes
  ThreadPool& pool;
  Progress progress;
  Trials& trials;
};

class Target {
 public:
  virtual ~Target() = default;

  virtual Objective objective() const = 0;
  /// "bytes", "seconds", "cycles", "percent" of the float model's time, or that of the user's file.
  virtual std::string unit() const = 0;
  /// One sentence for the report, which says what the costs rest on.
  virtual std::string basis() const = 0;
  /// Whether costs are times of our own runtime, so that `time_in_turns` can check them.
  virtual bool is_timed_here() const { return false; }

  /// `graph` is the float one, as `load_model` gives it.
  virtual Menu menu(const Graph& graph) const = 0;
  virtual Costs price(const Model& model, const Menu& menu, const Workload& workload) const = 0;
};

/// `name` is "cpu" or "", "onnxruntime", "tenstorrent", a card, "cadence", or a file of a card or of
/// candidates. Without an objective, the target's usual one holds. Throws for a bad name or file.
std::unique_ptr<Target> make_target(const std::string& name, std::optional<Objective> objective);

class Engine;

/// Each engine's median seconds for one run. They take turns, so that a busy machine slows all alike.
std::vector<double> time_in_turns(std::span<const Engine* const> engines, const TensorMap& inputs);

}  // namespace bitwright
