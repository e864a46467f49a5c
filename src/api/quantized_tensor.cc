#include "api/quantized_tensor.h"

#include <algorithm>
#include <utility>

#include "api/float_arrays.h"
#include "api/shared_pool.h"
#include "base/error.h"
#include "base/float_mode.h"
#include "formats/steps.h"
#include "formats/tiles.h"
#include "kernels/encode/encode.h"
#include "ops/strided.h"

namespace bitwright {
namespace {

// One copy's fields.
struct CopyFields {
  using Field = std::optional<Tensor> QuantizedTensor::*;

  const char* name;
  Field data;
  Field scale;
  Field amax;
  Field zero_point;
};

CopyFields fields_of(Copy copy) {
  using Q = QuantizedTensor;
  if (copy == Copy::rowwise) return {"rowwise", &Q::data, &Q::scale, &Q::amax_row, &Q::zero_point};
  return {"columnwise", &Q::data_t, &Q::scale_t, &Q::amax_col, &Q::zero_point_t};
}

Copy other_copy(Copy copy) { return copy == Copy::rowwise ? Copy::columnwise : Copy::rowwise; }

void drop_copy(QuantizedTensor& tensor, Copy copy) { store_copy({}, copy, tensor); }

[[noreturn]] void fail_for_missing_copy(const QuantizedTensor& tensor, Copy copy) {
  if (!has_copy(tensor, other_copy(copy))) {
    fail("the quantized tensor has no data; after prepare_for_saving, call restore_from_saved");
  }
  const std::string& format = format_name(tensor);
  fail("the {0} copy is missing, and in {1} the {2} one does not give it exactly; quantize with {0}=True",
       fields_of(copy).name, format.empty() ? "a format of your own" : format,
       fields_of(other_copy(copy)).name);
}

Tensor two_level_outer_scales(const Format& format, const Tensor& amax) {
  Tensor scales = amax.clone();
  for (float& value : scales.values<float>()) value = choose_outer_scale(format, {0, value}, {}).scale;
  return scales;
}

Encoded stored_copy(const QuantizedTensor& tensor, const Format& format, Copy copy) {
  const CopyFields fields = fields_of(copy);
  const MatrixSize size = size_of_copy(tensor.shape, copy);
  Encoded encoded{.format = format_of_copy(format, copy), .rows = size.rows};
  encoded.columns = encoded_columns(encoded.format, size.columns);
  encoded.codes = *(tensor.*fields.data);
  (format.has_blocks() ? encoded.block_scales : encoded.outer_scales) =
      (tensor.*fields.scale).value_or(Tensor());
  encoded.amax = (tensor.*fields.amax).value_or(Tensor());
  encoded.zero_points = (tensor.*fields.zero_point).value_or(Tensor());
  with_context(text("the {} copy", fields.name), [&] {
    if (is_two_level(format)) {
      if (!(tensor.*fields.amax)) fail("{} needs its global amax", format.name);
      encoded.outer_scales = two_level_outer_scales(format, encoded.amax);
    }
    check_layout(encoded);
  });
  return encoded;
}

Tensor transposed_floats(const Tensor& matrix) {
  Tensor result = recycled_tensor(DType::f32, {matrix.shape()[1], matrix.shape()[0]});
  StridedCopy::transposing(DType::f32, matrix.shape(), {1, 0})
      .run(shared_pool(), matrix.bytes(), result.bytes());
  return result;
}

// The first `columns` of each row: a rotation's padding is cut off.
Tensor decoded_matrix(const Encoded& encoded, Index columns) {
  Tensor padded = recycled_tensor(DType::f32, {encoded.rows, encoded.columns});
  float* const values = padded.values<float>().data();
  decode(shared_pool(), encoded, values);
  if (encoded.format.hadamard) unrotate_row(values, padded.size());  // each row is whole runs of 16
  if (columns == encoded.columns) return padded;
  Tensor matrix = recycled_tensor(DType::f32, {encoded.rows, columns});
  StridedCopy(DType::f32, matrix.shape(), {{encoded.columns, 1}}).run(shared_pool(), values, matrix.bytes());
  return matrix;
}

// The quantizer sees every copy as a rowwise one.
Tensor dequantized_by_quantizer(const QuantizedTensor& tensor, Copy copy) {
  if (!tensor.quantizer) fail("the quantized tensor has neither a format nor a quantizer");
  if (!has_copy(tensor, copy)) fail_for_missing_copy(tensor, copy);
  const MatrixSize size = size_of_copy(tensor.shape, copy);
  QuantizedTensor alone = tensor;
  if (copy == Copy::columnwise) {
    alone.shape = {size.rows, size.columns};
    alone.data = tensor.data_t;
    alone.scale = tensor.scale_t;
    alone.amax_row = tensor.amax_col;
    alone.zero_point = tensor.zero_point_t;
  }
  drop_copy(alone, Copy::columnwise);
  const Tensor values = tensor.quantizer->dequantize(alone);
  require_float_type(values.dtype(), "what dequantize returns");
  return converted_floats(values, DType::f32).reshaped({size.rows, size.columns});
}

}  // namespace

MatrixSize size_of_copy(const Shape& shape, Copy copy) {
  if (shape.empty()) return {1, 1};
  const Index rows = element_count(shape, 0, rank_of(shape) - 1);
  const Index columns = element_count(shape, rank_of(shape) - 1, rank_of(shape));
  return copy == Copy::rowwise ? MatrixSize{rows, columns} : MatrixSize{columns, rows};
}

Format format_of_copy(Format format, Copy copy) {
  if (copy == Copy::rowwise) format.hadamard = false;
  return format;
}

const std::string& format_name(const QuantizedTensor& tensor) {
  return tensor.format.empty() && tensor.quantizer ? tensor.quantizer->format() : tensor.format;
}

Encoded read_copy(const QuantizedTensor& tensor, Copy copy) {
  if (format_name(tensor).empty()) fail("the quantized tensor has no built-in format");
  const Format format = parse_format(format_name(tensor));
  if (has_copy(tensor, copy)) return stored_copy(tensor, format, copy);
  if (!has_copy(tensor, other_copy(copy)) || !transposes_exactly(format)) fail_for_missing_copy(tensor, copy);
  return transpose(stored_copy(tensor, format, other_copy(copy)));
}

void store_copy(const Encoded& encoded, Copy copy, QuantizedTensor& tensor) {
  const auto if_present = [](const Tensor& part) {
    return part.dtype() == DType::undefined ? std::nullopt : std::optional(part);
  };
  const CopyFields fields = fields_of(copy);
  tensor.*fields.data = if_present(encoded.codes);
  tensor.*fields.scale =
      if_present(encoded.format.has_blocks() ? encoded.block_scales : encoded.outer_scales);
  tensor.*fields.amax = if_present(encoded.amax);
  tensor.*fields.zero_point = if_present(encoded.zero_points);
}

Tensor decoded_copy(const QuantizedTensor& tensor, Copy copy) {
  if (format_name(tensor).empty()) return dequantized_by_quantizer(tensor, copy);
  return decoded_matrix(read_copy(tensor, copy), size_of_copy(tensor.shape, copy).columns);
}

Tensor QuantizedTensor::dequantize(std::optional<DType> out_dtype, std::optional<bool> columnwise) const {
  const FloatScope standard_floats;
  require_float_type(out_dtype.value_or(dtype), "the dequantized type");
  const Tensor values = columnwise.value_or(!data) ? transposed_floats(decoded_copy(*this, Copy::columnwise))
                                                   : decoded_copy(*this, Copy::rowwise);
  return converted_floats(values, out_dtype.value_or(dtype)).reshaped(shape);
}

void QuantizedTensor::update_usage(bool rowwise, bool columnwise) {
  if (!rowwise && !columnwise) fail("a quantized tensor needs a copy: pass rowwise=True or columnwise=True");
  for (const Copy copy : {Copy::rowwise, Copy::columnwise}) {
    if (has_copy(*this, copy) || !(copy == Copy::rowwise ? rowwise : columnwise)) continue;
    if (format_name(*this).empty()) fail_for_missing_copy(*this, copy);
    store_copy(read_copy(*this, copy), copy, *this);
  }
  if (!rowwise) drop_copy(*this, Copy::rowwise);
  if (!columnwise) drop_copy(*this, Copy::columnwise);
}

std::vector<std::optional<Tensor>> QuantizedTensor::prepare_for_saving() {
  return {std::exchange(data, {}), std::exchange(data_t, {}), std::exchange(scale, {}),
          std::exchange(scale_t, {})};
}

std::vector<std::optional<Tensor>> QuantizedTensor::restore_from_saved(
    std::vector<std::optional<Tensor>> saved) {
  if (saved.size() < 4) fail("expected data, data_t, scale and scale_t; found {} entries", saved.size());
  data = saved[0];
  data_t = saved[1];
  scale = saved[2];
  scale_t = saved[3];
  saved.erase(saved.begin(), saved.begin() + 4);
  return saved;
}

Tensor QuantizedTensor::to_tiles() const {
  return bitwright::to_tiles(read_copy(*this, Copy::rowwise), matrix_count(shape));
}

}  // namespace bitwright
