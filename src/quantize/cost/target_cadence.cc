// A Cadence DSP under ExecuTorch: the configurations of the cadence/ plans, layer by layer.
#include "quantize/cost/rates.h"
#include "quantize/cost/targets.h"

namespace bitwright {
namespace {

// The least scales are torchao's: 2^-23 for weights, and 2^-12 for activations.
std::string cadence_weights(std::string_view key, bool is_symmetric) {
  return text(R"({} = {{ format = "int8", per = "tensor", symmetric = {}, scale_rule = "torchao", )"
              "min_scale = 1.1920928955078125e-7 }}\n",
              key, is_symmetric);
}

std::string cadence_activations(std::string_view format) {
  const std::string table =
      text(R"({{ format = "{}", symmetric = false, scale_rule = "torchao", min_scale = 0.000244140625 }})",
           format);
  return text("activations = {}\noutputs = {}\nobserver = \"histogram\"\n", table, table);
}

// An operator without weights takes no room in any format, so only a search for speed can gain from it.
Offers cadence_offers(bool has_weightless) {
  const std::string device = "arithmetic = { device = \"cadence\" }\n";
  const std::string a8 = cadence_activations("int8") + device;
  const std::string a16 = cadence_activations("int16") + device;
  Offers offers{.rules = {{"a8", {"conv1d", "conv2d"}, cadence_weights("weights", true) + a8},
                          {"a8", {"linear"}, cadence_weights("weights", false) + a8},
                          {"a16", {"conv1d", "conv2d", "linear"}, cadence_weights("weights", false) + a16},
                          {"w8a32",
                           {"linear", "conv1d", "gru"},
                           cadence_weights("weights", true) + cadence_weights("bias", true) + device}}};
  for (const char* name :
       {"default", "wake-word", "layer-norm", "softmax", "a16-linear", "a16-conv", "w8a32"})
    offers.fixed_plans.push_back(text("cadence/{}", name));
  offers.fixed_plans.insert(offers.fixed_plans.begin(), std::string(kFloatLabel));
  if (has_weightless) {
    offers.rules.push_back({"a8", {"matmul", "relu", "add", "concat", "layer_norm"}, a8});
    offers.rules.push_back({"a16", {"matmul", "softmax"}, a16});
  }
  return offers;
}

// A vector unit handles so many bytes a cycle, whether it loads, stores or multiplies them.
Rates cadence_rates(const Candidate& candidate) {
  const auto width = [](const Format& format) { return format.element.bits / 8.0; };
  const Annotation& settings = candidate.annotation;
  const double activation = width(settings.activations);
  return {.per_product = activation,
          .per_weight = width(settings.weights),
          .per_input = activation,
          .per_output = width(settings.outputs),
          .per_conversion = settings.activations.is_f32() ? 0 : activation + sizeof(float)};
}

class CadenceTarget final : public DeviceTarget {
 public:
  using DeviceTarget::DeviceTarget;

  Menu menu(const Graph& graph) const override {
    Menu menu = make_menu(graph, cadence_offers(!is_by_size()));
    if (!is_by_size()) keep_plans_with_candidates(menu);
    return menu;
  }

 private:
  std::string latency_unit() const override { return "percent"; }
  std::string latency_basis() const override {
    return "Costs count the bytes that a vector unit would load, multiply and store, in percent of the float "
           "model's. Nothing was measured on a DSP.";
  }
  Costs price_latency(const Model& model, const Menu& menu, const Workload& workload) const override {
    return in_percent(price_by_rates(model, menu, workload, cadence_rates));
  }
};

}  // namespace

std::unique_ptr<Target> make_cadence_target(Objective objective) {
  return std::make_unique<CadenceTarget>(objective);
}

}  // namespace bitwright
