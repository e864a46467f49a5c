#include <cmath>

#include "kernels/gemm/gemm.h"
#include "kernels/gemm/nibble_tile.h"
#include "support.h"

namespace bitwright {
namespace {

// The long groups of a byte dot product in plain C++, so that any CPU checks them.
constexpr GemmKernel kLongSums =
    NibbleTiles<PlainNibbleDot<4, 2, 2, false>>::kernel("long int4 stand-in", Isa::portable);

std::vector<const GemmKernel*> all_nibble_kernels() {
  std::vector<const GemmKernel*> kernels = testing::usable_kernels(nibble_kernels);
  kernels.push_back(&kLongSums);
  return kernels;
}

struct NibbleCase {
  GemmSize size;
  std::vector<std::uint8_t> codes;
  std::vector<Scaling> scalings;  // of the rows
  QuantizedWeights weights;

  std::vector<float> multiply(const PackedWeights& packed, Index first, Index rows, int threads) const {
    static ThreadPool pools[] = {ThreadPool(1), ThreadPool(2)};
    std::vector<float> results(rows * size.columns);
    const Product product{
        .left = {reinterpret_cast<const std::byte*>(&codes[first * size.depth]), DType::u8, size.depth,
                 nullptr, &scalings[first], 1},
        .weights = &packed,
        .epilogue = {.output = {reinterpret_cast<std::byte*>(results.data()), size.columns}}};
    const Gemm gemm(packed.kernel(), {rows, size.columns, size.depth}, threads);
    gemm.run([&](Index) { return product; }, pools[threads - 1], allocate(gemm.scratch_bytes()).get());
    return results;
  }
};

// With `extreme`, every product of a column is as large as it can be, and of one sign.
NibbleCase random_case(testing::Random& random, bool has_zero_points, bool extreme) {
  constexpr std::array<Index, 8> kBlocks = {8, 16, 24, 32, 32, 32, 64, 256};
  const Index block = kBlocks[random.integer(0, 7)];
  const Index depth =
      random.coin() ? block * random.integer(2, 1200 / block) : block + 8 * random.integer(1, 40);
  const GemmSize size{random.integer(1, 20), random.integer(1, random.coin() ? 40 : 150), depth};
  NibbleCase made{size, {}, {}, {{}, {}, size.columns, depth, block}};
  for (Index i = 0; i < size.rows * depth; ++i) made.codes.push_back(extreme ? 255 : random.integer(0, 255));
  for (Index row = 0; row < size.rows; ++row)
    made.scalings.push_back({std::exp(random.normal()), static_cast<int>(random.integer(0, 255))});
  for (Index column = 0; column < size.columns; ++column) {
    const Index edge = column % 2 * 15;
    for (Index k = 0; k < depth; ++k) {
      made.weights.codes.push_back(static_cast<std::int8_t>(extreme ? edge : random.integer(0, 15)));
      const Index zero_point = !has_zero_points ? 8 : extreme ? 15 - edge : random.integer(0, 15);
      if (k % block == 0) made.weights.scalings.push_back({random.normal(), static_cast<int>(zero_point)});
    }
  }
  return made;
}

// The row's zero point is taken off in floats, so errors are relative to terms with codes of up to 255.
::testing::AssertionResult matches_doubles(const NibbleCase& made, const std::vector<float>& results) {
  const auto [rows, columns, depth, products] = made.size;
  const Index block = made.weights.block;
  for (Index i = 0; i < rows * columns; ++i) {
    const Scaling row = made.scalings[i / columns];
    double sum = 0;
    double magnitude = 0;
    for (Index k = 0; k < depth; ++k) {
      const Scaling scaling = made.weights.scalings[i % columns * ceil_div(depth, block) + k / block];
      const double weight = (made.weights.codes[i % columns * depth + k] - scaling.zero_point) *
                            static_cast<double>(scaling.scale) * row.scale;
      sum += (made.codes[i / columns * depth + k] - row.zero_point) * weight;
      magnitude += 255 * std::abs(weight);
    }
    if (!(std::abs(results[i] - sum) <= (4 + std::sqrt(depth)) * 0x1p-24 * magnitude)) {
      return ::testing::AssertionFailure()
             << rows << "x" << columns << "x" << depth << " in blocks of " << block << ": element " << i
             << " is " << results[i] << ", not " << sum;
    }
  }
  return ::testing::AssertionSuccess();
}

TEST(Nibbles, ProductsMatchDoublesAndIgnoreBatchMatesAndThreads) {
  for (const GemmKernel* kernel : all_nibble_kernels()) {
    SCOPED_TRACE(kernel->name);
    testing::Random random(1);
    for (int trial = 0; trial < 60; ++trial) {
      const NibbleCase made = random_case(random, trial % 2 == 0, trial % 3 == 0);
      const PackedWeights packed(made.weights, *kernel);
      const std::vector<float> results = made.multiply(packed, 0, made.size.rows, 1);
      ASSERT_TRUE(matches_doubles(made, results));
      const Index rows = std::min(random.integer(1, 5), made.size.rows);
      ASSERT_EQ(made.multiply(packed, made.size.rows - rows, rows, 2),
                std::vector(results.end() - rows * made.size.columns, results.end()));
    }
  }
}

TEST(Nibbles, AreChosenOnlyForBlocksThatFitAndTakeFiveBitsEach) {
  QuantizedWeights weights{std::vector<std::int8_t>(64 * 1024, -8), std::vector<Scaling>(64 * 32), 64, 1024,
                           32};
  const auto chosen = [&](LeftType left) { return &PackedWeights::choose_kernel(weights, left); };
  ASSERT_NE(chosen(LeftType::codes)->nibbles, nullptr);
  EXPECT_EQ(PackedWeights(weights, *chosen(LeftType::codes)).nibbles()->bytes(), 64 * (1024 * 5 / 8 + 8));
  EXPECT_EQ(chosen(LeftType::words)->nibbles, nullptr);
  weights.codes.back() = 8;
  EXPECT_EQ(chosen(LeftType::codes)->nibbles, nullptr);
}

}  // namespace
}  // namespace bitwright
