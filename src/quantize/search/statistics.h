// The few facts of statistics that margins and confidence intervals need.
#pragma once

#include "base/shape.h"

namespace bitwright {

/// The value that Student's t exceeds with the chance `tail`, which is below one half.
double t_quantile(double tail, Index degrees);

/// The jackknife's standard error of an estimate, from its values with each group left out in turn.
double jackknife_error(const std::vector<double>& left_out);

struct Interval {
  double low = 0;
  double high = 0;
};

/// Wilson's interval for a proportion of `count` trials, at `z` standard errors.
Interval wilson_interval(double proportion, double count, double z);

}  // namespace bitwright
