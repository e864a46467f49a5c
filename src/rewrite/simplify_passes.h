// The steps of `simplify`. Each looks at one node, and returns whether it replaced it.
#pragma once

#include "graph/editor.h"
#include "rewrite/infer_types.h"

namespace bitwright {

/// Leaves a Gemm by a constant with alpha = beta = 1, transA = 0, and no C but a constant [N].
bool make_gemm_plain(Editor& editor, const Node& node);

/// Folds batch normalization, or a constant factor or term for each channel, into the layer before it.
bool fold_into_layer(Editor& editor, const Node& node, const KnownTypes& types);

/// Gives a Conv the padding of a Pad with zeros before it.
bool absorb_padding(Editor& editor, const Node& node);

/// Spelled-out LayerNormalization and RMSNormalization.
bool recover_normalization(Editor& editor, const Node& node, const KnownTypes& types);

/// Spelled-out Gelu, with erf or with tanh.
bool recover_gelu(Editor& editor, const Node& node, const KnownTypes& types);

/// Spelled-out Softmax and LogSoftmax.
bool recover_softmax(Editor& editor, const Node& node);

/// An Einsum that multiplies two stacks of matrices, neither of them weights, as attentions are often
/// written.
bool recover_matmul(Editor& editor, const Node& node, const KnownTypes& types);

/// A Reshape whose target is built, as the model runs, from the sizes that its input has anyway.
bool fix_reshape_target(Editor& editor, const Node& node, const KnownTypes& types);

}  // namespace bitwright
