#include "quantize/search/rounds.h"

#include <algorithm>

namespace bitwright {
namespace {

constexpr Index kProgressSteps = 1000;

}  // namespace

std::vector<Bytes> Rounds::run(std::string_view stage, const std::vector<double>& works, Trials::Run trial) {
  std::vector<double> starts;
  for (const double work : works) {
    starts.push_back(spent_);
    spent_ += work;
  }
  expected_ = std::max(expected_, spent_ * 1.05);
  return trials_.map(stage, std::ssize(works), [&](Index i) {
    if (starts[i] > 0) shown_ = std::max(shown_, static_cast<Index>(kProgressSteps * starts[i] / expected_));
    tick();
    return trial(i);
  });
}

void Rounds::finish() {
  shown_ = kProgressSteps;
  tick();
}

void Rounds::tick() const {
  if (progress_) progress_("searching", shown_, kProgressSteps);
}

}  // namespace bitwright
