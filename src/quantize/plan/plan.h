// A plan is an ordered list of rules, read from TOML. docs/plans.md describes the keys.
#pragma once

#include "bitwright/inspect.h"
#include "formats/arithmetic.h"
#include "formats/format.h"
#include "quantize/layers/layers.h"
#include "quantize/plan/algorithm_settings.h"
#include "quantize/plan/observer_kind.h"
#include "quantize/plan/split.h"
#include "quantize/prepare/prepare.h"

namespace bitwright {

struct Rule {
  std::string place;  ///< its plan and line, such as "int8:12"
  bool is_built_in = false;

  std::vector<const LayerPattern*> patterns;
  std::vector<std::string> globs;  ///< none matches every name
  std::vector<std::string> roles;  ///< none matches every layer, with a role or not
  bool only_with_data = false;
  /// Its smallest layers stay float while together they hold at most this share of the model's weights.
  double spared_share = 0;

  Format weights;
  Format activations;  ///< those of a pattern with no run-time scales are calibrated, whatever `per` says
  Format outputs;
  /// Absent for the default: int32 beside calibrated activations and quantized weights, or else float.
  std::optional<Format> bias;
  ObserverKind observer;
  Arithmetic arithmetic;
  Algorithms algorithms;
};

struct Plan {
  std::string name;
  std::vector<Rule> rules;  ///< with those of included plans in their places
  std::string toml;         ///< the same rules, as a file that includes nothing
  Preparation preparation;
  std::optional<Split> split;                ///< of the samples, in a plan that a search wrote
  std::vector<std::filesystem::path> files;  ///< that it was read from
};

/// A built-in plan, or else a file. An error gives the file and the line.
Plan load_plan(const std::string& name_or_path);

/// The same for a plan's text. `name` stands for the file in errors, and in each rule's place.
Plan parse_plan(const std::string& name, std::string_view toml);

/// Sorted by name.
const std::vector<PlanInfo>& built_in_plans();
/// In any letter case. Null if there is none.
const PlanInfo* find_built_in_plan(std::string_view name);
std::string nearest_built_in_plan(std::string_view name);

}  // namespace bitwright
