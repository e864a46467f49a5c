// What `run` and `bench` share.
#pragma once

#include "commands.h"

namespace bitwright::cli {

/// Says on standard error what the plan did. Under a memory limit the first run loads the weights, so that a
/// refusal can allow for the inputs.
Session open_session(const Arguments& arguments);

void warn_if_over_limit(const MemoryStats& stats, std::vector<std::string>& warnings);

}  // namespace bitwright::cli
