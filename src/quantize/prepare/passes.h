// The passes of `apply_preparation`, and what they share.
#pragma once

#include "quantize/layers/layers.h"

namespace bitwright {

/// The nodes that a pass left as they were, as `describe` gives them, by the reason.
using Unprepared = std::map<std::string, std::vector<std::string>>;

/// Permutes the projections of queries and keys so that RoPE turns neighbours.
void pair_rotations(Editor& editor, const KnownTypes& types, bool by_matrix, Unprepared& left);

/// Joins each gate and its values into one layer, whose outputs alternate as a gated product's do.
void interleave_gates(Editor& editor, const KnownTypes& types, Unprepared& left);

/// Pads each attention's queries, keys and values, masks the new keys, and cuts the result back.
void pad_sequences(Editor& editor, const KnownTypes& types, Index multiple, Unprepared& left);

/// The plain float linear layer whose result is `value`, with its names.
std::optional<Layer> linear_layer_giving(const Editor& editor, const KnownTypes& types,
                                         const std::string& value);

/// Adds one layer that has the outputs of `layers`, counted through them all, in `order`, and returns its
/// result. It reads the first one's input, and has its name. Globs match it by the names of any of them.
std::string add_reordered_layer(Editor& editor, const std::vector<Layer>& layers, const Shape& order);

}  // namespace bitwright
