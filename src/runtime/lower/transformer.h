// The passes of `lower` that serve transformers, and what they share. docs/transformers.md describes them.
#pragma once

#include "graph/editor.h"
#include "rewrite/infer_types.h"

namespace bitwright {

/// Each RoPE becomes one step, with the normalization and the changes of layout before it. So does a
/// normalization that goes straight to an attention step.
void fuse_rotations(Editor& editor, const KnownTypes& types);

/// Layers that read one input become one: a gate and its values as a gated layer, and the projections of an
/// attention as a layer and Slices that never run. The layers must have no stage after their biases.
void merge_layers(Editor& editor, const KnownTypes& types);

/// A normalization writes the codes of the linear layers that would quantize each of its tokens.
void emit_normalized_codes(Editor& editor, const KnownTypes& types);

/// Whether the value's only use is as the queries, keys or values of an attention step, through views.
bool is_attention_operand(const Editor& editor, const std::string& value);

/// If `step` is a rotary step that reads whole rows: it could read any multiple of this many columns of a
/// wider source instead. Otherwise 0.
Index column_multiple(const Editor& editor, const Node& step);
/// Has it do so.
void read_columns(Editor& editor, const Node& step, const std::string& source, Index first, Index count);

}  // namespace bitwright
