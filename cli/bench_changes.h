// `bench --baseline`: what has become slower or faster since a saved benchmark, beyond the noise of both.
#pragma once

#include "bench_record.h"
#include "json.h"

namespace bitwright::cli {

/// Throws if the times could not be compared, and returns a warning for each lesser difference.
std::vector<std::string> compare_conditions(const BenchRecord::Conditions& saved,
                                            const BenchRecord::Conditions& now, const std::string& path);

struct TimeChange {
  std::string name;
  std::string op;
  std::optional<double> saved_ms;  ///< absent for a step that is new
  std::optional<double> ms;        ///< absent for one that is gone
  double noise_ms = 0;             ///< a difference up to this means nothing

  /// "slower", "faster", "same", "new" or "gone".
  std::string verdict() const;
};

struct BenchChanges {
  BenchChanges(const BenchRecord& saved, const BenchRecord& now);

  void print(const std::string& path) const;
  Json json() const;

  TimeChange whole;
  std::vector<TimeChange> operators;  ///< the sums of their steps. Both lists start with the greatest loss.
  std::vector<TimeChange> steps;
  std::vector<std::string> warnings;
};

}  // namespace bitwright::cli
