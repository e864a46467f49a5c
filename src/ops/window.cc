#include "ops/window.h"

#include <algorithm>

#include "base/input_limits.h"
#include "ops/operands.h"

namespace bitwright {
namespace {

Shape bounded_list(Attributes& attributes, const std::string& key, Index least) {
  auto values = attributes.get<Shape>(key, {});
  require_rank_within_limit(values.size());
  if (!std::ranges::all_of(values, [&](Index value) { return value >= least && value <= kMostWindowSize; })) {
    fail("{} must be from {} to {}, found {}", key, least, kMostWindowSize, to_string(values));
  }
  return values;
}

Shape or_default(const Shape& values, std::string_view key, std::size_t count, Index fallback) {
  if (values.empty()) return Shape(count, fallback);
  if (values.size() != count) fail("{} must have {} entries, found {}", key, count, to_string(values));
  return values;
}

Index reach(const WindowAxis& axis) { return (axis.taps - 1) * axis.dilation + 1; }

void split_padding(WindowAxis& axis, Index total, bool odd_one_at_end) {
  axis.pad_begin = odd_one_at_end ? total / 2 : total - total / 2;
  axis.pad_end = total - axis.pad_begin;
}

// All but the output sizes and the automatic padding.
Window start_window(const WindowAttributes& given, const Shape& input, const Shape& kernel) {
  const std::size_t axes = input.size();
  if (axes < 1 || axes > 3) fail("only 1 to 3 spatial axes are supported, found {}", axes);
  if (kernel.size() != axes || std::ranges::count(kernel, 0) > 0) {
    fail("a kernel of shape {} does not fit spatial axes {}", to_string(kernel), to_string(input));
  }
  if (!given.kernel_shape.empty() && given.kernel_shape != kernel) {
    fail("kernel_shape is {}, but the weights have {}", to_string(given.kernel_shape), to_string(kernel));
  }
  element_count(kernel);  // throws if it overflows
  require_within_limit(std::ranges::max(kernel), kMostWindowSize, "the length of the kernel");
  const Shape strides = or_default(given.strides, "strides", axes, 1);
  const Shape dilations = or_default(given.dilations, "dilations", axes, 1);
  const Shape pads = or_default(given.auto_pad == "NOTSET" ? given.pads : Shape(), "pads", 2 * axes, 0);
  Window window;
  for (std::size_t i = 0; i < axes; ++i) {
    window.axes[3 - axes + i] = {input[i], 1, kernel[i], strides[i], dilations[i], pads[i], pads[axes + i]};
  }
  return window;
}

}  // namespace

WindowAttributes::WindowAttributes(Attributes& attributes)
    : auto_pad(attributes.choice("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"})),
      kernel_shape(bounded_list(attributes, "kernel_shape", 1)),
      strides(bounded_list(attributes, "strides", 1)),
      dilations(bounded_list(attributes, "dilations", 1)),
      pads(bounded_list(attributes, "pads", 0)) {
  if (auto_pad != "NOTSET" && std::ranges::count(pads, 0) != std::ssize(pads)) {
    fail("pads and auto_pad \"{}\" cannot both be given", auto_pad);
  }
}

Window WindowAttributes::resolve(const Shape& input, const Shape& kernel) const {
  Window window = start_window(*this, input, kernel);
  for (WindowAxis& axis : window.axes) {
    if (auto_pad.starts_with("SAME")) {
      axis.output = ceil_div(axis.input, axis.stride);
      const Index needed = (axis.output - 1) * axis.stride + reach(axis) - axis.input;
      split_padding(axis, std::max<Index>(needed, 0), auto_pad == "SAME_UPPER");
      continue;
    }
    const Index room =
        axis.input + axis.pad_begin + axis.pad_end - reach(axis) + (ceil_mode ? axis.stride - 1 : 0);
    if (room < 0)
      fail("a kernel of shape {} is larger than the padded input, {}", to_string(kernel), to_string(input));
    axis.output = room / axis.stride + 1;
    // Rounding up adds no window that would start beyond the input.
    if (ceil_mode && axis.position(axis.output - 1, 0) >= axis.input) --axis.output;
  }
  return window;
}

Window WindowAttributes::resolve_transposed(const Shape& input, const Shape& kernel) const {
  Window window = start_window(*this, input, kernel);
  const std::size_t axes = input.size();
  const Shape extra = or_default(output_padding, "output_padding", axes, 0);
  // Some exporters put the batch and the channels before the spatial sizes.
  const Shape wanted = or_default(
      output_shape.size() == axes + 2 ? sub_shape(output_shape, 2, rank_of(output_shape)) : output_shape,
      "output_shape", axes, 0);
  for (std::size_t i = 0; i < axes; ++i) {
    WindowAxis& axis = window.axes[3 - axes + i];
    axis.output = input[i];
    if (extra[i] < 0 || extra[i] > kMostWindowSize)
      fail("output_padding must be from 0 to {}, found {}", kMostWindowSize, to_string(extra));
    const Index full = element_count(Shape{input[i], axis.stride}) - axis.stride + reach(axis) + extra[i];
    axis.input = full - axis.pad_begin - axis.pad_end;
    if (!output_shape.empty() || auto_pad.starts_with("SAME")) {
      axis.input = output_shape.empty() ? input[i] * axis.stride : wanted[i];
      if (axis.input >= 0)
        split_padding(axis, std::max<Index>(full - axis.input, 0), auto_pad == "SAME_UPPER");
    }
    if (axis.input < 0) fail("the padding leaves no output for an input of {}", to_string(input));
  }
  return window;
}

Shape window_sizes(const Window& window, Index axes, Index WindowAxis::* size) {
  Shape sizes;
  for (Index i = 3 - axes; i < 3; ++i) sizes.push_back(window.axes[i].*size);
  return sizes;
}

Shape to_channels_last(Index rank) {
  Shape order = all_axes(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Shape to_channels_first(Index rank) {
  Shape order = all_axes(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.end() - 1, order.end());
  return order;
}

}  // namespace bitwright
