// Pools work on channels-last images. A channels-first tensor is a batch of images with one channel each.
// The plain loops here serve what kernels/conv/pools.h does not.
#include "ops/pooling.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/conv/pools.h"
#include "ops/operands.h"
#include "ops/registry.h"
#include "ops/window.h"

namespace bitwright {
namespace {

enum class Pooling : std::uint8_t { max, average, norm };
enum class Extent : std::uint8_t { window, whole_image };
enum class Channels : std::uint8_t { first, last };

template <class T>
constexpr T kLowest =
    std::is_floating_point_v<T> ? -std::numeric_limits<T>::infinity() : std::numeric_limits<T>::lowest();

void for_each_pixel(const PooledImages& images, ThreadPool& pool,
                    FunctionRef<void(Index, const WindowCursor&)> visit) {
  const Index grain = grain_for(images.channels * images.window.taps());
  pool.run_ranges(images.count * images.window.output_pixels(), grain, [&](Index begin, Index end) {
    WindowCursor cursor(images.window, begin);
    for (Index pixel = begin; pixel < end; ++pixel, cursor.advance()) visit(pixel, cursor);
  });
}

template <class T>
void plain_max_pool(const PooledImages& images, const Call& call) {
  for_each_pixel(images, call.pool, [&](Index pixel, const WindowCursor& cursor) {
    const Index channels = images.channels;
    T* const y = call.out<T>() + pixel * channels;
    std::fill_n(y, channels, kLowest<T>);
    cursor.for_each_tap([y, channels, input = call.in<T>(0)](Index source) {
      if (source == WindowCursor::kPadding) return;
      const T* const x = input + source * channels;
      for (Index i = 0; i < channels; ++i) y[i] = ((x[i] > y[i]) | is_nan(x[i])) ? x[i] : y[i];
    });
  });
}

// The position of each maximum in the whole input, with the spatial axes reversed if `column_major`.
template <class T>
void find_maxima(const PooledImages& images, bool column_major, const Call& call) {
  const Index depth = images.window.axes[0].input;
  const Index height = images.window.axes[1].input;
  const Index width = images.window.axes[2].input;
  for_each_pixel(images, call.pool, [&](Index pixel, const WindowCursor& cursor) {
    Index found = -1;
    cursor.for_each_tap([&](Index source) {
      if (found >= 0 || source == WindowCursor::kPadding) return;
      if (call.in<T>(0)[source] == call.out<T>()[pixel] || is_nan(call.in<T>(0)[source])) found = source;
    });
    const Index within = found % (depth * height * width);
    const Index reversed =
        (within % width * height + within / width % height) * depth + within / width / height;
    call.out<Index>(1)[pixel] = column_major && found >= 0 ? found - within + reversed : found;
  });
}

class Pool final : public Op {
 public:
  Pool(Attributes& attributes, Pooling pooling, Extent extent, Channels channels)
      : pooling_(pooling),
        extent_(extent),
        channels_(channels),
        wants_indices_(attributes.node().has_output(1)) {
    if (pooling == Pooling::norm) power_ = static_cast<double>(attributes.get<Index>("p", 2));
    if (power_ < 1) fail("p must be at least 1, found {}", power_);
    if (pooling == Pooling::average && extent == Extent::whole_image && channels == Channels::last) {
      if (const auto scaling = attributes.find<Payload>("scaling"))
        scaling_ = std::any_cast<Scaling>(scaling->value);
    }
    if (extent == Extent::whole_image) return;
    window_ = WindowAttributes(attributes);
    window_.kernel_shape = attributes.require<Shape>("kernel_shape");
    window_.ceil_mode = attributes.flag("ceil_mode");
    if (pooling == Pooling::max) column_major_ = attributes.flag("storage_order");
    if (pooling == Pooling::average) counts_padding_ = attributes.flag("count_include_pad");
    // ONNX's own case for this counts the taps that hang over the end, which it does not do otherwise.
    const bool is_dilated = std::ranges::any_of(window_.dilations, [](Index step) { return step > 1; });
    if (counts_padding_ && window_.ceil_mode && is_dilated) {
      fail("count_include_pad is not supported together with ceil_mode and dilations");
    }
  }

