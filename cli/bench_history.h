// `bench --save` and `bench --baseline`. Without either, this does nothing.
#pragma once

#include "bench_changes.h"

namespace bitwright::cli {

class BenchHistory {
 public:
  /// Refuses a bad file, or a baseline that cannot be compared, before anything is timed. All three must
  /// outlive this.
  BenchHistory(const Arguments& arguments, const Session& session, const TensorMap& inputs);

  /// Times the rounds, compares and saves. `seconds` is about what one run takes.
  void record(double seconds);

  void add_warnings(std::vector<std::string>& warnings) const;
  void add_to(Json::Fields& fields) const;
  void print() const;

 private:
  const Arguments& arguments_;
  const Session& session_;
  const TensorMap& inputs_;
  std::optional<BenchRecord::Conditions> conditions_;
  std::optional<BenchRecord> baseline_;
  std::optional<BenchChanges> changes_;
  std::vector<std::string> warnings_;
};

}  // namespace bitwright::cli
