#include <algorithm>

#include "api/encoded_product.h"
#include "api/float_arrays.h"
#include "api/quantized_tensor.h"
#include "api/shared_pool.h"
#include "base/error.h"
#include "base/float_mode.h"

namespace bitwright {
namespace {

// Which copies a type of GEMM multiplies.
struct GemmLayout {
  const char* name;
  const char* operands;
  Copy a;
  Copy b;
};

GemmLayout layout_of(GemmType type) {
  if (type == GemmType::fprop) return {"fprop", "x[M, K] and w[N, K]", Copy::rowwise, Copy::rowwise};
  if (type == GemmType::dgrad) return {"dgrad", "dy[M, N] and w[N, K]", Copy::rowwise, Copy::columnwise};
  return {"wgrad", "dy[M, N] and x[M, K]", Copy::columnwise, Copy::columnwise};
}

TensorType result_type(const QuantizedTensor& a, const QuantizedTensor& b, const GemmOptions& options) {
  const GemmLayout layout = layout_of(options.gemm_type);
  const MatrixSize left = size_of_copy(a.shape, layout.a);
  const MatrixSize right = size_of_copy(b.shape, layout.b);
  if (left.columns != right.columns) {
    fail("{} sums over {} values of the first operand {} but {} of the second {}; pass {}", layout.name,
         left.columns, to_string(a.shape), right.columns, to_string(b.shape), layout.operands);
  }
  TensorType type{options.out_dtype.value_or(options.out ? options.out->dtype() : a.dtype),
                  {left.rows, right.rows}};
  require_float_type(type.dtype, "the result");
  if (options.gemm_type == GemmType::fprop && !a.shape.empty()) {
    type.shape = a.shape;
    type.shape.back() = right.rows;
  }
  return type;
}

void check_accumulate(const GemmOptions& options) {
  if (options.accumulate && !options.out) fail("accumulate needs an array to add to; pass out");
}

void check_gemm_options(const GemmOptions& options, const TensorType& result) {
  check_accumulate(options);
  if (const std::optional<Tensor>& bias = options.bias) {
    if (options.gemm_type != GemmType::fprop) fail("only fprop adds a bias; pass none");
    require_float_type(bias->dtype(), "the bias");
    if (size_of_copy(bias->shape()) != MatrixSize{1, result.shape.back()}) {
      fail("the bias has shape {}; pass one of shape [{}]", to_string(bias->shape()), result.shape.back());
    }
  }
  if (const std::optional<Tensor>& out = options.out) {
    if (size_of_copy(out->shape()) != size_of_copy(result.shape)) {
      fail("out has shape {}; pass one of shape {}", to_string(out->shape()), to_string(result.shape));
    }
    if (out->dtype() != result.dtype && out->dtype() != DType::f32) {
      fail("out is {}, which cannot hold a result in {}; pass an out of that type, or no out_dtype",
           dtype_name(out->dtype()), dtype_name(result.dtype));
    }
  }
}

// A copy's dequantized values, in the format f32.
Encoded float_operand(const QuantizedTensor& tensor, Copy copy) {
  const Tensor values = decoded_copy(tensor, copy);
  const MatrixSize size = size_of_copy(tensor.shape, copy);
  const Tensor codes(DType::u8, {size.rows, size.columns * Index{sizeof(float)}}, values.bytes(),
                     std::make_shared<Tensor>(values));
  return {.format = find_format("f32"), .rows = size.rows, .columns = size.columns, .codes = codes};
}

std::pair<Encoded, Encoded> read_operands(const QuantizedTensor& a, const QuantizedTensor& b, GemmType type) {
  const GemmLayout layout = layout_of(type);
  const auto read = format_name(a).empty() || format_name(b).empty() ? float_operand : read_copy;
  Encoded left = with_context(text("{}'s first operand", layout.name), [&] { return read(a, layout.a); });
  Encoded right = with_context(text("{}'s second operand", layout.name), [&] { return read(b, layout.b); });
  if (left.format.hadamard != right.format.hadamard) {
    fail("{}'s {} operand is rotated and the other is not, so the rotation would not cancel; {}", layout.name,
         left.format.hadamard ? "first" : "second",
         type == GemmType::wgrad ? "pass the same hadamard to both quantizers"
                                 : "quantize the weight with hadamard=False");
  }
  return {std::move(left), std::move(right)};
}

// How float32 sums become a narrower result. Transformer Engine's FP8 products are rounded before `out` is
// added and, with scales by tensor, before a float32 bias is.
struct NarrowEnding {
  DType dtype;
  const float* bias;
  bool accumulate;
  bool rounds_before_bias;
  bool rounds_before_out;