  Prepared prepare(Inputs& in) const override {
    require_least_rank(in, 0, 3);
    Shape shape = in.shape(0);
    const Index first_axis = channels_ == Channels::last ? 1 : 2;
    const Index axes = in.rank(0) - 2;
    const Shape sizes = sub_shape(shape, first_axis, first_axis + axes);
    PooledImages images{
        {}, element_count(shape, 0, first_axis), channels_ == Channels::last ? shape.back() : 1, in.dtype(0)};
    if (extent_ == Extent::window) {
      images.window = window_.resolve(sizes, window_.kernel_shape);
      std::ranges::copy(window_sizes(images.window, axes, &WindowAxis::output), shape.begin() + first_axis);
    } else {
      images.window.axes[2] = {.input = element_count(sizes), .taps = element_count(sizes)};
      std::fill_n(shape.begin() + first_axis, axes, 1);
    }
    if (pooling_ == Pooling::max) return prepare_max(images, shape, in.threads());
    in.require_dtype(0, scaling_ ? DType::u8 : DType::f32);
    if (pooling_ == Pooling::average && (scaling_ || images.fills_vectors())) {
      if (extent_ == Extent::whole_image) return prepare_means(images, shape);
      if (images.window.taps() <= kMostAveragedTaps) return prepare_average(images, shape, in.threads());
    }
    return {{{DType::f32, shape}}, [this, images](const Call& call) {
              for_each_pixel(images, call.pool, [&](Index pixel, const WindowCursor& cursor) {
                for (Index first = 0; first < images.channels; first += kChannelsAtOnce)
                  sum(images, pixel, cursor, first, call);
              });
            }};
  }

 private:
  static constexpr Index kChannelsAtOnce = 256;

  Prepared prepare_means(const PooledImages& images, const Shape& shape) const {
    const auto run = [this, images](const Call& call) {
      image_means(images, scaling_.value_or(Scaling{}), call.in(0), call.out<float>(), call.pool,
                  call.scratch);
    };
    return {{{DType::f32, shape}}, run, image_means_scratch_bytes(images)};
  }

  Prepared prepare_average(const PooledImages& images, const Shape& shape, int threads) const {
    const auto run = [this, images](const Call& call) {
      average_pool(images, counts_padding_, call.in<float>(0), call.out<float>(), call.pool, call.scratch);
    };
    return {{{DType::f32, shape}}, run, pool_scratch_bytes(images.window, threads)};
  }

  Prepared prepare_max(const PooledImages& images, const Shape& shape, int threads) const {
    const TensorType type{images.dtype, shape};
    std::vector<TensorType> outputs = {type};
    if (wants_indices_) outputs.push_back({DType::i64, type.shape});
    if (!wants_indices_ && (type.dtype == DType::f32 || type.dtype == DType::u8) && images.fills_vectors()) {
      const auto run = [images](const Call& call) {
        max_pool(images, call.in(0), call.out(), call.pool, call.scratch);
      };
      return {outputs, run, pool_scratch_bytes(images.window, threads)};
    }
    return dispatch(TypeList<float, double, std::uint8_t, std::int8_t>{}, type.dtype, [&]<class T>(T) {
      return Prepared{outputs, [this, images](const Call& call) {
                        plain_max_pool<T>(images, call);
                        if (wants_indices_) find_maxima<T>(images, column_major_, call);
                      }};
    });
  }

  // In double precision, since a whole image has many terms.
  void sum(const PooledImages& images, Index pixel, const WindowCursor& cursor, Index first,
           const Call& call) const {
    const Index channels = std::min(kChannelsAtOnce, images.channels - first);
    std::array<double, kChannelsAtOnce> sums;
    std::fill_n(sums.begin(), channels, 0.0);
    Index taps = 0;
    cursor.for_each_tap([&](Index source) {
      if (source == WindowCursor::kPadding) return;
      const float* const x = call.in<float>(0) + source * images.channels + first;
      ++taps;
      if (pooling_ == Pooling::average) {
        for (Index i = 0; i < channels; ++i) sums[i] += x[i];
      } else {
        for (Index i = 0; i < channels; ++i) sums[i] += std::pow(std::abs(x[i]), power_);
      }
    });
    const double share =
        1 / static_cast<double>(counts_padding_ ? taps_with_padding(images.window, cursor) : taps);
    float* const y = call.out<float>() + pixel * images.channels + first;
    for (Index i = 0; i < channels; ++i) {
      y[i] =
          static_cast<float>(pooling_ == Pooling::average ? sums[i] * share : std::pow(sums[i], 1 / power_));
    }
  }

  Pooling pooling_;
  Extent extent_;
  Channels channels_;
  bool wants_indices_;
  std::optional<Scaling> scaling_;  // of an input of codes
  WindowAttributes window_;
  double power_ = 1;
  bool column_major_ = false;
  bool counts_padding_ = false;
};

template <Channels kChannels>
std::vector<OpDef> pools() {
  return {
      {"AveragePool", make<Pool, Pooling::average, Extent::window, kChannels>},
      {"GlobalAveragePool", make<Pool, Pooling::average, Extent::whole_image, kChannels>},
      {"GlobalLpPool", make<Pool, Pooling::norm, Extent::whole_image, kChannels>},
      {"GlobalMaxPool", make<Pool, Pooling::max, Extent::whole_image, kChannels>},
      {"LpPool", make<Pool, Pooling::norm, Extent::window, kChannels>},
      {"MaxPool", make<Pool, Pooling::max, Extent::window, kChannels>},
  };
}

}  // namespace

std::vector<OpDef> pooling_ops() { return pools<Channels::first>(); }
std::vector<OpDef> channels_last_pooling_ops() { return pools<Channels::last>(); }

}  // namespace bitwright
