#include "kernels/gemm/gemm.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "base/memory.h"
#include "fenced.h"
#include "formats/encode.h"
#include "kernels/gemm/plain_dots.h"
#include "support.h"

namespace bitwright {
namespace {

// The AVX-512 and AVX-VNNI tiles in plain C++, so that any CPU checks their packing, tails and epilogue.
constexpr GemmKernel kStandIns[] = {
    Tiles<PlainDot<Lane::f32, 16, 6, 4>>::kernel("wide f32 stand-in", Isa::portable, Lane::f32),
    Tiles<PlainDot<Lane::u8i8x4, 16, 6, 4>>::kernel("wide int8 stand-in", Isa::portable, Lane::u8i8x4),
    Tiles<PlainDot<Lane::i16x2, 16, 6, 4>>::kernel("wide int16 stand-in", Isa::portable, Lane::i16x2),
    Tiles<PlainDot<Lane::u8i8x4, 8, 6, 2>>::kernel("avx-vnni int8 stand-in", Isa::portable, Lane::u8i8x4),
    Tiles<PlainDot<Lane::bf16x2, 16, 6, 4>>::kernel("wide bf16 stand-in", Isa::portable, Lane::bf16x2),
};

std::vector<const GemmKernel*> kernels_for(LeftType left) {
  std::vector<const GemmKernel*> kernels = testing::usable_kernels(gemm_kernels);
  for (const GemmKernel& kernel : kStandIns) kernels.push_back(&kernel);
  std::erase_if(kernels, [&](const GemmKernel* kernel) {
    if (left == LeftType::floats) return kernel->lane != Lane::f32;
    if (left == LeftType::words) return kernel->lane != Lane::i16x2;
    return has_integer_sums(kernel->lane) != (left == LeftType::codes);
  });
  return kernels;
}

using testing::Fenced;

// Mostly small and odd; now and then past a block of rows, a block of columns or a chunk.
GemmSize random_size(testing::Random& random) {
  const auto pick = [&](Index usual, Index rare) {
    return random.integer(1, random.integer(0, 5) == 0 ? rare : usual);
  };
  return {pick(20, 150), pick(70, 280), pick(40, 1100)};
}

template <class T>
std::vector<T> multiply(const GemmKernel& kernel, GemmSize size, Product product, int threads) {
  static ThreadPool pools[] = {ThreadPool(1), ThreadPool(2), ThreadPool(3)};
  const Fenced<T> output(std::vector<T>(size.rows * size.columns));
  product.epilogue.output = {output.bytes(), size.columns, dtype_of<T>(), product.epilogue.output.scaling};
  const Gemm gemm(kernel, size, threads);
  const Fenced<std::byte> scratch(std::vector(gemm.scratch_bytes(), std::byte{0xff}));
  gemm.run([&](Index) { return product; }, pools[threads - 1], scratch.bytes());
  return {output.data(), output.data() + size.rows * size.columns};
}

template <class T>
std::vector<T> random_codes(testing::Random& random, Index count, bool full_scale) {
  constexpr Index kLowest = std::is_signed_v<T> ? -128 : 0;
  std::vector<T> codes(count);
  for (T& code : codes)
    code = static_cast<T>(kLowest + (full_scale ? 255 * random.integer(0, 1) : random.integer(0, 255)));
  return codes;
}

QuantizedWeights random_weights(testing::Random& random, GemmSize size, Index block, bool zero_points,
                                bool full_scale) {
  QuantizedWeights weights{random_codes<std::int8_t>(random, size.columns * size.depth, full_scale),
                           {},
                           size.columns,
                           size.depth,
                           block};
  for (Index i = 0; i < size.columns * ceil_div(size.depth, block); ++i) {
    weights.scalings.push_back(
        {std::exp(random.normal()) / 100, zero_points ? static_cast<int>(random.integer(-128, 127)) : 0});
  }
  return weights;
}

double weight_at(const QuantizedWeights& weights, Index column, Index k) {
  const Scaling scaling =
      weights.scalings[column * ceil_div(weights.depth, weights.block) + k / weights.block];
  return (weights.codes[column * weights.depth + k] - scaling.zero_point) *
         static_cast<double>(scaling.scale);
}

// Each sum is within `roundings` float errors of the sum of its terms' magnitudes.
template <class Left, class Right>
::testing::AssertionResult is_product(const std::vector<float>& result, GemmSize size, double roundings,
                                      Left left, Right right) {
  for (Index i = 0; i < std::ssize(result); ++i) {
    double sum = 0;
    double magnitude = 0;
    for (Index k = 0; k < size.depth; ++k) {
      const double term = left(i / size.columns, k) * right(i % size.columns, k);
      sum += term;
      magnitude += std::abs(term);
    }
    if (!(std::abs(result[i] - sum) <= roundings * 0x1p-24 * magnitude)) {
      return ::testing::AssertionFailure() << size.rows << "x" << size.columns << "x" << size.depth
                                           << ": element " << i << " is " << result[i] << ", not " << sum;
    }
  }
  return ::testing::AssertionSuccess();
}

TEST(Gemm, FloatProductsMatchDoublesAndIgnorePackingAndThreads) {
  for (const GemmKernel* kernel : kernels_for(LeftType::floats)) {
    SCOPED_TRACE(kernel->name);
    testing::Random random(1);
    for (int trial = 0; trial < 80; ++trial) {
      const GemmSize size = random_size(random);
      const Fenced<float> a(random.normals(size.rows * size.depth));
      const Fenced<float> b(random.normals(size.columns * size.depth));
      const RightMatrix<float> right = random.coin() ? RightMatrix<float>{b.data(), size.depth, 1}
                                                     : RightMatrix<float>{b.data(), 1, size.columns};
      const PackedWeights packed(right, size.columns, size.depth, *kernel);
      const LeftOperand left{a.bytes(), DType::f32, size.depth};
      const std::vector<float> result = multiply<float>(*kernel, size, {left, &packed}, 1);
      ASSERT_TRUE(is_product(
          result, size, static_cast<double>(size.depth) + 1,
          [&](Index row, Index k) { return static_cast<double>(a.data()[row * size.depth + k]); },
          [&](Index column, Index k) {
            return b.data()[column * right.column_stride + k * right.depth_stride];
          }));
      ASSERT_EQ(result, multiply<float>(*kernel, size, {left, &packed}, 3));
      ASSERT_EQ(result, multiply<float>(*kernel, size, {left, nullptr, right}, 2));
    }
  }
}

std::vector<float> random_bf16(testing::Random& random, Index count) {
  std::vector<float> values = random.normals(count);
  for (float& value : values) value = std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & 0xffff0000U);
  return values;
}

// Makes the rows of a matrix, whose scales count up from `first_scale`.
auto rows_of(const std::vector<float>& matrix, Index depth, float first_scale) {
  return [&matrix, depth, first_scale](Index row, float* values) {
    std::copy_n(matrix.data() + row * depth, depth, values);
    return first_scale + static_cast<float>(row);
  };
}

TEST(Gemm, MadeRowsAreMultipliedAndThenScaled) {
  ThreadPool pool(2);
  for (const GemmKernel* kernel : kernels_for(LeftType::bf16)) {
    SCOPED_TRACE(kernel->name);
    testing::Random random(6);
    for (int trial = 0; trial < 30; ++trial) {
      const GemmSize size = random_size(random);
      const std::vector<float> a = random_bf16(random, size.rows * size.depth);
      const std::vector<float> b = random_bf16(random, size.columns * size.depth);
      const bool is_bf16 = kernel->lane == Lane::bf16x2 || random.coin();
      const PackedWeights packed({rows_of(b, size.depth, 3), size.columns, size.depth, is_bf16}, *kernel,
                                 pool);
      const auto left_rows = rows_of(a, size.depth, 1);
      const MakeRow make_row = left_rows;
      const Product product{
          .left = {.make_row = &make_row}, .weights = &packed, .slice = random.coin() ? 16 : 0};
      ASSERT_TRUE(is_product(
          multiply<float>(*kernel, size, product, 1 + trial % 3), size, static_cast<double>(size.depth) + 3,
          [&](Index row, Index k) { return a[row * size.depth + k] * static_cast<double>(1 + row); },
          [&](Index column, Index k) {
            return b[column * size.depth + k] * static_cast<double>(3 + column);
          }));
    }
  }
}

TEST(Gemm, SlicesAreSummedApart) {
  // One running sum would lose each 1 beside 2^24.
  const GemmSize size{1, 1, 1040};
  std::vector<float> a(size.depth, 1);
  std::fill_n(a.begin(), 16, 0x1p20F);
  const std::vector<float> ones(size.depth, 1);
  ThreadPool pool(1);
  for (const GemmKernel* kernel : kernels_for(LeftType::bf16)) {
    const PackedWeights packed({rows_of(ones, size.depth, 1), 1, size.depth, true}, *kernel, pool);
    Product product{{reinterpret_cast<const std::byte*>(a.data()), DType::f32, size.depth}, &packed};
    EXPECT_EQ(multiply<float>(*kernel, size, product, 1)[0], 0x1p24F) << kernel->name;
    product.slice = 16;
    EXPECT_EQ(multiply<float>(*kernel, size, product, 1)[0], 0x1p24F + 1024) << kernel->name;
  }
}

TEST(Gemm, SumsOfInt16RowsAreExactBeyondInt32) {
  for (const GemmKernel* kernel : kernels_for(LeftType::words)) {
    SCOPED_TRACE(kernel->name);
    testing::Random random(7);
    for (int trial = 0; trial < 40; ++trial) {
      const GemmSize size = trial == 0 ? GemmSize{2, 3, 3000} : random_size(random);
      std::vector<std::int16_t> codes(size.rows * size.depth, -32768);
      QuantizedWeights weights = random_weights(random, size, size.depth, random.coin(), false);
      if (trial == 0) std::ranges::fill(weights.codes, -128);
      if (trial > 0) std::ranges::generate(codes, [&] { return random.integer(-32768, 32767); });
      // Short sums with neither of these stay in int32.
      const Scaling scaling{0.5F, trial % 4 < 3 ? 0 : static_cast<int>(random.integer(-32768, 32767))};
      const bool has_bias = trial % 3 == 2;
      std::vector<std::int32_t> bias(size.columns);
      if (has_bias) std::ranges::generate(bias, [&] { return random.integer(INT32_MIN, INT32_MAX); });
      std::vector<float> expected;
      for (Index i = 0; i < size.rows * size.columns; ++i) {
        const Index column = i % size.columns;
        Index sum = bias[column];
        for (Index k = 0; k < size.depth; ++k) {
          sum += (codes[i / size.columns * size.depth + k] - scaling.zero_point) *
                 (weights.codes[column * size.depth + k] - weights.scalings[column].zero_point);
        }
        expected.push_back(static_cast<float>(sum) * (scaling.scale * weights.scalings[column].scale));
      }
      const Fenced<std::int16_t> a(codes);
      const PackedWeights packed(weights, *kernel, LeftType::words);
      const Product product{{a.bytes(), DType::i16, size.depth, nullptr, &scaling},
                            &packed,
                            {},
                            {.integer_bias = has_bias ? bias.data() : nullptr}};
      ASSERT_EQ(multiply<float>(*kernel, size, product, 1 + trial % 3), expected);
    }
  }
}

TEST(Gemm, GatedColumnsAndFactorsEqualTheirFormula) {
  testing::Random random(8);
  for (int trial = 0; trial < 30; ++trial) {
    GemmSize size = random_size(random);
    const Index half = size.columns;
    size.columns *= 2;
    const Tensor a = random.tensor({size.rows, size.depth});
    const Tensor b = random.tensor({size.columns, size.depth});
    const Tensor factors = random.tensor({ceil_div(size.rows, 3), half});
    Product product{{a.bytes(), DType::f32, size.depth}, nullptr, {b.values<float>().data(), size.depth, 1}};
    const std::vector<float> sums = multiply<float>(float_kernel(), size, product, 1);
    product.epilogue = {.gating = Activation{Activation::Kind::clamp, 0, 9},
                        .factor = {factors.bytes(), half},
                        .rows_per_factor = 3};
    const std::vector<float> result = multiply<float>(float_kernel(), size, product, 2);
    for (Index i = 0; i < size.rows * half; ++i) {
      const Index row = i / half;
      const Index column = i % half;
      const float* const gate = &sums[row * size.columns + column + column / 32 * 32];
      const float value = gate[std::min<Index>(32, half - column / 32 * 32)];
      ASSERT_EQ(result[row * size.columns + column],
                std::clamp(*gate, 0.0F, 9.0F) * value * factors.values<float>()[row / 3 * half + column]);
    }
  }
}

TEST(Gemm, IntegerSumsAreExact) {
  for (const GemmKernel* kernel : kernels_for(LeftType::codes)) {
    SCOPED_TRACE(kernel->name);
    testing::Random random(2);
    for (int trial = 0; trial < 120; ++trial) {
      const GemmSize size = random_size(random);
      const bool full_scale = random.coin();
      const Fenced<std::uint8_t> a(random_codes<std::uint8_t>(random, size.rows * size.depth, full_scale));
      QuantizedWeights weights = random_weights(random, size, size.depth, random.coin(), full_scale);
      if (trial % 3 == 0) {  // as in trained layers, where few sums could saturate
        for (std::int8_t& code : weights.codes)
          code = static_cast<std::int8_t>(std::clamp(30 * random.normal(), -127.0F, 127.0F));
      }
      std::vector<Scaling> scalings(size.rows);
      for (Scaling& scaling : scalings)
        scaling.zero_point = static_cast<int>(random.integer(0, 1) * random.integer(0, 255));
      std::vector<std::int32_t> expected(size.rows * size.columns, 0);
      for (Index i = 0; i < std::ssize(expected); ++i) {
        const Index row = i / size.columns;
        const Index column = i % size.columns;
        for (Index k = 0; k < size.depth; ++k) {
          expected[i] += (a.data()[row * size.depth + k] - scalings[row].zero_point) *
                         (weights.codes[column * size.depth + k] - weights.scalings[column].zero_point);
        }
      }
      const PackedWeights packed(weights, *kernel);
      const Product product{{a.bytes(), DType::u8, size.depth, nullptr, scalings.data(), 1}, &packed};
      ASSERT_EQ(multiply<std::int32_t>(*kernel, size, product, 1 + trial % 3), expected);
    }
  }
}

TEST(Gemm, SumsTooLongForInt32DoNotOverflow) {
  const GemmSize size{2, 3, 70001};
  const QuantizedWeights weights{std::vector<std::int8_t>(3 * size.depth, -128), std::vector<Scaling>(3), 3,
                                 size.depth, size.depth};
  const Fenced<std::uint8_t> a(std::vector<std::uint8_t>(2 * size.depth, 255));
  const Scaling scaling;
  for (const GemmKernel* kernel : kernels_for(LeftType::codes)) {
    const PackedWeights packed(weights, *kernel);
    for (const float sum : multiply<float>(
             *kernel, size, {{a.bytes(), DType::u8, size.depth, nullptr, &scaling}, &packed}, 1)) {
      EXPECT_FLOAT_EQ(sum, -128.0F * 255 * 70001) << kernel->name;
    }
  }
}

TEST(Gemm, RowsAreQuantizedAsTheReferenceDoesAndScalesMayChangeAlongTheDepth) {
  const Format& format = find_format("uint8");
  for (const GemmKernel* kernel : kernels_for(LeftType::codes)) {
    SCOPED_TRACE(kernel->name);
    testing::Random random(3);
    for (int trial = 0; trial < 40; ++trial) {
      const GemmSize size = random_size(random);
      const Index block = random.coin() ? size.depth : 4 * random.integer(1, 40);
      const Tensor a = random.tensor({size.rows, size.depth});
      const std::vector<Scaling> scalings = choose_scalings(format, a);
      const Tensor codes = encode(format, a, scalings);
      const QuantizedWeights weights = random_weights(random, size, block, false, false);
      const PackedWeights packed(weights, *kernel);
      const Product product{{.data = a.bytes(), .stride = size.depth, .row_format = &format}, &packed};
      const auto left = [&](Index row, Index k) {
        return (codes.values<std::uint8_t>()[row * size.depth + k] - scalings[row].zero_point) *
               static_cast<double>(scalings[row].scale);
      };
      ASSERT_TRUE(is_product(multiply<float>(*kernel, size, product, 2), size,
                             static_cast<double>(ceil_div(size.depth, block) + 3), left,
                             [&](Index column, Index k) { return weight_at(weights, column, k); }));
    }
  }
}

TEST(Gemm, FloatKernelsDecodeQuantizedWeights) {
  for (const GemmKernel* kernel : kernels_for(LeftType::floats)) {
    SCOPED_TRACE(kernel->name);
    testing::Random random(4);
    for (int trial = 0; trial < 40; ++trial) {
      const GemmSize size = random_size(random);
      const Tensor a = random.tensor({size.rows, size.depth});
      const QuantizedWeights weights =
          random_weights(random, size, random.integer(1, size.depth), random.coin(), false);
      const PackedWeights packed(weights, *kernel);
      ASSERT_TRUE(is_product(
          multiply<float>(*kernel, size, {{a.bytes(), DType::f32, size.depth}, &packed}, 2), size,
          static_cast<double>(size.depth) + 2,
          [&](Index row, Index k) { return static_cast<double>(a.values<float>()[row * size.depth + k]); },
          [&](Index column, Index k) { return weight_at(weights, column, k); }));
    }
  }
}

TEST(Gemm, TheEpilogueEqualsItsStagesOneByOne) {
  constexpr CodeRange kBytes{0, 255};
  for (const GemmKernel* kernel : kernels_for(LeftType::floats)) {
    SCOPED_TRACE(kernel->name);
    testing::Random random(5);
    for (int trial = 0; trial < 40; ++trial) {
      const GemmSize size = random_size(random);
      const Tensor a = random.tensor({size.rows, size.depth});
      const Tensor b = random.tensor({size.columns, size.depth});
      Product product{
          {a.bytes(), DType::f32, size.depth}, nullptr, {b.values<float>().data(), size.depth, 1}};
      const std::vector<float> sums = multiply<float>(*kernel, size, product, 1);

      const Fenced<float> bias(random.normals(size.columns));
      const Fenced<std::uint8_t> residual(random_codes<std::uint8_t>(random, std::ssize(sums), false));
      const Scaling rounding{0.1F, 120};
      const Scaling residual_scaling{0.03F, 77};
      const Scaling output{0.05F, 30};
      product.epilogue = {.bias = bias.data(),
                          .rounding = rounding,
                          .residual = {residual.bytes(), size.columns, DType::u8, residual_scaling},
                          .activation = {Activation::Kind::clamp, -1, 6},
                          .output = {.scaling = output}};
      std::vector<std::uint8_t> expected;
      for (Index i = 0; i < std::ssize(sums); ++i) {
        const float rounded =
            decode(encode(sums[i] + bias.data()[i % size.columns], rounding, kBytes), rounding);
        expected.push_back(encode(
            std::clamp(rounded + decode(residual.data()[i], residual_scaling), -1.0F, 6.0F), output, kBytes));
      }
      ASSERT_EQ(multiply<std::uint8_t>(*kernel, size, product, 2), expected);
    }
  }
}

// Some kernels finish their sums in the registers, and must give what the epilogue gives from memory.
TEST(Gemm, IntegerProductsEqualTheEpilogueOfTheirExactSums) {
  using Kind = Activation::Kind;
  const Activation activations[] = {{}, {Kind::clamp, -1, 6}, {Kind::gelu}, {Kind::silu, 1}};
  for (const GemmKernel* kernel : kernels_for(LeftType::codes)) {
    SCOPED_TRACE(kernel->name);
    testing::Random random(9);
    for (int trial = 0; trial < 150; ++trial) {
      const GemmSize size = random_size(random);
      const Index count = size.rows * size.columns;
      const Fenced<std::uint8_t> a(random_codes<std::uint8_t>(random, size.rows * size.depth, false));
      const PackedWeights packed(random_weights(random, size, size.depth, false, false), *kernel);
      std::vector<Scaling> scalings(size.rows);
      for (Scaling& scaling : scalings)
        scaling = {std::exp(random.normal()) / 300, static_cast<int>(random.integer(0, 255))};
      Product product{{a.bytes(), DType::u8, size.depth, nullptr, scalings.data(), random.integer(0, 1)},
                      &packed};
      std::vector<std::int32_t> sums = multiply<std::int32_t>(*kernel, size, product, 1);

      const Fenced<float> floats(random.normals(count));
      const Fenced<std::uint8_t> codes(random_codes<std::uint8_t>(random, count, false));
      const Fenced<std::int32_t> integer_bias(std::vector<std::int32_t>(size.columns, 1234));
      const MatrixOf<const std::byte> residuals[] = {
          {}, {floats.bytes(), size.columns}, {codes.bytes(), size.columns, DType::u8, {0.03F, 77}}};
      Epilogue& epilogue = product.epilogue;
      epilogue = {.integer_bias = random.coin() ? integer_bias.data() : nullptr,
                  .bias = random.coin() ? floats.data() + count - size.columns : nullptr,
                  .residual = residuals[random.integer(0, 2)],
                  .activation = activations[random.integer(0, 3)],
                  .output = {.scaling = {0.05F, 30}}};
      if (epilogue.residual.dtype == DType::u8 && random.coin()) epilogue.rounding = {0.1F, 120};

      std::vector<RowTerms> rows;
      for (Index row = 0; row < size.rows; ++row) rows.push_back({{product.left.scaling_of(row).scale, 0}});
      const auto check = [&]<class T>(std::vector<T> expected) {
        Epilogue in_memory = epilogue;
        in_memory.output = {reinterpret_cast<std::byte*>(expected.data()), size.columns, dtype_of<T>(),
                            epilogue.output.scaling};
        finish_kernel(kernel->isa)(in_memory,
                                   {reinterpret_cast<std::byte*>(sums.data()), size.columns, 0, size.rows, 0,
                                    size.columns, rows.data(), packed.column_terms(0)});
        return multiply<T>(*kernel, size, product, 1 + trial % 3) == expected;
      };
      ASSERT_TRUE(random.coin() ? check(std::vector<float>(count)) : check(std::vector<std::uint8_t>(count)))
          << "trial " << trial;
    }
  }
}

}  // namespace
}  // namespace bitwright
