// Tensors on their way to another rank.
#pragma once

#include "cluster/ranks.h"
#include "quantize/stream/spill.h"

namespace bitwright {

/// It is never empty.
Bytes message_of(std::span<const Constant> constants);
std::vector<Constant> read_message(std::string_view message, Spill& spill);

/// Gives every rank the `own` of the rank `owner`.
TensorMap tensors_from(Ranks& ranks, int owner, const TensorMap& own);

}  // namespace bitwright
