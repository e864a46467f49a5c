#include "bench_history.h"

#include "progress.h"
#include "text.h"

namespace bitwright::cli {

BenchHistory::BenchHistory(const Arguments& arguments, const Session& session, const TensorMap& inputs)
    : arguments_(arguments), session_(session), inputs_(inputs) {
  if (arguments.save.empty() && arguments.baseline.empty()) return;
  if (!arguments.save.empty()) check_record_path(arguments.save);
  const BenchRecord::Conditions& now = conditions_.emplace(bench_conditions(arguments, session, inputs));
  if (arguments.baseline.empty()) return;
  const BenchRecord& saved = baseline_.emplace(load_record(arguments.baseline));
  warnings_ = compare_conditions(saved.conditions, now, arguments.baseline);
}

void BenchHistory::record(double seconds) {
  if (!conditions_) return;
  const BenchRecord now = record_benchmark(*conditions_, session_, inputs_, seconds);
  if (baseline_) {
    const BenchChanges& changes = changes_.emplace(*baseline_, now);
    warnings_.insert(warnings_.end(), changes.warnings.begin(), changes.warnings.end());
  }
  if (arguments_.save.empty()) return;
  defer_signals();
  save_record(now, arguments_.save);
}

void BenchHistory::add_warnings(std::vector<std::string>& warnings) const {
  warnings.insert(warnings.end(), warnings_.begin(), warnings_.end());
}

void BenchHistory::add_to(Json::Fields& fields) const {
  if (changes_) fields.emplace_back("baseline", changes_->json());
}

void BenchHistory::print() const {
  if (changes_) changes_->print(arguments_.baseline);
  if (!arguments_.save.empty()) fmt::print("\nSaved as {}\n", arguments_.save);
}

}  // namespace bitwright::cli
