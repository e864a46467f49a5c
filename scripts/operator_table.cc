// Prints the table in docs/operators.md.
#include <algorithm>
#include <iostream>

#include "ops/registry.h"
#include "rewrite/import/import.h"
#include "runtime/execute/runtime_ops.h"

namespace bitwright {
namespace {

using Names = std::vector<std::string>;

void add_names(Names& names, const std::vector<OpDef>& ops) {
  for (const OpDef& op : ops) names.emplace_back(op.name);
}

std::vector<std::pair<std::string_view, Names>> rows() {
  std::vector<std::pair<std::string_view, Names>> rows;
  for (const OpFamily& family : op_families()) {
    if (rows.empty() || rows.back().first != family.topic) rows.emplace_back(family.topic, Names());
    add_names(rows.back().second, family.list());
  }
  add_names(rows.emplace_back("Control flow", Names()).second, control_flow_ops());

  constexpr std::string_view kMicrosoft = "com.microsoft.";
  Names standard;
  Names microsoft;
  for (const std::string& name : rewritten_ops()) {
    if (name.starts_with(kMicrosoft)) {
      microsoft.push_back(name.substr(kMicrosoft.size()));
    } else {
      standard.push_back(name);
    }
  }
  rows.emplace_back("Rewritten on loading", standard);
  rows.emplace_back("Rewritten on loading, from `com.microsoft`", microsoft);
  return rows;
}

}  // namespace
}  // namespace bitwright

int main() {
  std::cout << "| Kind | Operators |\n| --- | --- |\n";
  for (auto& [topic, names] : bitwright::rows()) {
    std::ranges::sort(names);
    std::cout << "| " << topic << " | " << bitwright::join(names) << " |\n";
  }
}
