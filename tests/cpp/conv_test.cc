// Every way to convolve codes, against plain sums that go through the general epilogue.
#include <cmath>
#include <cstring>

#include "fenced.h"
#include "kernels/conv/byte_depthwise.h"
#include "kernels/conv/byte_weights.h"
#include "kernels/conv/direct.h"
#include "support.h"

namespace bitwright {
namespace {

using testing::Fenced;

struct CodeConvolution {
  FilterShape shape;
  Window window;
  Index images;
  QuantizedWeights weights = {};
  std::vector<std::uint8_t> input = {};
  std::vector<Scaling> scalings = {};  // one, or one for each image

  Index rows() const { return images * window.output_pixels(); }
  Scaling scaling_of(Index image) const { return scalings[scalings.size() > 1 ? image : 0]; }
};

std::vector<std::uint8_t> random_bytes(testing::Random& random, Index count) {
  std::vector<std::uint8_t> bytes(count);
  for (std::uint8_t& byte : bytes) byte = static_cast<std::uint8_t>(random.integer(0, 255));
  return bytes;
}

Scaling random_scaling(testing::Random& random, float scale) {
  return {scale * std::exp(random.normal() / 2), static_cast<std::int32_t>(random.integer(0, 255))};
}

WindowAxis random_axis(testing::Random& random, Index most_taps, Index most_outputs) {
  WindowAxis axis{.output = random.integer(1, most_outputs), .taps = random.integer(1, most_taps)};
  if (random.coin()) axis.stride = random.integer(1, 3);
  if (random.integer(0, 3) == 0) axis.dilation = random.integer(1, 4);
  const Index span = axis.position(axis.output - 1, axis.taps - 1) + 1;
  axis.pad_begin = random.integer(0, std::min(axis.taps, span - 1));
  axis.pad_end = random.integer(0, std::min(axis.taps, span - 1 - axis.pad_begin));
  axis.input = span - axis.pad_begin - axis.pad_end;
  return axis;
}

CodeConvolution random_convolution(testing::Random& random, const Window& window, Index groups, Index inputs,
                                   Index outputs) {
  CodeConvolution c{{groups * outputs, groups * inputs, window.taps(), groups, false, window.axes[2].taps},
                    window,
                    random.integer(1, 3)};
  c.weights = {{}, {}, c.shape.outputs, c.shape.depth(), c.shape.depth()};
  for (const std::uint8_t byte : random_bytes(random, c.shape.outputs * c.shape.depth()))
    c.weights.codes.push_back(static_cast<std::int8_t>(byte));
  const float scale = 1 / (5000 * std::sqrt(static_cast<float>(c.shape.depth())));
  for (Index i = 0; i < c.shape.outputs; ++i)
    c.weights.scalings.push_back({random_scaling(random, scale).scale});
  c.input = random_bytes(random, c.images * window.input_pixels() * c.shape.inputs);
  c.scalings.resize(random.integer(0, 3) == 0 ? c.images : 1);
  for (Scaling& scaling : c.scalings) scaling = random_scaling(random, 1);
  return c;
}

// Of the codes less their zero point.
std::vector<std::int32_t> plain_sums(const CodeConvolution& c) {
  const Index channels = c.shape.inputs / c.shape.groups;
  const auto& [depth, height, width] = c.window.axes;
  std::vector<std::int32_t> sums(c.rows() * c.shape.outputs);
  for (Index i = 0; i < c.rows() * c.shape.taps; ++i) {
    const Index row = i / c.shape.taps;
    const Index tap = i % c.shape.taps;
    const Index image = row / c.window.output_pixels();
    const Index z =
        depth.position(row / width.output / height.output % depth.output, tap / width.taps / height.taps);
    const Index y = height.position(row / width.output % height.output, tap / width.taps % height.taps);
    const Index x = width.position(row % width.output, tap % width.taps);
    if (std::min({z, y, x}) < 0 || z >= depth.input || y >= height.input || x >= width.input) continue;
    const std::uint8_t* const pixel =
        &c.input[(((image * depth.input + z) * height.input + y) * width.input + x) * c.shape.inputs];
    const std::int32_t zero_point = c.scaling_of(image).zero_point;
    for (Index output = 0; output < c.shape.outputs; ++output) {
      const std::uint8_t* const codes = pixel + output / (c.shape.outputs / c.shape.groups) * channels;
      const std::int8_t* const weights = &c.weights.codes[output * c.shape.depth() + tap * channels];
      std::int32_t sum = 0;
      for (Index k = 0; k < channels; ++k) sum += (codes[k] - zero_point) * weights[k];
      sums[row * c.shape.outputs + output] += sum;
    }
  }
  return sums;
}

// Mostly from codes to codes. A few biases are far out of range, or not numbers.
class RandomEpilogue {
 public:
  RandomEpilogue(testing::Random& random, Index rows, Index columns)
      : bias_(random.normals(columns)), residual_(random_bytes(random, rows * columns)) {
    for (const float odd : {1e30F, -1e30F, NAN, INFINITY}) {
      if (random.integer(0, 3) == 0) bias_[random.integer(0, columns - 1)] = odd;
    }
    for (Index i = 0; i < columns; ++i)
      integer_bias_.push_back(static_cast<std::int32_t>(random.integer(-9999, 9999)));
    if (random.coin()) stages.bias = bias_.data();
    if (random.coin()) stages.integer_bias = integer_bias_.data();
    if (random.coin()) {
      stages.residual = {residual_.bytes(), random.integer(0, 5) == 0 ? 0 : columns, DType::u8,
                         random_scaling(random, 0.01F)};
      if (random.coin()) stages.rounding = random_scaling(random, 0.02F);
    }
    if (random.coin())
      stages.activation = {Activation::Kind::clamp, random.coin() ? 0 : -0.7F,
                           random.coin() ? INFINITY : 1.3F};
    if (random.integer(0, 9) == 0) stages.activation = {Activation::Kind::hard_swish};
    stages.output = {nullptr, columns, random.integer(0, 5) == 0 ? DType::f32 : DType::u8,
                     random_scaling(random, 0.02F)};
  }

