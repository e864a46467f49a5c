// What each layer of a transformer is, found from the graph's structure alone.
#pragma once

#include "graph/editor.h"
#include "rewrite/infer_types.h"

namespace bitwright {

/// The roles that a plan can name.
inline const std::vector<std::string> kRoleNames = {
    "self_attn_qkv", "self_attn_out", "cross_attn_q",   "cross_attn_kv",   "cross_attn_out",
    "ffn_ff1",       "ffn_ff2",       "self_attention", "cross_attention", "vocabulary"};

/// By the name of a node's first result. A linear layer's role is under its product. An attention's is under
/// its Softmax and both of its products, whether or not it can be fused. A token table's is under its Gather.
using Roles = std::unordered_map<std::string, std::string>;

/// For the editor's own graph, float or quantized. It changes nothing, and reads no large weight.
Roles find_roles(Editor& editor, const KnownTypes& types);

}  // namespace bitwright
