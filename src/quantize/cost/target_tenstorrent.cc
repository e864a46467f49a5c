// A Tenstorrent card: every product runs on its matrix engine, in some format, fidelity and accumulator.
#include "quantize/card/card_cost.h"
#include "quantize/card/card_report.h"
#include "quantize/cost/targets.h"
#include "quantize/plan/engine_warnings.h"

namespace bitwright {
namespace {

std::string host_packed(std::string_view key, std::string_view format) {
  return text("{} = {{ format = \"{}\", packer = \"host\" }}\n", key, format);
}

// A higher fidelity can raise the error, and the accumulator costs no cycles, so every pair of the two is
// offered. The most exact comes first. K blocks and chunks are those of the presets.
Offers card_offers(const Card& card) {
  const bool is_wormhole = card.architecture == Arithmetic::Device::wormhole;
  Offers offers{.fixed_plans = {"tenstorrent/default", "tenstorrent/all-weights-bf8", "tenstorrent/all-lofi",
                                "tenstorrent/all-bf8-lofi"},
                .has_float = false};
  for (const std::string_view format : {"bf16", "bfloat8_b", "bfloat4_b"}) {
    for (const std::string_view fidelity : {"hifi4", "hifi3", "hifi2", "lofi"}) {
      // These add only the phases for a weight's lower bits, and this format has none.
      if (format == "bfloat4_b" && (fidelity == "hifi2" || fidelity == "hifi4")) continue;
      for (const std::string_view accumulator : {"f32", "bf16"}) {
        const std::string label = text("{}/{}/{}", format, fidelity, accumulator);
        const std::string common = text(
            "outputs = \"bf16\"\narithmetic = {{ device = \"{}\", fidelity = \"{}\", accumulator = \"{}\", ",
            is_wormhole ? "wormhole" : "blackhole", fidelity, accumulator);
        offers.rules.push_back({label,
                                {"linear", "conv"},
                                host_packed("weights", format) + host_packed("bias", "bf16") +
                                    host_packed("activations", "bf16") + common + "k_block = 256 }\n"});
        if (format == "bfloat4_b") continue;
        // Attention's operands are made on the card, which casts them from bfloat16.
        const std::string operands =
            format == "bf16" ? host_packed("activations", format)
                             : "activations = { format = \"bfloat8_b\", packer = \"dev16_precise\" }\n";
        offers.rules.push_back(
            {label, {"attention"}, operands + common + text("k_chunk = {} }}\n", is_wormhole ? 256 : 512)});
      }
    }
  }
  return offers;
}

class TenstorrentTarget final : public DeviceTarget {
 public:
  TenstorrentTarget(Card card, Objective objective) : DeviceTarget(objective), card_(std::move(card)) {}

  Menu menu(const Graph& graph) const override {
    const std::unordered_set<std::string> gated = results_with_gate_and_residual(graph);
    const auto breaks_fused_gate = [&](const Annotation& each) {
      return each.layer.role == "self_attn_out" && gated.contains(each.layer.output) &&
             each.weights.name != "bf16";
    };
    Offers offers = card_offers(card_);
    offers.allows = [&](const Annotation& each) {
      return each.arithmetic.is_tenstorrent() && !breaks_fused_gate(each);
    };
    Menu menu = make_menu(graph, offers);
    std::erase_if(menu.fixed_plans, [&](const FixedPlan& plan) {
      return std::ranges::any_of(
          annotate(graph, load_plan(plan.name), true).layers, [&](const Annotation& each) {
            return each.arithmetic.is_tenstorrent() &&
                   (breaks_fused_gate(each) || each.arithmetic.device != card_.architecture);
          });
    });
    return menu;
  }

 private:
  std::string latency_unit() const override { return "cycles"; }
  std::string latency_basis() const override {
    return text("Costs are estimated cycles of {}'s matrix engine and memory. Nothing was checked on a card.",
                card_.name);
  }

  Costs price_latency(const Model& model, const Menu& menu, const Workload& workload) const override {
    Graph fixed = model.graph;
    fix_input_shapes(fixed, workload.sample);
    const KnownTypes types = infer_types(fixed);
    Costs costs;
    std::vector<TileWork> works;
    for (const Site& site : menu.sites) {
      const std::optional<TileWork> work = count_tile_work(site.layer(), types);
      if (!work) {
        costs.warnings.push_back(text(
            "the shapes of \"{}\" are known only as the model runs, so it is priced for one tile of rows",
            site.name));
      }
      works.push_back(work.value_or(least_tile_work(site.layer())));
      std::vector<double>& own = costs.own.emplace_back();
      for (const Candidate& candidate : site.candidates)
        own.push_back(cycles(works.back(), candidate.annotation));
    }
    for (const FixedPlan& plan : menu.fixed_plans)
      costs.fixed_plans.push_back(
          preset_cycles(annotate(model.graph, load_plan(plan.name), true), menu, works));
    return costs;
  }

  double cycles(const TileWork& work, const Annotation& settings) const {
    return static_cast<double>(estimate_cost(card_, work, settings).cycles);
  }

  // What a preset leaves in float must run somewhere too. It counts as float32 operands at HiFi4.
  double preset_cycles(const Annotations& annotations, const Menu& menu,
                       const std::vector<TileWork>& works) const {
    std::unordered_map<std::string, const Annotation*> on_engine;
    for (const Annotation& each : annotations.layers) {
      if (each.arithmetic.is_tenstorrent()) on_engine.emplace(each.layer.nodes[0], &each);
    }
    const Annotation as_float{.arithmetic = {.fidelity = Arithmetic::Fidelity::hifi4}};
    double sum = 0;
    for (std::size_t i = 0; i < works.size(); ++i) {
      const auto found = on_engine.find(menu.sites[i].layer().nodes[0]);
      sum += cycles(works[i], found != on_engine.end() ? *found->second : as_float);
    }
    return sum;
  }

  Card card_;
};

}  // namespace

std::unique_ptr<Target> make_tenstorrent_target(Card card, Objective objective) {
  return std::make_unique<TenstorrentTarget>(std::move(card), objective);
}

}  // namespace bitwright
