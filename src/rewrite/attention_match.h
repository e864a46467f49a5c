// Finding softmax(scale * Q K + masks) V in a graph. Import spells every attention operator in this form, so
// roles, plans and lowering all see the same attentions.
#pragma once

#include "graph/editor.h"
#include "rewrite/infer_types.h"

namespace bitwright {

/// Where(condition, scores, fill), or with `keeps_where_true` false, Where(condition, fill, scores).
struct ScoreSelection {
  std::string condition;
  std::string fill;  ///< one number
  bool keeps_where_true = true;
};

/// The scores are scaled, go through at most one selection, and have masks added before or after it.
struct AttentionMatch {
  // As the two MatMuls read them, less any products by one number.
  std::string q;  ///< [..., queries, size]
  std::string k;  ///< [..., size, keys]
  std::string v;  ///< [..., keys, value size]

  float scale = 1;
  std::vector<std::string> factors;  ///< values of one element, which multiply the scale
  std::vector<std::string> masks;    ///< added, in order
  std::optional<ScoreSelection> selection;
  bool selects_first = false;  ///< whether the selection comes before the masks
  bool zero_nan_rows = false;  ///< Where(IsNaN(p), 0, p) follows the Softmax

  const Node* scores = nullptr;  ///< the first MatMul
  const Node* softmax = nullptr;
  const Node* result = nullptr;    ///< the second MatMul
  std::vector<const Node*> nodes;  ///< all that it stands for; nothing else reads them, except `result`
};

struct AttentionSearch {
  std::optional<AttentionMatch> match;
  std::string refusal;  ///< why a Softmax is not that of one
};

/// Grows a match outwards from `node`. Finds nothing unless that is a Softmax.
AttentionSearch match_attention(const Editor& editor, const KnownTypes& types, const Node& node);

}  // namespace bitwright
