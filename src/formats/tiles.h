// Tenstorrent's layout in a card's memory, for f32, bf16 and the block floats.
//
// A matrix is padded with zeros to whole tiles of 32x32, which lie in row-major order. A tile is four faces
// of 16x16, each row-major. A block float's tile starts with the 64 exponents of its faces' rows.
#pragma once

#include "formats/encoded.h"

namespace bitwright {

/// 4096, 2048, 1088, 576 or 320. Throws for a format that a card does not have.
Index tile_bytes(const Format& format);

/// uint8 [tiles, tile bytes]. The rows are those of `matrices` equal matrices, each padded by itself.
Tensor to_tiles(const Encoded& encoded, Index matrices = 1);

/// The inverse. `rows` counts those of all the matrices, without padding.
Encoded from_tiles(const Format& format, std::span<const std::byte> tiles, Index rows, Index columns,
                   Index matrices = 1);

}  // namespace bitwright
