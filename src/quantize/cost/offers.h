// From the rules that a target offers to the menu of one graph.
#pragma once

#include "quantize/cost/costs.h"

namespace bitwright {

/// A rule that a target can run. Offers with one label act as a plan does: the first to match a layer has it.
struct Offer {
  std::string label;
  std::vector<std::string> patterns;  ///< none for those that `settings` suit
  std::string settings;               ///< lines of TOML: formats, observer and arithmetic
  std::string selection = {};         ///< more lines, `name` and `role`, if it is only for some layers
};

struct Offers {
  /// Among a site's candidates, float comes first and the others follow in this order.
  std::vector<Offer> rules;
  std::vector<std::string> fixed_plans;
  /// Whether every layer may stay float. If not, one may where a rule has no formats.
  bool has_float = true;
  /// If set, the label under which convolutions pass codes, so that a residual sum should follow them.
  std::string label_of_codes = {};
  /// If set, it says whether the target can run a layer so.
  std::function<bool(const Annotation&)> allows = {};
};

inline constexpr std::string_view kFloatLabel = "float";

Menu make_menu(const Graph& graph, const Offers& offers);

/// Keeps the fixed plans that the target's own candidates can stand for.
void keep_plans_with_candidates(Menu& menu);

/// Fills in `costs.fixed_plans` from the tables. Each plan must have a nearest choice.
void price_nearest_choices(const Menu& menu, Costs& costs);

/// What the plan of a choice makes of the graph, given calibration data.
Annotations annotate_choice(const Graph& graph, const Menu& menu, const Choice& choice);

/// In quotes, with TOML's escapes.
std::string toml_string(std::string_view value);

}  // namespace bitwright
