// What masks do to one query's scores.
#pragma once

#include "kernels/attention/attention.h"

namespace bitwright {

/// The end of the keys that can matter to a query. Those from there on are hidden by the causal rule, or by a
/// mask or fill below -1e30 beside a key that is not, so their probabilities are exactly zero.
Index end_of_visible_keys(const AttentionHead& head, const AttentionSettings& options, Index query,
                          Index keys, Isa isa);

/// How scores become the softmax's input: score * scale + addends[i].
struct ScoreTerms {
  float scale;
  const float* addends;  ///< may be null
};

/// Applies, to a query's `n` scores from key `first` on, all that the returned terms cannot express. `buffer`
/// has room for `n` floats. The causal rule is the caller's.
ScoreTerms apply_masks(const AttentionHead& head, const AttentionSettings& options, Index query, Index first,
                       Index n, float* scores, float* buffer, Isa isa);

}  // namespace bitwright
