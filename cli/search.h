// A search's budgets and findings, on the command line.
#pragma once

#include "json.h"

namespace bitwright::cli {

/// Why the text is not METRIC=VALUE, or "" if it is.
std::string budget_fault(const std::string& text);
/// The text must have no fault.
Budget parse_budget(const std::string& text);

/// The verdict, which comes first.
void print_verdicts(const SearchReport& search, std::int64_t samples);
/// The formats that were chosen, and how the fixed plans compare.
void print_findings(const SearchReport& search);

Json search_json(const std::optional<SearchReport>& search);
Json refusal_json(const BudgetNotMet& refusal);

}  // namespace bitwright::cli
