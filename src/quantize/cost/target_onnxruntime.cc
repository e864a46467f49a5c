// ONNX Runtime on a CPU like this one. We do not link it, so nothing is timed: its costs are a formula, whose
// rates were fitted to its times (docs/targets.md). bench/targets.py checks them against the real thing.
#include <algorithm>

#include "base/cpu.h"
#include "quantize/cost/rates.h"
#include "quantize/cost/targets.h"

namespace bitwright {
namespace {

// uint8 by uint8 is the one product that it runs on integer kernels, and exactly, on every x86 CPU. A
// convolution gets those kernels only if its result is rounded too.
Offers onnxruntime_offers(bool is_by_size) {
  const std::string calibrated = kByteWeights + kCalibratedBytes;
  Offers offers{.rules = {{"int8", {"linear"}, kByteWeights + "activations = \"uint8\"\n"},
                          {"int8-static", {"linear"}, calibrated},
                          {"int8-static", {"conv_relu", "conv"}, calibrated + "outputs = \"uint8\"\n"}},
                .fixed_plans = {"float", "int8", "int8-static"},
                .label_of_codes = "int8-static"};
  // It gathers a table's codes before it decodes them.
  if (is_by_size) offers.rules.push_back({"int8", {"embedding"}, kByteWeights});
  offers.allows = [](const Annotation& each) {
    return each.layer.kernel != Layer::Kernel::none && each.reason.empty();
  };
  return offers;
}

// The fixed plans round a convolution's result only where the next layer does. Anything else between the two
// leaves it in float, with extra steps.
bool has_convolution_before_floats(const Graph& graph) {
  const std::vector<std::string> keep_codes = {"Add", "Clip", "Conv", "MaxPool", "Relu"};
  std::unordered_set<std::string> results;
  bool found = false;
  for_each_node(graph, [&](const Node& node) {
    const auto is_result = [&](const std::string& value) { return results.contains(value); };
    found |= std::ranges::any_of(node.inputs, is_result) && std::ranges::count(keep_codes, node.op) == 0;
    if (node.is("Conv")) results.insert(node_id(node));
  });
  return found;
}

// Its time for a product of bytes, over that for a product of floats. Without a dot product of bytes it
// widens them in AVX2 registers, which is no faster than floats are in AVX-512.
double byte_product_rate() {
  if (has_byte_dot(active_isa())) return 0.27;
  return includes(active_isa(), Isa::avx512) ? 1.02 : 0.6;
}

// The unit is one float multiply-add. A linear layer's outputs also pay for the norms and activations that
// follow.
Rates onnxruntime_rates(const Candidate& candidate) {
  const Annotation& settings = candidate.annotation;
  const bool is_conv = settings.layer.kernel == Layer::Kernel::conv;
  if (settings.layer.attention) return {.per_product = 1.5, .per_input = 40, .per_output = 40};
  if (settings.is_float())
    return {.per_product = is_conv ? 0.9 : 1, .per_weight = 13, .per_output = is_conv ? 10.0 : 80.0};
  const double product = byte_product_rate();
  if (is_conv) return {.per_product = product, .per_weight = 6, .per_output = 38, .per_conversion = 100};
  if (settings.has_calibrated_inputs())
    return {.per_product = product, .per_weight = 3.5, .per_input = 25, .per_output = 100};
  return {.per_product = product, .per_weight = 3.5, .per_input = 105, .per_output = 210, .per_layer = 2e6};
}

class OnnxRuntimeTarget final : public DeviceTarget {
 public:
  using DeviceTarget::DeviceTarget;

  Menu menu(const Graph& graph) const override {
    Offers offers = onnxruntime_offers(is_by_size());
    if (has_convolution_before_floats(graph)) offers.fixed_plans = {"float"};
    Menu menu = make_menu(graph, offers);
    keep_plans_with_candidates(menu);
    if (!is_by_size() && byte_product_rate() > 1) {
      menu.warnings.emplace_back(
          "with AVX-512 but no VNNI, as here, ONNX Runtime's exact int8 is faster than float only for layers "
          "with "
          "few rows; minimize size instead, or search on a CPU like the one that will run the model");
    }
    return menu;
  }

 private:
  std::string latency_unit() const override { return "percent"; }
  std::string latency_basis() const override {
    return text(
        "Costs are estimated times in ONNX Runtime on a CPU with {}, in percent of the float model's. They "
        "come from a formula fitted to its kernels; it was not run.",
        isa_name(active_isa()));
  }
  Costs price_latency(const Model& model, const Menu& menu, const Workload& workload) const override {
    return in_percent(price_by_rates(model, menu, workload, onnxruntime_rates));
  }
};

}  // namespace

std::unique_ptr<Target> make_onnxruntime_target(Objective objective) {
  return std::make_unique<OnnxRuntimeTarget>(objective);
}

}  // namespace bitwright
