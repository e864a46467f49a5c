// Images: decoding them, and preparing them as torchvision does with Pillow.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "base/shape.h"
#include "bitwright/data.h"

namespace bitwright {

/// Pixels in [height, width, channels] order.
struct Image {
  Index height = 0;
  Index width = 0;
  Index channels = 0;
  std::vector<std::uint8_t> pixels;
};

/// A JPEG or PNG file as 8-bit RGB. Alpha is dropped, and neither EXIF rotation nor gamma is applied.
/// Errors give the cause; the caller adds the path.
Image read_image(const std::filesystem::path& path);

void require_image_within_limits(Index height, Index width);

/// Whether `input` has 1 or 3 channels, a height and a width.
bool takes_images(const ValueInfo& input);

/// Turns image files into values for one input of a model.
class ImageInput {
 public:
  /// Finds the input that takes images, and checks the options against it.
  ImageInput(const std::vector<ValueInfo>& inputs, ImageOptions options);

  const std::string& name() const { return input_.name; }
  /// How many images the input takes at once.
  Index batch_size() const { return batch_size_; }

  /// float32[files, channels, height, width], or channels last if the input has them so. For an input of
  /// integers, the values are the pixels as they are.
  Tensor load(std::span<const std::filesystem::path> files) const;

 private:
  Image resize_and_crop(const Image& image) const;
  void normalize(const Image& image, std::span<float> values) const;

  ValueInfo input_;
  ImageOptions options_;
  bool channels_last_ = false;
  Index batch_size_ = 1;
  Index channels_ = 3;
  Index height_ = 0;  ///< 0 leaves the image uncropped
  Index width_ = 0;
};

}  // namespace bitwright
