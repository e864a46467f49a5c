#include "kernels/gemm/gather.h"

#include <algorithm>
#include <cstring>

namespace bitwright {
namespace {

// The same piece of each row of a run.
struct Pieces {
  std::byte* target;
  Index target_stride;
  Index count;
  Index bytes;
};

// A first layer's pieces are a few bytes long, and calling memcpy for each would cost more than its products.
// The last move overlaps the one before it.
template <Index kMove>
void copy_by_moves(const std::byte* source, Index source_stride, Pieces pieces) {
  const Index last = pieces.bytes - kMove;
  for (Index i = 0; i < pieces.count; ++i, source += source_stride, pieces.target += pieces.target_stride) {
    std::memcpy(pieces.target, source, kMove);
    std::memcpy(pieces.target + last, source + last, kMove);
  }
}

void copy_pieces(const std::byte* source, Index source_stride, const Pieces& pieces) {
  if (pieces.bytes > 128 || pieces.bytes == 0) {
    for (Index i = 0; i < pieces.count; ++i)
      std::memcpy(pieces.target + i * pieces.target_stride, source + i * source_stride, pieces.bytes);
    return;
  }
  const auto copy = pieces.bytes > 64   ? copy_by_moves<64>
                    : pieces.bytes > 32 ? copy_by_moves<32>
                    : pieces.bytes > 16 ? copy_by_moves<16>
                    : pieces.bytes > 8  ? copy_by_moves<8>
                    : pieces.bytes > 4  ? copy_by_moves<4>
                    : pieces.bytes > 2  ? copy_by_moves<2>
                                        : copy_by_moves<1>;
  copy(source, source_stride, pieces);
}

void fill_pieces(DType dtype, std::int32_t zero, const Pieces& pieces) {
  for (Index i = 0; i < pieces.count; ++i) {
    std::byte* const target = pieces.target + i * pieces.target_stride;
    if (dtype == DType::i16) {
      std::fill_n(reinterpret_cast<std::int16_t*>(target), pieces.bytes / 2, zero);
    } else {
      std::memset(target, zero, pieces.bytes);
    }
  }
}

}  // namespace

void gather_rows(const LeftOperand& left, Index depth, Index first, Index rows, std::byte* target,
                 Index stride) {
  const WindowAxis& width = left.window->axes[2];
  const auto pixel_bytes = static_cast<Index>(byte_size(left.dtype, left.stride));
  const auto tap_bytes = static_cast<Index>(byte_size(left.dtype, depth / left.window->taps()));
  const bool taps_adjoin = tap_bytes == pixel_bytes && width.dilation == 1;
  for_each_run(*left.window, first, rows, [&](const WindowCursor& cursor, Index pixels) {
    Pieces pieces{target, stride, pixels, 0};
    const auto pad = [&](Index taps) {
      if (taps == 0) return;
      pieces.bytes = taps * tap_bytes;
      fill_pieces(left.dtype, left.dtype == DType::f32 ? 0 : left.scaling_of(first).zero_point, pieces);
      pieces.target += pieces.bytes;
    };
    const auto copy = [&](Index pixel, Index taps) {
      pieces.bytes = taps * tap_bytes;
      copy_pieces(left.data + pixel * pixel_bytes, width.stride * pixel_bytes, pieces);
      pieces.target += pieces.bytes;
    };
    if (taps_adjoin) {
      const Index x = width.position(cursor.at(2), 0);
      const Index before = std::clamp<Index>(-x, 0, width.taps);
      const Index inside = std::clamp<Index>(width.input - x, before, width.taps) - before;
      cursor.for_each_line([&](Index start) {
        if (start == WindowCursor::kPadding || inside == 0) return pad(width.taps);
        pad(before);
        copy(start + x + before, inside);
        pad(width.taps - before - inside);
      });
    } else {
      cursor.for_each_tap([&](Index pixel) { pixel == WindowCursor::kPadding ? pad(1) : copy(pixel, 1); });
    }
    first += pixels;
    target += pixels * stride;
  });
}

}  // namespace bitwright
