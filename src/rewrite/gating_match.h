// Finding activation(gate) * value, as in SwiGLU and GeGLU.
#pragma once

#include "kernels/vector/vector.h"
#include "rewrite/channels.h"

namespace bitwright {

/// A value that is a function of one other: an activation operator, or x * sigmoid(x) and its like.
struct ActivationMatch {
  Activation activation;
  const Node* last = nullptr;
};

/// The activation that is the only use of `value`.
std::optional<ActivationMatch> activation_after(const Editor& editor, const std::string& value);

struct GatingMatch {
  Activation activation;
  std::string gate;  ///< before the activation
  std::string value;

  /// The gates and the values, or one tensor that holds both. Nothing else reads them.
  std::vector<std::string> sources;
  /// The sources' channels, counted through them all, as a gated product has its columns (kGatedRun).
  Shape order;
  /// Whether the result is [..., runs, channels of a run], for a source that is cut so.
  bool is_cut = false;
};

/// `product` is the Mul.
std::optional<GatingMatch> match_gating(const Editor& editor, const KnownTypes& types, const Node& product);

}  // namespace bitwright
