#include "tenstorrent.h"

#include <algorithm>

#include "text.h"

namespace bitwright::cli {
namespace {

Json settings_json(const TtnnSettings& settings) {
  return Json::object({{"role", settings.role},
                       {"weight_dtype", settings.weight_dtype},
                       {"bias_dtype", settings.bias_dtype},
                       {"activation_dtype", settings.activation_dtype},
                       {"output_dtype", settings.output_dtype},
                       {"math_fidelity", settings.math_fidelity},
                       {"fp32_dest_acc_en", Json::boolean(settings.fp32_dest_acc_en)},
                       {"packer_l1_acc", Json::boolean(settings.packer_l1_acc)},
                       {"k_block_tiles", settings.k_block_tiles},
                       {"k_chunk_size", settings.k_chunk_size},
                       {"emulation", settings.emulation}});
}

Json cost_json(const Cost& cost) {
  return Json::object({{"name", cost.name},
                       {"cycles", cost.cycles},
                       {"bytes_moved", cost.bytes_moved},
                       {"weight_bytes", cost.weight_bytes},
                       {"allocated_bytes", cost.allocated_bytes},
                       {"free_bytes", cost.free_bytes}});
}

std::string signed_bytes_text(std::int64_t bytes) {
  return (bytes < 0 ? "-" : "") + bytes_text(std::abs(bytes));
}

}  // namespace

Json card_json(const std::optional<TenstorrentReport>& report) {
  if (!report) return {};
  Json::Fields settings;
  for (const auto& [name, layer] : report->settings) settings.emplace_back(name, settings_json(layer));
  std::vector<Json> layers(report->layer_estimates.size());
  std::ranges::transform(report->layer_estimates, layers.begin(), cost_json);
  return Json::object({{"notes", report->notes},
                       {"settings", Json::object(settings)},
                       {"estimate", cost_json(report->estimate)},
                       {"layer_estimates", layers}});
}

void print_card_layers(const TenstorrentReport& report) {
  fmt::print("\nOn the matrix engine, with estimated costs (--json gives ttnn's settings):\n");
  Table table("llllrrrr");
  table.add({"layer", "fidelity", "accumulator", "emulation", "cycles", "moved", "allocated", "free"});
  for (const Cost& cost : report.layer_estimates) {
    const TtnnSettings& settings = report.settings.at(cost.name);
    table.add({cost.name, settings.math_fidelity, settings.fp32_dest_acc_en ? "f32" : "bf16",
               settings.emulation, std::to_string(cost.cycles), bytes_text(cost.bytes_moved),
               bytes_text(cost.allocated_bytes), signed_bytes_text(cost.free_bytes)});
  }
  table.print();
}

void print_card_summary(const TenstorrentReport& report) {
  const Cost& cost = report.estimate;
  fmt::print("\nEstimate for {}: {}, {} moved, {} allocated, {} free\n", cost.name,
             counted(cost.cycles, "cycle"), bytes_text(cost.bytes_moved), bytes_text(cost.allocated_bytes),
             signed_bytes_text(cost.free_bytes));
  for (const std::string& note : report.notes) fmt::print("  {}\n", note);
}

}  // namespace bitwright::cli
