// What each layer of a transformer is, found from the graph's structure alone.
#pragma once

#include "graph/editor.h"
#include "rewrite/infer_types.h"

namespace bitwright {

/// The roles that a plan can name.
inline const std::vector<std::string> kRoleNames = {"self_attn_qkv", "self_attn_out",  "cross_attn_q",
                                                    "cross_attn_kv", "cross_attn_out", "ffn_ff1",
                                                    "ffn_ff2",       "self_attention", "cross_attention"};

}  // namespace bitwright
