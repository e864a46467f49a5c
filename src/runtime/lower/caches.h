// Lowering for decoders: caches that grow in place, and heads that several queries share.
#pragma once

#include "graph/editor.h"
#include "rewrite/infer_types.h"

namespace bitwright {

/// A past that gains tokens, to be both an output of the graph and an attention step's keys or values, gets
/// an Append step (ops/fused/append.h).
void grow_caches_in_place(Editor& editor, const KnownTypes& types);

/// If the node is an Append: the attention step that reads its result. Otherwise null.
const Node* attention_of_cache(const Editor& editor, const Node& node);

/// `source` is [samples, heads, tokens, values], and each of its heads is to come `times` in a row.
struct RepeatedHeads {
  std::string source;
  Index times;
};

/// Exporters spell that as Unsqueeze, Expand and Reshape, with some twenty steps that work out their sizes.
/// All would be prepared or run again for each token. `value` is the Reshape's result.
std::optional<RepeatedHeads> find_repeated_heads(const Editor& editor, const KnownTypes& types,
                                                 const std::string& value);

}  // namespace bitwright
