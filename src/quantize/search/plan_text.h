// A searched plan, as a short file that a person can read and edit.
#pragma once

#include "quantize/plan/split.h"
#include "quantize/search/sensitivity.h"

namespace bitwright {

/// One rule for each set of settings in use, with a comment on its share of the load in `knapsack`. If
/// `abbreviates`, names that differ only in a number become one glob, which may match more than was meant.
std::string rules_text(const Menu& menu, const Sensitivity& sensitivity, const Knapsack& knapsack,
                       const Picks& picks, bool abbreviates);

/// The rule that stands for a built-in plan.
std::string inclusion_text(const std::string& plan);

/// What comes before the rules. `comments` are lines without their "# ".
std::string heading_text(const std::vector<std::string>& comments, const Split& split);

}  // namespace bitwright
