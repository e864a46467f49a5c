// The tuned encoders against the reference routine. tests/python/test_formats.py checks the values
// themselves.
#include "kernels/encode/encode.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "support.h"

namespace bitwright::testing {
namespace {

std::vector<Format> formats_to_test() {
  std::vector<Format> formats(named_formats().begin(), named_formats().end());
  for (const char* const spelling : {"bf16 packer=host",
                                     "bf16 packer=dev32",
                                     "bf16 packer=dev16",
                                     "bf16 hadamard=true",
                                     "bf16 rounding=stochastic",
                                     "bfloat8_b packer=dev32",
                                     "bfloat8_b packer=dev32_precise",
                                     "bfloat8_b packer=dev16",
                                     "bfloat4_b packer=dev16_precise",
                                     "bfloat2_b packer=dev32_precise",
                                     "fp8_e4m3 per=row",
                                     "fp8_e5m2 amax_epsilon=0.001 scale=pow2",
                                     "fp8_e4m3 block=128 scale=pow2",
                                     "fp8_e4m3 amax_epsilon=0.5 block=[128,128]",
                                     "fp8_e5m2 rounding=stochastic seed=5",
                                     "fp8_e4m3 scale=none",
                                     "fp8_e4m3 element=e4m3fnuz",
                                     "fp8_e4m3 block=24",
                                     "mxfp8_e4m3 scale_rule=ceil",
                                     "mxfp8_e5m2 block=[32,32] scale_rule=ceil",
                                     "mxfp8_e4m3 block=64 element=e3m4",
                                     "mxfp4 element=e3m0",
                                     "mxfp4 element=e1m3 scale_rule=ceil",
                                     "mxint8 element=int3 scale_rule=ceil",
                                     "mxint8 element=uint7 symmetric=true",
                                     "nvfp4 per=row",
                                     "nvfp4 block=[16,16]",
                                     "nvfp4 element=int4",
                                     "nvfp4 hadamard=true",
                                     "mxfp4 hadamard=true",
                                     "bfloat8_b hadamard=true packer=dev32",
                                     "nvfp4 hadamard=true rounding=stochastic seed=9",
                                     "int4 scale_rule=signed",
                                     "int4 block=[16,16] element=uint4",
                                     "int4 block=64 element=int3 scale=pow2",
                                     "uint8 per=tensor",
                                     "uint8 symmetric=true",
                                     "int8 min_scale=0.00024414062 scale_rule=torchao",
                                     "int16 scale_rule=torchao symmetric=false",
                                     "int16 block=1024",
                                     "int16 element=int12"}) {
    formats.push_back(parse_format(spelling));
    EXPECT_EQ(to_string(formats.back()), spelling);
  }
  return formats;
}

// Stretches of ordinary values, of ties, of zeros and of any bits at all, at ordinary and extreme sizes.
std::vector<float> awkward_values(Random& random, Index count, bool is_finite) {
  const int exponent = random.coin() ? 0 : static_cast<int>(random.integer(-150, 120));
  const Index last_kind = exponent == 0 && random.coin() ? 4 : 3;
  std::vector<float> values(count);
  Index kind = 0;
  for (float& value : values) {
    if (random.integer(0, 40) == 0) kind = random.integer(0, last_kind);
    if (kind <= 1)
      value = std::ldexp(random.normal(), exponent - static_cast<int>(kind * random.integer(0, 24)));
    if (kind == 2) value = std::ldexp(static_cast<float>(random.integer(-448, 448)), exponent - 6);
    if (kind == 3) value = random.coin() ? 0.0F : -0.0F;
    if (kind == 4) value = std::bit_cast<float>(static_cast<std::uint32_t>(random.integer(0, 0xFFFFFFFF)));
    if (!std::isfinite(value) && is_finite) value = std::numeric_limits<float>::max();
    if (!is_finite && random.integer(0, count) < 2) value = random.coin() ? -INFINITY : -NAN;
  }
  return values;
}

bool same_bytes(const Tensor& a, const Tensor& b) {
  if (a.dtype() == DType::undefined) return b.dtype() == DType::undefined;
  return a.shape() == b.shape() && std::equal(a.bytes(), a.bytes() + a.byte_size(), b.bytes());
}

bool same_parts(const Encoded& a, const Encoded& b) {
  return same_bytes(a.codes, b.codes) && same_bytes(a.block_scales, b.block_scales) &&
         same_bytes(a.outer_scales, b.outer_scales) && same_bytes(a.amax, b.amax) &&
         same_bytes(a.zero_points, b.zero_points);
}

// A row's values, and then its outer scale, as bits. Arithmetic may give a NaN either sign.
std::vector<std::uint32_t> row_bits(Index columns, FunctionRef<float(float*)> fill) {
  std::vector<float> values(columns + 1, 7);
  const float scale = fill(values.data());
  EXPECT_EQ(std::exchange(values.back(), scale), 7);
  std::vector<std::uint32_t> bits;
  for (const float value : values)
    bits.push_back(std::bit_cast<std::uint32_t>(std::isnan(value) ? NAN : value));
  return bits;
}

// A random view of random values: any type, and strided or transposed.
struct Source {
  Source(Random& random, int trial) {
    const bool is_long = trial % 4 == 0;
    view.rows = random.integer(trial == 1 ? 0 : 1, is_long ? 2 : trial == 3 ? 150 : 20);
    view.columns = random.integer(trial == 2 ? 0 : 1, is_long ? 9000 : 150);
    if (trial == 1 || trial == 2) (trial == 1 ? view.rows : view.columns) = 0;
    if (trial % 3 == 2) view.columns = round_up(view.columns, 128);
    const bool is_transposed = random.coin();
    if (is_transposed) view = view.transposed();
    view.column_stride = random.integer(0, 5) == 0 ? 2 : 1;
    view.row_stride = view.columns * view.column_stride + random.integer(0, 1) * 3;
    values = awkward_values(random, view.rows * view.row_stride + 1, trial % 5 != 4);
    view.data = values.data();
    if (random.integer(0, 2) == 0) {
      view.dtype = random.coin() ? DType::bf16 : DType::f16;
      halves.resize(values.size());
      (view.dtype == DType::f16 ? encode_float16 : encode_bfloat16)(values.data(), halves.data(),
                                                                    std::ssize(values));
      view.data = halves.data();
    }
    if (is_transposed) view = view.transposed();
  }

