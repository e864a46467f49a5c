#include "quantize/cost/targets.h"

#include "base/letter_case.h"
#include "quantize/cost/size.h"

namespace bitwright {

std::string DeviceTarget::unit() const { return is_by_size() ? "bytes" : latency_unit(); }

std::string DeviceTarget::basis() const {
  return is_by_size() ? "Costs are the bytes of the written file." : latency_basis();
}

Costs DeviceTarget::price(const Model& model, const Menu& menu, const Workload& workload) const {
  return is_by_size() ? price_by_size(model, menu, workload) : price_latency(model, menu, workload);
}

std::unique_ptr<Target> make_target(const std::string& name, std::optional<Objective> objective) {
  const Objective or_latency = objective.value_or(Objective::latency);
  const std::string lower = lower_case(name);
  if (name.empty() || lower == "cpu") return make_cpu_target(or_latency);
  if (lower == "onnxruntime") return make_onnxruntime_target(or_latency);
  if (lower == "cadence") return make_cadence_target(objective.value_or(Objective::size));
  if (lower == "tenstorrent") return make_tenstorrent_target(load_card("blackhole"), or_latency);
  return names_card(name) ? make_tenstorrent_target(load_card(name), or_latency)
                          : read_target_file(name, objective);
}

}  // namespace bitwright
