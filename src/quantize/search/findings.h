// What a selection found, in the public report's terms.
#pragma once

#include "quantize/search/selection.h"

namespace bitwright {

/// Fills in the costs, the curve and the layers.
void describe_findings(const SearchJob& job, const Selection& selection, const Contender& chosen,
                       SearchReport& report);

/// `best` is what the most accurate plan reached, on the samples that `where` names.
[[noreturn]] void refuse_budget(const SearchJob& job, const Selection& selection, std::vector<Verdict> best,
                                std::string_view where);

}  // namespace bitwright
