// What Python cannot reach: ownership, subclasses, and the choice of kernel. The arithmetic is tested from
// Python.
#include "bitwright/quantizer.h"

#include <gmock/gmock.h>

#include "api/encoded_product.h"
#include "api/quantized_tensor.h"
#include "support.h"

namespace bitwright::testing {
namespace {

std::vector<float> floats_in(const Tensor& tensor) {
  return {tensor.values<float>().begin(), tensor.values<float>().end()};
}

// Keeps the values as they are, in no built-in format.
struct Keeper : Quantizer {
  QuantizedTensor quantize(const TensorView& x) override {
    const QuantizedTensor floats = Quantizer("f32").quantize(x);
    return {.data = floats.data, .data_t = floats.data_t, .shape = x.shape, .quantizer = shared_from_this()};
  }
};

struct DequantizingKeeper : Keeper {
  Tensor dequantize(const QuantizedTensor& tensor) const override {
    return Tensor::copy_of(DType::f32, tensor.shape, {tensor.data->bytes(), tensor.data->byte_size()});
  }
};

struct TypeReporter : Quantizer {
  TypeReporter() : Quantizer("mxfp4") {}
  Tensor qgemm(const QuantizedTensor& /*a*/, const QuantizedTensor& /*b*/,
               const GemmOptions& options) const override {
    return Tensor::from<float>({1}, {static_cast<float>(options.gemm_type)});
  }
};

Tensor small_matrix() { return Tensor::from<float>({2, 3}, {1, 2, 3, 4, -6, 0}); }

TEST(Quantizer, ATensorOutlivesItsQuantizerAndCanBeUpdatedSavedAndMultiplied) {
  QuantizedTensor x = Quantizer("mxfp4", {.format = {{"scale_rule", "ceil"}}}).make_empty({2, 3});
  x.quantizer->update_quantized(small_matrix(), x);
  auto saved = x.prepare_for_saving();
  EXPECT_TRUE(fails_with([&] { x.dequantize(); }, {"restore_from_saved"}));
  saved.emplace_back();
  EXPECT_EQ(x.restore_from_saved(saved).size(), 1U);
  EXPECT_EQ(floats_in(x.dequantize()), floats_in(small_matrix()));
  const Tensor out = Tensor::from<float>({2, 2}, {1, 1, 1, 1});
  qgemm(x, x, {.bias = Tensor::from<float>({2}, {10, 20}), .out = out, .accumulate = true});
  EXPECT_THAT(floats_in(out), ::testing::ElementsAre(25, 13, 3, 73));
  EXPECT_TRUE(fails_with([&] { qgemm(x, x, {.accumulate = true}); }, {"pass out"}));
  x.update_usage(true, false);
  EXPECT_TRUE(fails_with([&] { x.update_usage(true, true); }, {"columnwise=True"}));
}

TEST(Quantizer, ASubclassNeedsDequantizeOrQgemm) {
  const QuantizedTensor x = std::make_shared<DequantizingKeeper>()->quantize(small_matrix());
  EXPECT_THAT(floats_in(qgemm(x, x)), ::testing::ElementsAre(14, -8, -8, 52));
  EXPECT_THAT(floats_in(qgemm(x, x, {.gemm_type = GemmType::wgrad})),
              ::testing::ElementsAre(17, -22, 3, -22, 40, 6, 3, 6, 9));
  const QuantizedTensor bare = std::make_shared<Keeper>()->quantize(small_matrix());
  EXPECT_TRUE(fails_with([&] { qgemm(bare, bare); }, {"Keeper", "dequantize", "qgemm"}));
  EXPECT_TRUE(fails_with([&] { bare.quantizer->make_empty({1}); }, {"Keeper", "make_empty"}));
}

TEST(Quantizer, TheFirstOperandsQuantizerMultiplies) {
  const QuantizedTensor own = std::make_shared<TypeReporter>()->quantize(small_matrix());
  const QuantizedTensor plain = Quantizer("mxfp4").quantize(small_matrix());
  EXPECT_THAT(floats_in(qgemm(own, plain, {.gemm_type = GemmType::wgrad})), ::testing::ElementsAre(2));
  EXPECT_EQ(qgemm(plain, own).shape(), (Shape{2, 2}));
  EXPECT_TRUE(fails_with([] { TypeReporter().quantize(small_matrix()); }, {"TypeReporter", "shared_ptr"}));
}

TEST(Quantizer, TinyBlocksKeepAProductOffTheBf16Kernel) {
  const auto suits = [](const std::string& format, float last_block) {
    std::vector<float> values(128, 1);
    std::fill(values.end() - 32, values.end(), last_block);
    const QuantizedTensor tensor = Quantizer(format).quantize(Tensor::from({2, 64}, values));
    return suits_bf16_kernel(read_copy(tensor, Copy::rowwise));
  };
  for (const char* format :
       {"bf16", "mxfp8_e5m2", "mxfp4", "mxint8", "bfloat8_b", "fp8_e4m3 block=32 scale=pow2"}) {
    EXPECT_TRUE(suits(format, 0)) << format;
    EXPECT_TRUE(suits(format, 0x1p-56F)) << format;
    EXPECT_FALSE(suits(format, 0x1p-57F)) << format;
  }
  EXPECT_FALSE(suits("fp8_e4m3 block=32", 1));
}

}  // namespace
}  // namespace bitwright::testing
