// An estimate of what a layer costs on a Tenstorrent card: the slower of its tile products and its traffic.
//
// A layer's work is counted once, in tiles. Any choice of formats and arithmetic can then be priced from
// that.
#pragma once

#include "quantize/card/card.h"
#include "quantize/plan/annotate.h"

namespace bitwright {

/// Counts of 32x32 tiles, with every matrix padded as the device pads it.
struct TileWork {
  Index products = 0;  ///< of one tile by another
  Index inputs = 0;
  Index weights = 0;
  Index bias = 0;
  Index outputs = 0;
  Index depth = 0;  ///< of a linear layer's sum
};

/// For a linear layer, a convolution or an attention. Absent unless `types` has the fixed shapes of its
/// values.
std::optional<TileWork> count_tile_work(const Layer& layer, const KnownTypes& types);

/// The work on one tile of rows, for a layer whose shapes are not known.
TileWork least_tile_work(const Layer& layer);

struct CardCost {
  Index cycles = 0;
  Index weight_bytes = 0;      ///< with the bias
  Index activation_bytes = 0;  ///< of the inputs and the result
};

/// Only the formats and the arithmetic of `settings` are read.
CardCost estimate_cost(const Card& card, const TileWork& plain, const Annotation& settings);

/// The bytes that a layer's weights and bias take on a card, whatever the sizes of its inputs.
Index card_weight_bytes(const Annotation& annotation);

}  // namespace bitwright
