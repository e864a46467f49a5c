// Our own runtime, on this machine.
#include "base/cpu.h"
#include "quantize/cost/targets.h"
#include "quantize/cost/timing.h"

namespace bitwright {
namespace {

const std::vector<std::string> kCpuProducts = {"linear", "conv"};

// The products are those of the built-in plan of each name, so those plans can be priced too. Which of them
// are faster than float is for the timing to say. Tables gain no time, but make the file smaller.
Offers cpu_offers_for_latency() {
  const std::string bytes = "activations = \"uint8\"\n";
  const std::string narrow = "arithmetic = { narrow = true }\n";
  return {.rules = {{"bf16", kCpuProducts, "weights = \"bf16\"\nactivations = \"bf16\"\n"},
                    {"bf16", {"attention"}, "activations = \"bf16\"\n" + narrow},
                    {"bf16", {"embedding"}, "weights = \"bf16\"\n"},
                    {"int16", kCpuProducts, kByteWeights + "activations = \"int16\"\n"},
                    {"int8", kCpuProducts, kByteWeights + bytes},
                    {"int8", {"attention"}, bytes + narrow},
                    {"int8", {"embedding"}, kByteWeights},
                    {"int8-static", kCpuProducts, kByteWeights + kCalibratedBytes},
                    {"int4", {"linear"}, "weights = { format = \"int4\", element = \"uint4\" }\n" + bytes},
                    {"int4", {"conv"}, "weights = { format = \"int4\", scale_rule = \"signed\" }\n" + bytes}},
          .fixed_plans = {"float", "bf16", "int16", "int8", "int8-static", "int4"},
          .label_of_codes = "int8-static"};
}

// One rung for each width of weight. Activations take no room, so they keep 16 bits, which costs next to no
// accuracy and still runs on the integer kernels.
Offers cpu_offers_for_size() {
  Offers offers{.fixed_plans = {"float", "bf16", "int16", "int8", "int4", "nvfp4", "mxfp4"}};
  const auto add_rung = [&](const std::string& label, const std::string& weights,
                            const std::string& activations) {
    offers.rules.push_back({label, kCpuProducts, weights + activations});
    offers.rules.push_back({label, kStoredOnly, weights});
  };
  const std::string words = "activations = \"int16\"\n";
  add_rung("f16", "weights = \"f16\"\n", "");
  add_rung("w8", kByteWeights, words);
  for (const auto& [bits, block] : {std::pair(6, 128), {5, 128}, {4, 64}, {4, 128}, {3, 128}}) {
    const std::string element = bits == 4 ? "" : text("element = \"int{}\", ", bits);
    add_rung(
        text("w{}g{}", bits, block),
        text("weights = {{ format = \"int4\", {}block = {}, scale_rule = \"signed\" }}\n", element, block),
        words);
  }
  return offers;
}

class CpuTarget final : public DeviceTarget {
 public:
  using DeviceTarget::DeviceTarget;

  bool is_timed_here() const override { return !is_by_size(); }

  Menu menu(const Graph& graph) const override {
    if (is_by_size()) return make_menu(graph, cpu_offers_for_size());
    Menu menu = make_menu(graph, cpu_offers_for_latency());
    keep_plans_with_candidates(menu);
    return menu;
  }

 private:
  std::string latency_unit() const override { return "seconds"; }
  std::string latency_basis() const override {
    return text("Costs are times measured on this machine's {} kernels, at the shapes of the data.",
                isa_name(active_isa()));
  }
  Costs price_latency(const Model& model, const Menu& menu, const Workload& workload) const override {
    return price_by_timing(model, menu, workload);
  }
};

}  // namespace

std::unique_ptr<Target> make_cpu_target(Objective objective) {
  return std::make_unique<CpuTarget>(objective);
}

}  // namespace bitwright
