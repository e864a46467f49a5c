// `bench --profile`: each step's time, and its share of its own limit.
#pragma once

#include "bitwright/detail/profile.h"
#include "json.h"

namespace bitwright::cli {

struct Profile {
  Profile(const Session& session, const TensorMap& inputs, int runs);

  void print() const;
  void add_to(Json::Fields& fields) const;

  std::vector<detail::StepTime> steps;
  detail::MachineLimits limits;
};

}  // namespace bitwright::cli
