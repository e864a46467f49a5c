#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bitwright/error.h"
#include "bitwright/tensor.h"

namespace bitwright {

/// How near to the float model a searched plan must stay.
struct Budget {
  /// "sqnr" (dB), "cosine", "pcc" or "top1", which must reach `value`; or "kl" (nats), which must not pass
  /// it. "logits:top1" judges that output alone. Beside a `function`, it is only a name for reports.
  std::string metric;
  double value = 0;
  /// Scores one batch, higher being better. The mean over the batches must reach `value`.
  std::function<double(const TensorMap& reference, const TensorMap& quantized)> function;
};

/// One budget on one output, as the written file met it on samples that the search set aside.
struct Verdict {
  std::string metric;
  std::string output;  ///< empty for a function
  double budget = 0;
  double value = 0;
  double low = 0;  ///< the ends of a 95% confidence interval
  double high = 0;
  bool met = false;      ///< by `value`
  bool certain = false;  ///< by the whole interval
};

/// A whole plan that the search ran, on its selection samples.
struct PlanPoint {
  std::string name;  ///< a fixed plan's; empty for one that the search made
  double cost = 0;
  std::vector<double> values;  ///< one for each verdict
  std::int64_t samples = 0;    ///< few, for a plan that is plainly out of the running
  bool meets = false;          ///< every budget, with the margin that fresh data needs
  bool chosen = false;
};

/// One layer in one format, with every other layer in float.
struct FormatEffect {
  std::string format;     ///< the candidate's name, and any algorithms after a "+"
  double cost = 0;        ///< of the layer alone
  double layer_sqnr = 0;  ///< dB, at the layer's own result
  double sqnr = 0;        ///< dB, at the worst of the judged outputs
  double share = 0;       ///< of the tightest budget, which 1 would use up
  bool measured = false;  ///< if not, `sqnr` and `share` are scaled from another format's
};

struct LayerSensitivity {
  std::string name;
  std::string pattern;
  std::vector<FormatEffect> formats;
  /// Its place in `formats`. Absent if a fixed plan won, and gives the layer a format that is not there.
  std::optional<std::int64_t> chosen;
  double bytes = 0;               ///< in the chosen format
  std::optional<double> seconds;  ///< the same, where the target has times
};

/// What a search found. A cost is in `cost_unit`.
struct SearchReport {
  std::string target;
  std::string minimize;   ///< "latency" or "size"
  std::string cost_unit;  ///< "bytes", "seconds", or the target's own
  double cost = 0;        ///< predicted, for the chosen plan
  double float_cost = 0;
  std::map<std::string, Shape> timed_shapes;  ///< of the inputs that a latency is for; empty by size
  std::vector<Verdict> verdicts;
  std::int64_t selection_samples = 0;
  /// How many files were judged. After a miss a safer plan is written, and the intervals are widened.
  std::int64_t attempts = 1;
  std::vector<PlanPoint> curve;          ///< by cost
  std::vector<LayerSensitivity> layers;  ///< in the graph's order
  std::string plan;                      ///< the TOML that `save_plan` gets
};

/// No plan that quantizes anything meets the budget. Nothing was written.
class BudgetNotMet : public Error {
 public:
  /// Not for users, nor is the constructor.
  struct Details {
    std::vector<Verdict> best;        ///< of the most accurate plan
    std::vector<std::string> layers;  ///< those in the way, the worst first
  };

  BudgetNotMet(const std::string& message, Details details)
      : Error(message), details_(std::make_shared<const Details>(std::move(details))) {}

  const std::vector<Verdict>& best() const { return details_->best; }
  const std::vector<std::string>& layers() const { return details_->layers; }

 private:
  std::shared_ptr<const Details> details_;  // so that copying cannot throw
};

}  // namespace bitwright
