// A rule's `algorithms`. docs/algorithms.md describes them.
#pragma once

#include "formats/options.h"

namespace bitwright {

struct Algorithms {
  bool clip = false;
  bool weighted_scales = false;
  bool smoothquant = false;
  bool awq = false;
  bool gptq = false;
  bool bias_correction = false;

  bool clips_activations = true;                 ///< with `clip`
  std::optional<double> smoothquant_alpha = {};  ///< absent to search for it
  std::optional<double> awq_alpha = {};
  std::optional<double> damping = {};  ///< GPTQ's; absent to choose it by the amount of data

  /// Adds one entry of the list: its "name", and its options. Throws for an unknown or a repeated one.
  void add(const Options& entry);
  /// Each with its usual options.
  static Algorithms named(const std::vector<std::string>& names);

  std::vector<std::string> names() const;
  /// The list as a plan spells it, such as `["clip", { name = "awq", alpha = 0.5 }]`.
  std::string toml() const;

  bool is_empty() const { return !clip && !needs_data(); }
  bool needs_data() const { return needs_statistics() || bias_correction; }
  /// Whether more than its mean must be known of the input.
  bool needs_statistics() const { return weighted_scales || smooths() || gptq; }
  bool smooths() const { return smoothquant || awq; }
  /// Whether the weights' codes can differ from those of plain rounding, other than by smoothing.
  bool chooses_codes() const { return clip || weighted_scales || gptq; }

  bool operator==(const Algorithms&) const = default;
};

}  // namespace bitwright
