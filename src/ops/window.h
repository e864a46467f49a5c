// The attributes that convolutions and pools share, and the geometry that they give.
#pragma once

#include "kernels/window.h"
#include "ops/op.h"

namespace bitwright {

/// Empty lists stand for the defaults.
struct WindowAttributes {
  WindowAttributes() = default;
  explicit WindowAttributes(Attributes& attributes);

  /// `input` and `kernel` are the sizes along the spatial axes, of which there may be one to three.
  Window resolve(const Shape& input, const Shape& kernel) const;
  /// For a transposed convolution of `input`: the window of the convolution that it undoes.
  Window resolve_transposed(const Shape& input, const Shape& kernel) const;

  std::string auto_pad = "NOTSET";
  Shape kernel_shape;
  Shape strides;
  Shape dilations;
  Shape pads;
  // The constructor leaves these to the operators that have them.
  bool ceil_mode = false;
  Shape output_padding;
  Shape output_shape;
};

/// The `size` of each of the window's last `axes` axes.
Shape window_sizes(const Window& window, Index axes, Index WindowAxis::* size);

/// Orders of axes for Transpose, between [batch, channels, spatial...] and [batch, spatial..., channels].
Shape to_channels_last(Index rank);
Shape to_channels_first(Index rank);

}  // namespace bitwright
