// Costs by formula, for a device that cannot be timed here.
#pragma once

#include "quantize/cost/costs.h"

namespace bitwright {

/// What each thing that a layer handles costs. The layer costs their sum.
struct Rates {
  double per_product = 0;  ///< one multiply-add
  double per_weight = 0;
  double per_input = 0;
  double per_output = 0;
  double per_layer = 0;
  /// For each value that passes to or from a neighbour with another label. The dearer side's is taken.
  double per_conversion = 0;
};

/// `rates_of` is also asked about the layers that have no choice, which are float and have no label.
/// Each of the menu's fixed plans must have a nearest choice.
Costs price_by_rates(const Model& model, const Menu& menu, const Workload& workload,
                     const std::function<Rates(const Candidate&)>& rates_of);

/// Rescales costs so that the first candidates come to 100.
Costs in_percent(Costs costs);

}  // namespace bitwright
