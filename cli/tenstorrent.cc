#include "tenstorrent.h"

#include <cstdlib>

#include "text.h"

namespace bitwright::cli {
namespace {

std::string signed_bytes_text(std::int64_t bytes) {
  return (bytes < 0 ? "-" : "") + bytes_text(std::abs(bytes));
}

}  // namespace

void print_card_layers(const TenstorrentReport& report) {
  fmt::print("\nOn the matrix engine, with estimated costs (--json gives ttnn's settings):\n");
  Table table("llllrrrr");
  table.add({"layer", "fidelity", "accumulator", "emulation", "cycles", "moved", "allocated", "free"});
  for (const TenstorrentEstimate& cost : report.layer_estimates) {
    const TtnnSettings& settings = report.settings.at(cost.name);
    table.add({cost.name, settings.math_fidelity, settings.fp32_dest_acc_en ? "f32" : "bf16",
               settings.emulation, std::to_string(cost.cycles), bytes_text(cost.bytes_moved),
               bytes_text(cost.allocated_bytes), signed_bytes_text(cost.free_bytes)});
  }
  table.print();
}

void print_card_summary(const TenstorrentReport& report) {
  const TenstorrentEstimate& cost = report.estimate;
  fmt::print("\nEstimate for {}: {}, {} moved, {} allocated, {} free\n", cost.name,
             counted(cost.cycles, "cycle"), bytes_text(cost.bytes_moved), bytes_text(cost.allocated_bytes),
             signed_bytes_text(cost.free_bytes));
  for (const std::string& note : report.notes) fmt::print("  {}\n", note);
}

}  // namespace bitwright::cli