  // `spare` has room for n floats.
  void finish_row(float* sums, Index n, DType out_dtype, std::byte* out, float* spare) const {
    const auto round = [&] {
      narrow_floats(dtype, sums, reinterpret_cast<std::byte*>(spare), n);
      widen_floats(dtype, reinterpret_cast<std::byte*>(spare), sums, n);
    };
    if (bias != nullptr) {
      if (rounds_before_bias) round();
      std::transform(sums, sums + n, bias, sums, std::plus());
    }
    if (accumulate) {
      if (rounds_before_out) round();
      widen_floats(out_dtype, out, spare, n);
      std::transform(sums, sums + n, spare, sums, std::plus());
    }
    if (out_dtype != dtype) round();
    narrow_floats(out_dtype, sums, out, n);
  }

  void finish(Tensor& sums, Tensor& out) const {
    const Index n = sums.shape()[1];
    shared_pool().run_ranges(sums.shape()[0], ceil_div(Index{1} << 15, n), [&](Index begin, Index end) {
      std::vector<float> spare(n);
      for (Index row = begin; row < end; ++row) {
        finish_row(sums.values<float>().data() + row * n, n, out.dtype(),
                   out.bytes() + byte_size(out.dtype(), row * n), spare.data());
      }
    });
  }
};

NarrowEnding narrow_ending(const Format& format, DType dtype, const float* bias, const GemmOptions& options) {
  const bool is_fp8 = format.element.is_float() && format.element.bits == 8;
  const bool has_float_bias = options.bias && options.bias->dtype() == DType::f32;
  return {dtype, bias, options.accumulate, is_fp8 && !format.has_blocks() && has_float_bias, is_fp8};
}

Tensor builtin_qgemm(const QuantizedTensor& a, const QuantizedTensor& b, const GemmOptions& options) {
  const FloatScope standard_floats;
  const TensorType type = result_type(a, b, options);
  check_gemm_options(options, type);
  const auto [left, right] = read_operands(a, b, options.gemm_type);
  Tensor out = options.out ? *options.out : recycled_tensor(type.dtype, type.shape);
  if (out.size() == 0) return out;
  // A copy, since the bias may lie within `out`.
  const Tensor widened_bias = options.bias ? converted_floats(*options.bias, DType::f32).clone() : Tensor();
  const float* const bias = options.bias ? widened_bias.values<float>().data() : nullptr;
  const Index stride = right.rows;
  if (type.dtype == DType::f32) {
    multiply_encoded(left, right, options.use_split_accumulator,
                     {.bias = bias,
                      .residual = {options.accumulate ? out.bytes() : nullptr, stride},
                      .output = {out.bytes(), stride}});
    return out;
  }
  Tensor sums = recycled_tensor(DType::f32, {left.rows, right.rows});
  multiply_encoded(left, right, options.use_split_accumulator, {.output = {sums.bytes(), stride}});
  narrow_ending(left.format, type.dtype, bias, options).finish(sums, out);
  return out;
}

}  // namespace

Tensor Quantizer::qgemm(const QuantizedTensor& a, const QuantizedTensor& b,
                        const GemmOptions& options) const {
  return builtin_qgemm(a, b, options);
}

Tensor qgemm(const QuantizedTensor& a, const QuantizedTensor& b, const GemmOptions& options) {
  check_accumulate(options);
  const std::shared_ptr<Quantizer>& quantizer = a.quantizer ? a.quantizer : b.quantizer;
  return quantizer ? quantizer->qgemm(a, b, options) : builtin_qgemm(a, b, options);
}

}  // namespace bitwright
