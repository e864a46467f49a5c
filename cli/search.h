// A search's findings, for people to read.
#pragma once

#include "bitwright/search.h"

namespace bitwright::cli {

/// The verdict, which comes first.
void print_verdicts(const SearchReport& search, std::int64_t samples);
/// The formats that were chosen, and how the fixed plans compare.
void print_findings(const SearchReport& search);

}  // namespace bitwright::cli
