#include "session.h"

#include "text.h"

namespace bitwright::cli {

Session open_session(const Arguments& arguments) {
  Session session(arguments.model, {.threads = arguments.threads,
                                    .plan = arguments.plan,
                                    .memory_limit = arguments.memory_limit,
                                    .load = arguments.memory_limit == 0});
  if (!arguments.plan.empty()) fmt::print(stderr, "{}\n", session.plan_summary());
  return session;
}

void warn_if_over_limit(const MemoryStats& stats, std::vector<std::string>& warnings) {
  if (!stats.limit_bytes || stats.peak_bytes <= *stats.limit_bytes + *stats.limit_bytes / 20) return;
  warnings.push_back(fmt::format(
      "resident memory reached {}, over the limit of {}; results cannot be evicted, and values whose shapes "
      "depend on the data cannot be foreseen",
      bytes_text(stats.peak_bytes), bytes_text(*stats.limit_bytes)));
}

}  // namespace bitwright::cli
