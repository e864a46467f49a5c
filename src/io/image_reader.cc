// libjpeg and libpng report errors by longjmp, which runs no destructors. So each decoder keeps all that it
// owns in members, and the function that calls setjmp has only trivial locals.
#include <csetjmp>
#include <cstdio>

// jpeglib.h needs <cstdio> before it, and jerror.h needs jpeglib.h.
#include <jpeglib.h>
#include <png.h>

#include <jerror.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/file.h"
#include "base/input_limits.h"
#include "io/image.h"

namespace bitwright {
namespace {

void allocate_pixels(Image& image, Index height, Index width, Index channels) {
  require_image_within_limits(height, width);
  image = {height, width, channels, std::vector<std::uint8_t>(height * width * channels)};
}

/// JPEG files store the inks inverted, as Adobe's programs do.
Image from_cmyk(const Image& inks) {
  Image image;
  allocate_pixels(image, inks.height, inks.width, 3);
  for (Index i = 0; i < inks.height * inks.width; ++i) {
    const std::uint8_t* const ink = &inks.pixels[4 * i];
    for (int channel = 0; channel < 3; ++channel)
      image.pixels[3 * i + channel] = (ink[channel] * ink[3] + 127) / 255;
  }
  return image;
}

class JpegDecoder {
 public:
  JpegDecoder() {
    state_.err = jpeg_std_error(&errors_);
    state_.client_data = this;
    errors_.error_exit = stop;
    // libjpeg only warns of missing data, and fills the rest of the image with grey.
    errors_.emit_message = [](j_common_ptr state, int /*level*/) {
      if (state->err->msg_code == JWRN_JPEG_EOF || state->err->msg_code == JWRN_HIT_MARKER) stop(state);
    };
  }
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder& operator=(const JpegDecoder&) = delete;
  ~JpegDecoder() { jpeg_destroy_decompress(&state_); }

  Image decode(std::span<const std::byte> bytes) {
    if (setjmp(on_error_) != 0) fail("cannot decode this JPEG image: {}", message_.data());
    jpeg_create_decompress(&state_);
    jpeg_mem_src(&state_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_read_header(&state_, TRUE);
    const bool cmyk = state_.out_color_space == JCS_CMYK;
    if (!cmyk) state_.out_color_space = JCS_RGB;
    allocate_pixels(image_, state_.image_height, state_.image_width, cmyk ? 4 : 3);
    jpeg_start_decompress(&state_);
    while (state_.output_scanline < state_.output_height) {
      JSAMPROW row = &image_.pixels[state_.output_scanline * image_.width * image_.channels];
      jpeg_read_scanlines(&state_, &row, 1);
    }
    return cmyk ? from_cmyk(image_) : std::move(image_);
  }

 private:
  [[noreturn]] static void stop(j_common_ptr state) {
    auto* const self = static_cast<JpegDecoder*>(state->client_data);
    state->err->format_message(state, self->message_.data());
    std::longjmp(self->on_error_, 1);
  }

  jpeg_decompress_struct state_{};
  jpeg_error_mgr errors_{};
  std::jmp_buf on_error_{};
  std::array<char, JMSG_LENGTH_MAX> message_{};
  Image image_;
};

class PngDecoder {
 public:
  PngDecoder()
      : state_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, stop, [](png_structp, const char*) {})),
        info_(png_create_info_struct(state_)) {
    if (info_ == nullptr) throw std::bad_alloc();
  }
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&state_, &info_, nullptr); }

  Image decode(std::span<const std::byte> bytes) {
    unread_ = bytes;
    if (setjmp(png_jmpbuf(state_)) != 0) fail("cannot decode this PNG image: {}", message_);
    png_set_read_fn(state_, this, read);
    png_read_info(state_, info_);
    png_set_expand(state_);
    png_set_strip_16(state_);
    png_set_strip_alpha(state_);
    png_set_gray_to_rgb(state_);
    const int passes = png_set_interlace_handling(state_);
    png_read_update_info(state_, info_);
    allocate_pixels(image_, png_get_image_height(state_, info_), png_get_image_width(state_, info_), 3);
    for (Index row = 0; row < passes * image_.height; ++row) {
      png_read_row(state_, &image_.pixels[row % image_.height * image_.width * 3], nullptr);
    }
    return std::move(image_);
  }

 private:
  [[noreturn]] static void stop(png_structp state, const char* message) {
    static_cast<PngDecoder*>(png_get_error_ptr(state))->message_ = message;
    png_longjmp(state, 1);
  }

  static void read(png_structp state, png_bytep target, std::size_t count) {
    std::span<const std::byte>& unread = static_cast<PngDecoder*>(png_get_io_ptr(state))->unread_;
    if (count > unread.size()) png_error(state, "the file is truncated");
    std::copy_n(unread.data(), count, reinterpret_cast<std::byte*>(target));
    unread = unread.subspan(count);
  }

  std::string message_;
  png_structp state_;
  png_infop info_;
  std::span<const std::byte> unread_;
  Image image_;
};

}  // namespace

void require_image_within_limits(Index height, Index width) {
  with_context(text("an image of {} by {}", width, height), [&] {
    require_within_limit(std::max(height, width), kMostImageSide, "the longer side");
    require_within_limit(height * width, kMostImagePixels, "the number of pixels");
  });
}

Image read_image(const std::filesystem::path& path) {
  const std::string signature = read_file(path, 4);
  const bool is_jpeg = signature.starts_with("\xFF\xD8");
  if (!is_jpeg && signature != "\x89PNG") fail("this is not a JPEG or PNG image");
  const std::string contents = read_file(path);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(contents));
  return is_jpeg ? JpegDecoder().decode(bytes) : PngDecoder().decode(bytes);
}

}  // namespace bitwright
