#include "formats/tiles.h"

#include <algorithm>

#include "base/function_ref.h"
#include "formats/arithmetic.h"

namespace bitwright {
namespace {

constexpr Index kFaceSide = 16;
constexpr Index kFaceRows = 64;  // in a tile

// One row of a face: where its parts lie in the encoded matrix, and in the tiles.
struct FaceRow {
  Index codes;
  Index exponent;
  Index tile_codes;
  Index tile_exponent;
  Index code_bytes;  // fewer at the end of a ragged row
};

Index tile_count(const Encoded& encoded, Index matrices) {
  if (matrices < 0 || (matrices == 0 ? encoded.rows != 0 : encoded.rows % matrices != 0)) {
    fail("{} rows are not those of {} equal matrices", encoded.rows, matrices);
  }
  if (matrices == 0) return 0;
  return matrices * ceil_div(encoded.rows / matrices, kEngineTile) * ceil_div(encoded.columns, kEngineTile);
}

void for_each_face_row(const Encoded& encoded, Index matrices, FunctionRef<void(const FaceRow&)> body) {
  const Index run_bytes = kFaceSide * encoded.format.element.bits / 8;
  const Index runs = ceil_div(encoded.columns, kFaceSide);
  const Index bytes = tile_bytes(encoded.format);
  const Index exponent_bytes = bytes - kFaceRows * run_bytes;
  for (Index row = 0; row < encoded.rows; ++row) {
    const Index height = encoded.rows / matrices;
    const Index padded_row = row / height * round_up(height, kEngineTile) + row % height;
    for (Index run = 0; run < runs; ++run) {
      const Index tile = padded_row / kEngineTile * ceil_div(runs, 2) + run / 2;
      const Index face = padded_row / kFaceSide % 2 * 2 + run % 2;
      const Index face_row = face * kFaceSide + padded_row % kFaceSide;
      body({.codes = row * encoded.row_bytes() + run * run_bytes,
            .exponent = row * runs + run,
            .tile_codes = tile * bytes + exponent_bytes + face_row * run_bytes,
            .tile_exponent = tile * bytes + face_row,
            .code_bytes = std::min(run_bytes, encoded.row_bytes() - run * run_bytes)});
    }
  }
}

// A card may have left anything in a tile's padding.
void clear_row_ends(Encoded& encoded) {
  const Index used_bits = encoded.columns * encoded.format.element.bits % 8;
  if (used_bits == 0) return;
  for (Index row = 1; row <= encoded.rows; ++row) {
    encoded.codes.bytes()[row * encoded.row_bytes() - 1] &= static_cast<std::byte>((1 << used_bits) - 1);
  }
}

}  // namespace

Index tile_bytes(const Format& format) {
  const bool is_block_float = format.scale_type == ScaleType::shared_exponent;
  if (format.hadamard || !(is_block_float || format.is_f32() || format.element == DType::bf16)) {
    fail("Tenstorrent's tiles hold f32, bf16, bfloat8_b, bfloat4_b or bfloat2_b, not {}", to_string(format));
  }
  return kEngineTile * kEngineTile * format.element.bits / 8 + (is_block_float ? kFaceRows : 0);
}

Tensor to_tiles(const Encoded& encoded, Index matrices) {
  Tensor tiles(DType::u8, {tile_count(encoded, matrices), tile_bytes(encoded.format)});
  std::fill_n(tiles.bytes(), tiles.byte_size(), std::byte{0});
  for_each_face_row(encoded, matrices, [&](const FaceRow& at) {
    std::copy_n(encoded.codes.bytes() + at.codes, at.code_bytes, tiles.bytes() + at.tile_codes);
    if (encoded.format.has_blocks())
      tiles.bytes()[at.tile_exponent] = encoded.block_scales.bytes()[at.exponent];
  });
  return tiles;
}

Encoded from_tiles(const Format& format, std::span<const std::byte> tiles, Index rows, Index columns,
                   Index matrices) {
  const Index bytes = tile_bytes(format);
  Encoded encoded = allocate_encoded(format, rows, columns);
  const Index count = tile_count(encoded, matrices);
  if (std::ssize(tiles) != count * bytes) {
    fail("this shape takes {} tiles of {} bytes in {}, but {} bytes were given", count, bytes, format.name,
         tiles.size());
  }
  for_each_face_row(encoded, matrices, [&](const FaceRow& at) {
    std::copy_n(tiles.data() + at.tile_codes, at.code_bytes, encoded.codes.bytes() + at.codes);
    if (format.has_blocks()) encoded.block_scales.bytes()[at.exponent] = tiles[at.tile_exponent];
  });
  clear_row_ends(encoded);
  return encoded;
}

}  // namespace bitwright
