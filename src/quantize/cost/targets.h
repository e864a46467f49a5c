// The targets behind `make_target`, one to a file.
#pragma once

#include "quantize/card/card.h"
#include "quantize/cost/offers.h"

namespace bitwright {

/// Size is counted alike on every target, so each supplies only its menu and its latency.
class DeviceTarget : public Target {
 public:
  explicit DeviceTarget(Objective objective) : objective_(objective) {}

  Objective objective() const final { return objective_; }
  std::string unit() const final;
  std::string basis() const final;
  Costs price(const Model& model, const Menu& menu, const Workload& workload) const final;

 protected:
  bool is_by_size() const { return objective_ == Objective::size; }

 private:
  virtual std::string latency_unit() const = 0;
  virtual std::string latency_basis() const = 0;
  virtual Costs price_latency(const Model& model, const Menu& menu, const Workload& workload) const = 0;

  Objective objective_;
};

/// The weights of our own 8-bit plans, as a line of a rule.
inline const std::string kByteWeights = "weights = { format = \"uint8\", symmetric = true }\n";
inline const std::string kCalibratedBytes = "activations = \"uint8\"\nobserver = \"minmax\"\n";
/// The patterns whose weights can be stored in any format, but are multiplied as floats or not at all.
inline const std::vector<std::string> kStoredOnly = {"conv_transpose", "gru", "lstm", "rnn", "embedding"};

std::unique_ptr<Target> make_cpu_target(Objective objective);
std::unique_ptr<Target> make_onnxruntime_target(Objective objective);
std::unique_ptr<Target> make_cadence_target(Objective objective);
std::unique_ptr<Target> make_tenstorrent_target(Card card, Objective objective);
std::unique_ptr<Target> read_target_file(const std::string& path, std::optional<Objective> objective);

}  // namespace bitwright
