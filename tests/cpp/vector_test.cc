#include "kernels/vector/vector.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>

#include "formats/encode.h"
#include "support.h"

namespace bitwright {
namespace {

using Kind = Activation::Kind;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

class Vector : public ::testing::TestWithParam<Isa> {
 protected:
  const VectorKernels& kernels = vector_kernels(GetParam());
  testing::Random random{1};
};
INSTANTIATE_TEST_SUITE_P(EachIsa, Vector, ::testing::ValuesIn(usable_isas()));

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct ActivationCase {
  Activation activation;
  std::function<double(double)> exact;
  bool relative;  // the error is bounded against the result, or else against max(|x|, 1)
};

std::vector<ActivationCase> activation_cases() {
  return {
      {{Kind::clamp, 0, 6}, [](double x) { return std::clamp(x, 0.0, 6.0); }, true},
      {{Kind::leaky_relu, 0.25F}, [](double x) { return x < 0 ? x / 4 : x; }, true},
      {{Kind::hard_sigmoid, 0.25F, 0.5F}, [](double x) { return std::clamp(x / 4 + 0.5, 0.0, 1.0); }, false},
      {{Kind::hard_swish}, [](double x) { return x * std::clamp(x / 6 + 0.5, 0.0, 1.0); }, false},
      {{Kind::sigmoid}, sigmoid, true},
      {{Kind::silu, 1}, [](double x) { return x * sigmoid(x); }, true},
      {{Kind::tanh}, [](double x) { return std::tanh(x); }, true},
      {{Kind::exp}, [](double x) { return std::exp(x); }, true},
      {{Kind::erf}, [](double x) { return std::erf(x); }, true},
      {{Kind::gelu}, [](double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }, false},
      {{Kind::gelu_tanh},
       [](double x) { return x * sigmoid(std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x)); },
       false},
  };
}

TEST_P(Vector, ActivationsKeepTheirStatedBounds) {
  std::vector<float> x = {0, 1e-20F, -1e-20F, 86, -86, 88.7F, -200, -1e30F};
  for (const float deviation : {0.01F, 1.0F, 4.0F, 15.0F}) {
    std::ranges::copy(random.normals(5001, deviation), std::back_inserter(x));
  }
  std::vector<float> y(x.size());
  for (const ActivationCase& each : activation_cases()) {
    kernels.activate(each.activation, x.data(), y.data(), std::ssize(x));
    for (std::size_t i = 0; i < x.size(); ++i) {
      const double exact = each.exact(x[i]);
      const double bound = 4e-7 * (each.relative ? std::abs(exact) : std::max(std::abs(x[i]), 1.0F));
      ASSERT_NEAR(y[i], exact, bound + 2e-36)
          << "kind " << static_cast<int>(each.activation.kind) << " at " << x[i];
    }
  }
}

TEST_P(Vector, ActivationsKeepNanAndInfinity) {
  for (const ActivationCase& each : activation_cases()) {
    std::vector<float> values = {kNan, kInfinity, 200};
    kernels.activate(each.activation, values.data(), values.data(), 3);
    EXPECT_TRUE(std::isnan(values[0]));
    EXPECT_EQ(values[1], static_cast<float>(each.exact(kInfinity)));
    EXPECT_EQ(values[2], static_cast<float>(each.exact(200)));
  }
}

TEST_P(Vector, AnElementsBitsDoNotDependOnItsPlace) {
  const std::vector<float> x = random.normals(77);
  std::vector<float> together(x.size());
  for (const ActivationCase& each : activation_cases()) {
    kernels.activate(each.activation, x.data(), together.data(), std::ssize(x));
    for (std::size_t i = 0; i < x.size(); ++i) {
      float alone = 0;
      kernels.activate(each.activation, &x[i], &alone, 1);
      ASSERT_EQ(alone, together[i]);
    }
  }
}

TEST_P(Vector, CombinesWithEitherSideBroadcast) {
  const std::vector<float> a = random.normals(37);
  const std::vector<float> b = random.normals(37);
  std::vector<float> y(37);
  for (const auto& [a_step, b_step] : {std::pair<Index, Index>{1, 1}, {0, 1}, {1, 0}}) {
    kernels.combine(Operation::subtract, a.data(), a_step, b.data(), b_step, y.data(), 37);
    for (Index i = 0; i < 37; ++i) ASSERT_EQ(y[i], a[i * a_step] - b[i * b_step]);
    kernels.combine(Operation::divide, a.data(), a_step, b.data(), b_step, y.data(), 37);
    for (Index i = 0; i < 37; ++i) ASSERT_EQ(y[i], a[i * a_step] / b[i * b_step]);
  }
}

TEST_P(Vector, ShiftedExpGivesSoftmax) {
  for (Index n = 1; n < 150; n += 3) {
    std::vector<float> x = random.normals(n, 2);
    for (Index i = 1; i < n; i += 3) x[i] = i % 2 == 0 ? -kInfinity : std::numeric_limits<float>::lowest();
    std::vector<float> y(n);
    const float sum = kernels.shifted_exp(x.data(), y.data(), n);
    double exact_sum = 0;
    for (Index i = 0; i < n; ++i) exact_sum += std::exp(double{x[i]});
    for (Index i = 0; i < n; ++i) {
      const double exact = std::exp(double{x[i]}) / exact_sum;
      ASSERT_NEAR(y[i] / sum, exact, 3e-6 * exact);  // a masked entry is exactly zero
    }
  }
  for (std::vector<float> row : {std::vector{1.0F, kNan, 2.0F}, std::vector(3, -kInfinity)}) {
    EXPECT_TRUE(std::isnan(kernels.shifted_exp(row.data(), row.data(), 3)));
  }
}

TEST_P(Vector, NormalizesRowsWithALargeMean) {
  for (Index n = 5; n < 200; n += 13) {
    std::vector<float> x = random.normals(n);
    for (float& value : x) value += 100;
    const std::vector<float> gamma = random.normals(n);
    const std::vector<float> beta = random.normals(n);
    for (const bool centred : {true, false}) {
      double mean = 0;
      double variance = 0;
      for (const float value : x) mean += centred ? value / static_cast<double>(n) : 0;
      for (const float value : x) variance += (value - mean) * (value - mean) / static_cast<double>(n);
      std::vector<float> y(n);
      kernels.normalize(x.data(), gamma.data(), beta.data(), 1e-5F, centred, y.data(), n);
      // The mean is good to a few of its own ulps, 7.6e-6 each, and gamma reaches 4.
      for (Index i = 0; i < n; ++i)
        ASSERT_NEAR(y[i], (x[i] - mean) / std::sqrt(variance + 1e-5) * gamma[i] + beta[i], 2e-4);
    }
  }
}

TEST_P(Vector, RangeAndQuantizeEqualTheReference) {
  const Format& format = find_format("uint8");
  for (Index n = 0; n < 300; ++n) {
    std::vector<float> x = random.normals(n, std::exp(10 * random.normal()));
    if (n % 3 == 0)
      std::ranges::transform(x, x.begin(), [n](float v) { return std::copysign(v, n % 2 - 0.5F); });
    const Range range = kernels.range(x.data(), n);
    ASSERT_EQ(range.low, range_of(x).low);
    ASSERT_EQ(range.high, range_of(x).high);

    const Scaling scaling = n % 2 == 0 ? choose_scaling(format, range) : Scaling{0.25F, 3};
    for (const float special : {0.125F, 0.375F, -0.625F, kNan, kInfinity, -kInfinity}) {  // ties, for 0.25
      if (n > 0) x[random.integer(0, n - 1)] = special;
    }
    std::vector<std::uint8_t> codes(n);
    kernels.quantize(x.data(), scaling, codes.data(), n);
    for (Index i = 0; i < n; ++i) ASSERT_EQ(codes[i], encode(x[i], scaling, {0, 255})) << x[i];
  }
}

TEST_P(Vector, RangeNeverLosesANan) {
  for (Index place = 0; place < 70; ++place) {
    std::vector<float> x = random.normals(70);
    x[place] = place % 2 == 0 ? kNan : -kNan;
    const Range range = kernels.range(x.data(), 70);
    ASSERT_TRUE(std::isnan(range.low) && std::isnan(range.high));
  }
}

TEST_P(Vector, Transposes) {
  for (int trial = 0; trial < 50; ++trial) {
    const Index rows = random.integer(1, 40);
    const Index columns = random.integer(1, 40);
    const std::vector<float> x = random.normals(rows * (columns + 1));
    std::vector<float> y(columns * (rows + 2), 0);
    std::vector<float> expected = y;
    for (Index i = 0; i < rows * columns; ++i) {
      expected[i % columns * (rows + 2) + i / columns] = x[i / columns * (columns + 1) + i % columns];
    }
    kernels.transpose(x.data(), columns + 1, y.data(), rows + 2, rows, columns);
    ASSERT_EQ(y, expected);
  }
}

}  // namespace
}  // namespace bitwright
