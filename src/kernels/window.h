// The geometry of a convolution or a pool, over images stored channels-last.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "base/shape.h"

namespace bitwright {

/// Output position o of an axis reads input positions o * stride - pad_begin + tap * dilation.
struct WindowAxis {
  Index input = 1;
  Index output = 1;
  Index taps = 1;
  Index stride = 1;
  Index dilation = 1;
  Index pad_begin = 0;
  Index pad_end = 0;

  Index position(Index o, Index tap) const { return o * stride - pad_begin + tap * dilation; }
};

/// Always three axes: depth, height and width. Those that a model does not have come first, with size 1.
struct Window {
  std::array<WindowAxis, 3> axes;

  Index input_pixels() const { return axes[0].input * axes[1].input * axes[2].input; }
  Index output_pixels() const { return axes[0].output * axes[1].output * axes[2].output; }
  Index taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }

  /// Whether each output pixel reads the input pixel of its own number, and no other.
  bool is_pointwise() const {
    return std::ranges::all_of(axes, [](const WindowAxis& axis) {
      return axis.taps == 1 && axis.stride == 1 && axis.pad_begin == 0 && axis.input == axis.output;
    });
  }
};

/// The reverse of a window: calls `visit(output pixel, tap)` for each tap that reads input pixel `pixel`.
/// Pixels are numbered within the batch.
template <class Visit>
void for_each_reader(const Window& window, Index pixel, const Visit& visit) {
  const auto along = [](const WindowAxis& axis, Index position, Index outer, Index outer_tap,
                        const auto& next) {
    const Index step = axis.dilation == 1 ? axis.stride : 1;  // only these taps can land on the stride's grid
    for (Index tap = (position + axis.pad_begin) % step; tap < axis.taps; tap += step) {
      const Index offset = position + axis.pad_begin - tap * axis.dilation;
      if (tap < 0 || offset < 0 || offset % axis.stride != 0 || offset / axis.stride >= axis.output) continue;
      next(outer * axis.output + offset / axis.stride, outer_tap * axis.taps + tap);
    }
  };
  const WindowAxis& depth = window.axes[0];
  const WindowAxis& height = window.axes[1];
  const WindowAxis& width = window.axes[2];
  const Index line = pixel / width.input;
  const Index plane = line / height.input;
  along(depth, plane % depth.input, plane / depth.input, 0, [&](Index z, Index z_tap) {
    along(height, line % height.input, z, z_tap,
          [&](Index y, Index y_tap) { along(width, pixel % width.input, y, y_tap, visit); });
  });
}

/// Walks the output pixels of a batch of images in order, without dividing at each one.
class WindowCursor {
 public:
  static constexpr Index kPadding = -1;

  WindowCursor(const Window& window, Index pixel) : window_(window) {
    for (int axis = 2; axis >= 0; --axis) {
      at_[axis] = pixel % window.axes[axis].output;
      pixel /= window.axes[axis].output;
    }
    image_ = pixel;
  }

  void advance() {
    for (int axis = 2; axis >= 0; --axis) {
      if (++at_[axis] < window_.axes[axis].output) return;
      at_[axis] = 0;
    }
    ++image_;
  }

  Index image() const { return image_; }
  Index at(int axis) const { return at_[axis]; }

  /// Calls `visit(start)` for each line of taps along the width, in order. `start` is the number, within the
  /// batch, of the first pixel of the input line that they read, or kPadding.
  template <class Visit>
  void for_each_line(const Visit& visit) const {
    const auto& [depth, height, width] = window_.axes;
    for (Index d = 0; d < depth.taps; ++d) {
      const Index z = depth.position(at_[0], d);
      for (Index h = 0; h < height.taps; ++h) {
        const Index y = height.position(at_[1], h);
        const bool inside = z >= 0 && z < depth.input && y >= 0 && y < height.input;
        visit(inside ? ((image_ * depth.input + z) * height.input + y) * width.input : kPadding);
      }
    }
  }

  /// Calls `visit(pixel)` for each tap in order, with the input pixel's number within the batch, or kPadding.
  template <class Visit>
  void for_each_tap(const Visit& visit) const {
    const WindowAxis& width = window_.axes[2];
    for_each_line([&](Index start) {
      for (Index tap = 0; tap < width.taps; ++tap) {
        const Index x = width.position(at_[2], tap);
        visit(start != kPadding && x >= 0 && x < width.input ? start + x : kPadding);
      }
    });
  }

 private:
  const Window& window_;
  std::array<Index, 3> at_{};
  Index image_;
};

/// The output positions [begin, end) of an axis at which no tap reads padding.
struct Interior {
  explicit Interior(const WindowAxis& axis)
      : begin(ceil_div(std::max<Index>(axis.pad_begin, 0), axis.stride)) {
    const Index room = axis.input - axis.position(0, axis.taps - 1);
    end = std::min(ceil_div(std::max<Index>(room, 0), axis.stride), axis.output);
  }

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

}  // namespace bitwright
