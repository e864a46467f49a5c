#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "io/image.h"

namespace bitwright {
namespace {

/// The luma of ITU-R BT.601, in 16-bit fixed point.
Image to_grey(const Image& rgb) {
  Image grey{rgb.height, rgb.width, 1, std::vector<std::uint8_t>(rgb.height * rgb.width)};
  for (std::size_t i = 0; i < grey.pixels.size(); ++i) {
    const std::uint8_t* const pixel = &rgb.pixels[3 * i];
    grey.pixels[i] = (pixel[0] * 19595 + pixel[1] * 38470 + pixel[2] * 7471 + 32768) >> 16;
  }
  return grey;
}

// Resizing is bilinear, with the triangle widened when shrinking so that every pixel counts. To give Pillow's
// very bytes, weights have 22 fractional bits, and the horizontal pass comes first and is rounded to 8 bits.
constexpr int kWeightBits = 22;

struct Taps {
  Index first;
  std::vector<int> weights;
};

Taps taps_for(Index position, Index from, Index to) {
  const double step = static_cast<double>(from) / to;
  const double radius = std::max(step, 1.0);
  const double centre = (position + 0.5) * step;
  const Index first = std::max<Index>(std::lround(centre - radius), 0);
  const Index end = std::min<Index>(std::lround(centre + radius), from);
  const auto triangle = [&](Index i) { return std::max(0.0, 1 - std::abs(i + 0.5 - centre) / radius); };
  double total = 0;
  for (Index i = first; i < end; ++i) total += triangle(i);
  Taps taps{first, {}};
  for (Index i = first; i < end; ++i)
    taps.weights.push_back(std::lround(triangle(i) / total * (1 << kWeightBits)));
  return taps;
}

/// Resizes the middle axis of [outer, from, inner] to `to`, and keeps only the `kept` positions at its
/// centre.
std::vector<std::uint8_t> resample(std::span<const std::uint8_t> pixels, Index outer, Index from, Index inner,
                                   Index to, Index kept) {
  const auto skipped = static_cast<Index>(std::nearbyint((to - kept) / 2.0));
  std::vector<std::uint8_t> result(outer * kept * inner);
  for (Index position = 0; position < kept; ++position) {
    const Taps taps = taps_for(skipped + position, from, to);
    for (Index line = 0; line < outer; ++line) {
      const std::uint8_t* const source = &pixels[(line * from + taps.first) * inner];
      for (Index i = 0; i < inner; ++i) {
        int sum = 1 << (kWeightBits - 1);
        for (Index tap = 0; tap < std::ssize(taps.weights); ++tap)
          sum += source[tap * inner + i] * taps.weights[tap];
        result[(line * kept + position) * inner + i] = std::min(sum >> kWeightBits, 255);
      }
    }
  }
  return result;
}

bool is_channel_count(const Dimension& axis) { return axis.size == 1 || axis.size == 3; }

const ValueInfo& find_image_input(const std::vector<ValueInfo>& inputs) {
  std::vector<std::string> described;
  for (const ValueInfo& input : inputs) {
    if (takes_images(input)) return input;
    described.push_back(text("\"{}\" {}", input.name, to_string(input)));
  }
  fail("these are images, but no input has 1 or 3 channels, a height and a width; the model takes {}",
       join(described));
}

void expand_to_channels(std::vector<float>& values, std::string_view option, Index channels, float absent) {
  if (values.size() <= 1) values.assign(channels, values.empty() ? absent : float{values[0]});
  if (std::ssize(values) != channels) {
    fail("the {} needs one value, or one for each of {} channels; found {}", option, channels, values.size());
  }
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
    fail("the {} must be finite", option);
}

}  // namespace

bool takes_images(const ValueInfo& input) {
  const std::size_t rank = input.shape ? input.shape->size() : 0;
  if (rank != 3 && rank != 4) return false;
  const Dimension& first = (*input.shape)[rank - 3];
  return is_channel_count(first) || is_channel_count(input.shape->back()) || (rank == 4 && !first.size);
}

ImageInput::ImageInput(const std::vector<ValueInfo>& inputs, ImageOptions options)
    : input_(find_image_input(inputs)), options_(std::move(options)) {
  const std::span<const Dimension> axes = std::span(*input_.shape).last(3);
  if (input_.shape->size() == 4) batch_size_ = std::max<Index>(input_.shape->front().size.value_or(1), 1);
  channels_last_ = is_channel_count(axes[2]) && !is_channel_count(axes[0]);
  channels_ = axes[channels_last_ ? 2 : 0].size.value_or(3);
  height_ = options_.crop > 0 ? options_.crop : axes[channels_last_ ? 0 : 1].size.value_or(0);
  width_ = options_.crop > 0 ? options_.crop : axes[channels_last_ ? 1 : 2].size.value_or(0);

  if (options_.resize < 0 || options_.crop < 0) fail("the resize and crop sizes must not be negative");
  require_image_within_limits(height_, width_);
  require_image_within_limits(options_.resize, options_.resize);
  if (!is_floating(input_.dtype) && !(options_.mean.empty() && options_.deviation.empty())) {
    fail("input \"{}\" {} takes pixels as they are, with no mean or deviation", input_.name,
         to_string(input_));
  }
  expand_to_channels(options_.mean, "mean", channels_, 0);
  expand_to_channels(options_.deviation, "deviation", channels_, 1);
  if (std::ranges::count(options_.deviation, 0.0F) > 0) fail("the deviation must not be 0");
}

Image ImageInput::resize_and_crop(const Image& image) const {
  // The scale is the fraction target / source. Without a size, it is the least that covers the crop.
  Index target = options_.resize;
  Index source = std::min(image.height, image.width);
  if (target == 0) {
    if (height_ == 0 && width_ == 0) return image;
    const bool by_height = height_ * image.width >= width_ * image.height;
    target = by_height ? height_ : width_;
    source = by_height ? image.height : image.width;
  }
  const Index height = image.height * target / source;
  const Index width = image.width * target / source;
  Image result{height_ > 0 ? height_ : height, width_ > 0 ? width_ : width, image.channels};
  if (result.height > height || result.width > width) {
    fail("resized to {} by {}, the image is smaller than the crop of {} by {}", width, height, result.width,
         result.height);
  }
  require_image_within_limits(std::max(image.height, result.height), result.width);
  const auto narrowed =
      resample(image.pixels, image.height, image.width, image.channels, width, result.width);
  result.pixels = resample(narrowed, 1, image.height, result.width * image.channels, height, result.height);
  return result;
}

void ImageInput::normalize(const Image& image, std::span<float> values) const {
  const float full_scale = is_floating(input_.dtype) ? 255 : 1;
  const Index area = image.height * image.width;
  for (Index i = 0; i < area; ++i) {
    for (Index channel = 0; channel < channels_; ++channel) {
      const float value = image.pixels[i * channels_ + channel] / full_scale;
      values[channels_last_ ? i * channels_ + channel : channel * area + i] =
          (value - options_.mean[channel]) / options_.deviation[channel];
    }
  }
}

Tensor ImageInput::load(std::span<const std::filesystem::path> files) const {
  const Index count = std::ssize(files);
  Tensor batch;
  for (Index i = 0; i < count; ++i) {
    with_context(files[i].string(), [&] {
      const Image rgb = read_image(files[i]);
      const Image image = channels_ == 1 ? resize_and_crop(to_grey(rgb)) : resize_and_crop(rgb);
      const Shape shape = channels_last_ ? Shape{count, image.height, image.width, channels_}
                                         : Shape{count, channels_, image.height, image.width};
      if (i == 0) batch = Tensor(DType::f32, shape);
      if (shape != batch.shape()) fail("the images of one batch differ in size; give a crop");
      normalize(image, batch.values<float>().subspan(i * image.pixels.size(), image.pixels.size()));
    });
  }
  return batch;
}

}  // namespace bitwright
