#include "text.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace bitwright::cli {
namespace {

/// Counts UTF-8's leading bytes.
std::size_t width_of(const std::string& cell) {
  return std::ranges::count_if(cell, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

void Table::print() const {
  std::vector<std::size_t> widths(alignment_.size());
  for (const auto& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(row[i]));
  }
  for (const auto& row : rows_) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - width_of(row[i]), ' ');
      line += "  " + (alignment_[i] == 'l' ? row[i] + padding : padding + row[i]);
    }
    fmt::print("{}\n", line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

std::string bytes_text(std::uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  if (bytes < 1'000'000) return fmt::format("{:.1f} kB", bytes / 1e3);
  if (bytes < 1'000'000'000) return fmt::format("{:.1f} MB", bytes / 1e6);
  return fmt::format("{:.2f} GB", bytes / 1e9);
}

std::string counted(std::int64_t count, std::string_view one, std::string_view many) {
  std::string digits = std::to_string(count);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  if (count == 1) return fmt::format("1 {}", one);
  return many.empty() ? fmt::format("{} {}s", digits, one) : fmt::format("{} {}", digits, many);
}

std::string type_text(const Tensor& tensor) {
  return fmt::format("{}{}", dtype_name(tensor.dtype()), to_string(tensor.shape()));
}

void print_accuracy(std::string_view heading, const std::vector<Accuracy>& rows) {
  const bool has_top1 = std::ranges::any_of(rows, [](const Accuracy& row) { return row.top1.has_value(); });
  Table table("lrrrrrr");
  table.add(
      {std::string(heading), "SQNR", "cosine", "PCC", "gain", "max error", has_top1 ? "same top-1" : ""});
  for (const Accuracy& row : rows) {
    table.add({row.name, std::isinf(row.sqnr) && row.sqnr > 0 ? "exact" : fmt::format("{:.1f} dB", row.sqnr),
               fmt::format("{:.6f}", row.cosine), fmt::format("{:.6f}", row.pcc),
               fmt::format("{:.4f}", row.gain), fmt::format("{:.3g}", row.max_error),
               row.top1 ? fmt::format("{:.1f}%", 100 * *row.top1) : ""});
  }
  table.print();
}

void print_float_layers(const std::vector<LayerPlan>& layers) {
  constexpr std::size_t kMostListed = 8;
  std::map<std::string, std::vector<LayerPlan>> by_reason;
  for (const LayerPlan& layer : layers) {
    if (!layer.reason.empty()) by_reason[layer.reason].push_back(layer);
  }
  for (auto& [reason, group] : by_reason) {
    fmt::print("\nKept in float ({}):\n", reason);
    std::ranges::stable_sort(group, std::greater(), &LayerPlan::weight_count);
    Table table("lr");
    for (std::size_t i = 0; i < std::min(group.size(), kMostListed); ++i) {
      table.add({group[i].name, counted(group[i].weight_count, "weight")});
    }
    table.print();
    if (group.size() > kMostListed)
      fmt::print("  and {} more, which --json lists\n", group.size() - kMostListed);
  }
}

void print_warnings(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) fmt::print(stderr, "warning: {}\n", warning);
}

}  // namespace bitwright::cli
