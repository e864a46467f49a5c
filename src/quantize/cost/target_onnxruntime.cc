// ONNX Runtime on a CPU. We do not link it, so nothing is timed: its costs are a formula, whose rates were
// fitted to its times. bench/targets.py checks them against the real thing.
#include "base/cpu.h"
#include "quantize/cost/rates.h"
#include "quantize/cost/targets.h"

namespace bitwright {
namespace {

Offers onnxruntime_offers(bool is_by_size) {
  Offers offers{.rules = {{"int8", {"linear"}, kByteWeights + "activations = \"uint8\"\n"},
                          {"int8-static", {"linear"}, kByteWeights + kCalibratedBytes},
                          {"int8-static",
                           {"conv_relu", "conv"},
                           kByteWeights + kCalibratedBytes + "outputs = \"uint8\"\n"}},
                .fixed_plans = {"float", "int8", "int8-static"}};
  if (is_by_size) offers.rules.push_back({"w8", {"embedding"}, kByteWeights});
  return offers;
}

Rates onnxruntime_rates(const Candidate& candidate) {
  return {.per_product = candidate.annotation.is_float() ? 1 : 0.6};
}

class OnnxRuntimeTarget final : public DeviceTarget {
 public:
  using DeviceTarget::DeviceTarget;

  Menu menu(const Graph& graph) const override {
    Menu menu = make_menu(graph, onnxruntime_offers(is_by_size()));
    keep_plans_with_candidates(menu);
    return menu;
  }

 private:
  std::string latency_unit() const override { return "percent"; }
  std::string latency_basis() const override { return ""; }
  Costs price_latency(const Model& model, const Menu& menu, const Workload& workload) const override {
    return in_percent(price_by_rates(model, menu, workload, onnxruntime_rates));
  }
};

}  // namespace

std::unique_ptr<Target> make_onnxruntime_target(Objective objective) {
  return std::make_unique<OnnxRuntimeTarget>(objective);
}

}  // namespace bitwright