  Epilogue stages;

 private:
  std::vector<float> bias_;
  std::vector<std::int32_t> integer_bias_;
  Fenced<std::uint8_t> residual_;
};

std::vector<std::byte> plain_result(const CodeConvolution& c, Epilogue epilogue) {
  const Index columns = c.shape.outputs;
  std::vector<std::int32_t> sums = plain_sums(c);
  std::vector<RowTerms> rows;
  for (Index row = 0; row < c.rows(); ++row)
    rows.push_back({{c.scaling_of(row / c.window.output_pixels()).scale}});
  std::vector<std::byte> result(byte_size(epilogue.output.dtype, c.rows() * columns));
  epilogue.output.data = result.data();
  finish_kernel()(epilogue, {reinterpret_cast<std::byte*>(sums.data()), columns, 0, c.rows(), 0, columns,
                             rows.data(), CentredTerms(c.weights).columns()});
  return result;
}

::testing::AssertionResult convolves(const Filters& filters, const CodeConvolution& c,
                                     testing::Random& random) {
  static ThreadPool pools[] = {ThreadPool(1), ThreadPool(2), ThreadPool(5)};
  ThreadPool& pool = pools[random.integer(0, 2)];
  RandomEpilogue epilogue(random, c.rows(), c.shape.outputs);
  const std::vector<std::byte> expected = plain_result(c, epilogue.stages);
  const Fenced<std::uint8_t> input(c.input);
  const Fenced<std::byte> output(std::vector(expected.size(), std::byte{0x55}));
  epilogue.stages.output.data = output.bytes();
  const ConvolutionPlan plan = filters.plan(c.window, c.images, pool.threads());
  const Fenced<std::byte> scratch(std::vector(plan.scratch_bytes, std::byte{0xff}));
  plan.run({.data = input.bytes(),
            .dtype = DType::u8,
            .stride = c.shape.inputs,
            .scalings = c.scalings.data(),
            .rows_per_scaling = c.scalings.size() > 1 ? c.window.output_pixels() : 0},
           epilogue.stages, pool, scratch.bytes());
  const auto wrong = std::mismatch(expected.begin(), expected.end(), output.bytes()).first;
  if (wrong == expected.end()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << c.rows() << " rows, " << c.shape.inputs << " inputs, " << c.shape.outputs << " outputs, "
         << c.shape.taps << " taps: byte " << wrong - expected.begin();
}

Window random_window(testing::Random& random, Index most_taps) {
  Window window;
  if (random.integer(0, 5) == 0) window.axes[0] = random_axis(random, std::min<Index>(most_taps, 2), 2);
  window.axes[1] = random_axis(random, most_taps, 5);
  window.axes[2] = random_axis(random, most_taps, random.integer(0, 5) == 0 ? 70 : 15);
  return window;
}

std::vector<const ByteKernels*> all_byte_kernels() {
  std::vector<const ByteKernels*> all;
  for (const Isa isa : usable_isas()) {
    const ByteKernels* const kernels = byte_kernels(isa);
    if (kernels != nullptr && std::ranges::count(all, kernels) == 0) all.push_back(kernels);
  }
  return all;
}

TEST(Convolution, DirectTilesGiveThePlainCodes) {
  if (all_byte_kernels().empty()) GTEST_SKIP() << "this CPU has no such tiles";
  for (const ByteKernels* const kernels : all_byte_kernels()) {
    testing::Random random(1);
    for (int trial = 0; trial < 150; ++trial) {
      const Index groups = random.integer(0, 4) == 0 ? random.integer(2, 3) : 1;
      const Index inputs = random.integer(1, 9) * (random.coin() ? 4 : 1);
      const Index outputs = groups > 1 ? kernels->lanes * random.integer(1, 3) : random.integer(1, 140);
      const CodeConvolution c =
          random_convolution(random, random_window(random, random.coin() ? 1 : 3), groups, inputs, outputs);
      ASSERT_TRUE(convolves(*pack_direct_filters(c.weights, c.shape, *kernels), c, random))
          << "trial " << trial;
    }
  }
}

TEST(Convolution, DepthwiseTilesGiveThePlainCodes) {
  if (all_byte_kernels().empty()) GTEST_SKIP() << "this CPU has no such tiles";
  for (const ByteKernels* const kernels : all_byte_kernels()) {
    testing::Random random(2);
    for (int trial = 0; trial < 150; ++trial) {
      const Index channels = random.integer(2, random.coin() ? 20 : 200);
      const CodeConvolution c = random_convolution(random, random_window(random, 6), channels, 1, 1);
      ASSERT_TRUE(convolves(*pack_byte_depthwise_filters(c.weights, c.shape, *kernels), c, random))
          << "trial " << trial;
    }
  }
}

TEST(Convolution, TheChosenAlgorithmGivesThePlainCodes) {
  testing::Random random(3);
  for (int trial = 0; trial < 30; ++trial) {
    Window window;
    for (const int axis : {1, 2}) {
      const Index size = random.integer(1, 13);
      window.axes[axis] = {.input = size, .output = size, .taps = 3, .pad_begin = 1, .pad_end = 1};
    }
    CodeConvolution c = trial % 3 == 0 ? random_convolution(random, window, random.integer(2, 70), 1, 1)
                                       : random_convolution(random, window, 1, random.integer(24, 70),
                                                            random.integer(24, 90));
    c.shape.is_dense_3x3 = true;
    c.shape.height = c.shape.width = random.coin() ? 4 : 400;  // the first is too small for Winograd's form
    ASSERT_TRUE(convolves(*pack_filters(c.weights, c.shape, LeftType::codes), c, random))
        << "trial " << trial;
  }
}

}  // namespace
}  // namespace bitwright
