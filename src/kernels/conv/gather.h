// What a window covers, as the rows of a matrix product.
#pragma once

#include <utility>

#include "kernels/gemm/rows.h"

namespace bitwright {

/// The output positions [begin, end) of an axis at which no tap reads padding.
struct Interior {
  explicit Interior(const WindowAxis& axis);
  Index begin;
  Index end;
};

/// Calls `visit(cursor, pixels)` for the runs that make up `count` output pixels from `first` on. The pixels
/// of a run are neighbours in one line, and have the same taps on the padding.
template <class Visit>
void for_each_run(const Window& window, Index first, Index count, const Visit& visit) {
  const Interior interior(window.axes[2]);
  for (WindowCursor cursor(window, first); count > 0;) {
    const Index x = cursor.at(2);
    const Index pixels = x >= interior.begin && x < interior.end ? std::min(interior.end - x, count) : 1;
    visit(std::as_const(cursor), pixels);
    for (Index i = 0; i < pixels; ++i) cursor.advance();
    count -= pixels;
  }
}

/// Writes `rows` rows of `left`, which has a window, from row `first` on. They have `depth` values each, and
/// lie `stride` bytes apart. Padding is filled with the code that stands for zero.
void gather_rows(const LeftOperand& left, Index depth, Index first, Index rows, std::byte* target,
                 Index stride);

}  // namespace bitwright