  MatrixView view;
  std::vector<float> values;
  std::vector<std::uint16_t> halves;
};

constexpr int kTrials = 16;

TEST(Formats, EachRecordIsWhatItsNameGives) {
  for (const Format& format : named_formats()) {
    EXPECT_EQ(to_string(format), format.name);
    EXPECT_TRUE(parse_format(format.name) == format) << format.name;
  }
}

TEST(Encode, MatricesEqualTheReference) {
  Random random(1);
  ThreadPool pool(3);
  for (const Format& format : formats_to_test()) {
    for (int trial = 0; trial < kTrials; ++trial) {
      const Source source(random, trial);
      const MatrixView& view = source.view;
      EncodeSettings settings{.draw = static_cast<std::uint64_t>(trial)};
      if (trial % 3 == 0 && format.has_outer_scale() && format.scale_rule == ScaleRule::symmetric) {
        settings.multiplier = std::exp(8 * random.normal());
      }
      Encoded expected = allocate_encoded(format, view.rows, view.columns);
      reference::encode_into(view, expected, settings);
      for (const Isa isa : usable_isas()) {
        Encoded actual = allocate_encoded(format, view.rows, view.columns);
        std::fill_n(actual.codes.bytes(), actual.codes.byte_size(), std::byte{0xA5});
        encode_into(pool, view, actual, settings, isa);
        ASSERT_TRUE(same_parts(actual, expected))
            << to_string(format) << ", " << isa_name(isa) << ", " << trial;
      }
    }
  }
}

TEST(Encode, RoundedRowsEqualTheReferenceEncodedAndDecoded) {
  Random random(2);
  for (const Format& format : formats_to_test()) {
    for (int trial = 0; trial < kTrials; ++trial) {
      const Index n = random.integer(0, trial % 4 == 0 ? 9000 : 300);
      const std::vector<float> x = awkward_values(random, n, trial % 5 != 4);
      Encoded encoded = allocate_encoded(format, 1, n);
      reference::encode_into(MatrixView::dense(x.data(), 1, n), encoded);
      const auto expected =
          row_bits(encoded.columns, [&](float* y) { return reference::decode_row(encoded, 0, y); });
      for (const Isa isa : usable_isas()) {
        const auto rounded = row_bits(encoded.columns, [&](float* y) {
          if (trial % 3 == 0) std::ranges::copy(x, y);
          return round_row(format, trial % 3 == 0 ? y : x.data(), y, n, isa);
        });
        ASSERT_TRUE(rounded == expected) << to_string(format) << ", " << isa_name(isa) << ", " << trial;
      }
    }
  }
}

TEST(Encode, AnyBytesDecodeAsInTheReference) {
  Random random(3);
  for (const Format& format : formats_to_test()) {
    Encoded encoded = allocate_encoded(format, format.is_tiled ? 18 : 2, random.integer(4000, 4500));
    for (Tensor* part : {&encoded.codes, &encoded.block_scales, &encoded.outer_scales}) {
      if (part->dtype() == DType::undefined) continue;
      std::generate_n(part->bytes(), part->byte_size(),
                      [&] { return static_cast<std::byte>(random.integer(0, 255)); });
    }
    if (format.scale_rule == ScaleRule::affine) {
      std::ranges::generate(encoded.zero_points.values<std::int32_t>(),
                            [&] { return random.integer(0, 15); });
    }
    for (Index row = 0; row < encoded.rows; ++row) {
      const auto expected =
          row_bits(encoded.columns, [&](float* y) { return reference::decode_row(encoded, row, y); });
      for (const Isa isa : usable_isas()) {
        const auto actual =
            row_bits(encoded.columns, [&](float* y) { return decode_row(encoded, row, y, isa); });
        ASSERT_TRUE(actual == expected) << to_string(format) << ", " << isa_name(isa);
      }
    }
  }
}

TEST(Encode, ManyTasksAndExactTransposesEqualTheReference) {
  Random random(4);
  ThreadPool pool(3);
  const std::vector<float> x = random.normals(299 * 263);
  const MatrixView view = MatrixView::dense(x.data(), 299, 263);
  for (const char* const spelling :
       {"bf16", "fp8_e4m3", "fp8_e4m3 block=[128,128]", "nvfp4 block=[16,16]", "mxfp6_e2m3",
        "int4 block=[48,48] symmetric=false", "nvfp4 hadamard=true rounding=stochastic"}) {
    const Format format = parse_format(spelling);
    Encoded expected = allocate_encoded(format, 263, 299);
    reference::encode_into(view.transposed(), expected);
    EXPECT_TRUE(same_parts(encode(pool, format, view.transposed()), expected)) << spelling;
    const Encoded rowwise = encode(pool, format, view);
    if (transposes_exactly(format)) {
      EXPECT_TRUE(same_parts(transpose(rowwise), expected)) << spelling;
    } else {
      EXPECT_TRUE(fails_with([&] { transpose(rowwise); }, {spelling, "cannot be transposed"}));
    }
  }
}

TEST(Encode, FormatsSaidToBeExactInBf16Are) {
  Random random(5);
  for (const Format& format : formats_to_test()) {
    std::vector<float> values = random.normals(2048);
    round_row(format, values.data(), values.data(), 2048);
    const bool is_exact = std::ranges::all_of(
        values, [](float value) { return std::bit_cast<std::uint32_t>(value) << 16 == 0; });
    EXPECT_EQ(is_exact_in_bf16(format), is_exact) << to_string(format);
  }
}

}  // namespace
}  // namespace bitwright::testing
