#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bitwright/quantize.h"
#include "bitwright/tensor.h"

namespace bitwright {

/// A linear layer or an attention of a transformer.
struct LayerRole {
  std::string name;
  std::string role;           ///< as a plan names it, such as "ffn_ff2"
  std::optional<bool> fused;  ///< for an attention: whether it runs as one step
  std::string reason;         ///< why it does not
};

/// What a plan does with one node of the simplified graph.
struct NodePlan {
  std::string name;
  std::string op;
  std::string pattern;  ///< of the rule that claims it; empty if none does
  std::string rule;     ///< as in LayerPlan
  std::string reason;   ///< the conditions that failed, of the patterns that did not take it
};

struct ModelSummary {
  std::string producer;
  std::int64_t opset = 0;
  std::uint64_t file_bytes = 0;  ///< external data included
  std::int64_t weight_count = 0;
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  std::map<std::string, std::int64_t> operators;  ///< how often the file uses each
  std::vector<std::string> unsupported;           ///< one message for each thing that we cannot run
  std::string saved_plan;                         ///< the TOML of the plan that wrote the file, if one did
  std::vector<LayerRole> roles;
  std::vector<LayerPlan> layers;                 ///< what the plan given to `inspect` would do
  std::vector<NodePlan> nodes;                   ///< the same, for every node
  std::vector<std::string> kept_whole;           ///< the operators that the plan keeps from decomposition
  std::optional<TenstorrentReport> tenstorrent;  ///< if that plan uses their arithmetic
  std::vector<std::string> warnings;
};

struct InspectOptions {
  std::string plan;    ///< a built-in plan's name or a plan file, to show what it would do; empty for none
  std::string target;  ///< the device to estimate for, by name or file; empty for the plan's own
};

/// Describes a model without running it.
ModelSummary inspect(const std::filesystem::path& model, const InspectOptions& options = {});

struct PlanInfo {
  std::string name;
  std::string description;
  std::string toml;
};

/// The built-in plans.
std::vector<PlanInfo> plans();

struct FormatInfo {
  std::string name;
  double bits = 0;  ///< for each value, block scales included
  std::string description;
};

/// The number formats that a plan can name.
std::vector<FormatInfo> formats();

}  // namespace bitwright
