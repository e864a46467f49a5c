#include "bitwright/quantizer.h"

#include <cxxabi.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <typeinfo>

#include "api/delayed_scale.h"
#include "api/float_arrays.h"
#include "api/quantized_tensor.h"
#include "api/shared_pool.h"
#include "base/float_mode.h"
#include "formats/options.h"
#include "formats/tiles.h"
#include "kernels/encode/encode.h"
#include "ops/strided.h"

namespace bitwright {
namespace {

std::string class_name(const Quantizer& quantizer) {
  const char* const mangled = typeid(quantizer).name();
  const std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr),
                                                    std::free);
  return name ? name.get() : mangled;
}

Format format_with_options(const std::string& spelling, Options options) {
  if (options.contains("format")) fail("the format is given twice");
  options.merge(parse_options(text("format={}", spelling)));
  return make_format(options);
}

// The one stride that steps through all the leading axes, if there is one.
std::optional<Index> row_stride_of(const Shape& shape, const Shape& strides) {
  std::optional<Index> row_stride;
  Index rows = 1;
  for (Index axis = rank_of(shape) - 2; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    if (!row_stride) row_stride = strides[axis];
    if (strides[axis] != *row_stride * rows) return std::nullopt;
    rows *= shape[axis];
  }
  return row_stride.value_or(shape.back());
}

// An array as a matrix. It is read in place, unless its leading axes do not merge.
class InputMatrix {
 public:
  explicit InputMatrix(const TensorView& x) {
    require_float_type(x.dtype, "the array to quantize");
    if (!x.strides.empty() && x.strides.size() != x.shape.size()) {
      fail("the shape {} does not go with the strides {}", to_string(x.shape), to_string(x.strides));
    }
    const MatrixSize size = size_of_copy(x.shape);
    view_ = {x.data, x.dtype, size.rows, size.columns, size.columns};
    if (x.strides.empty() || element_count(x.shape) == 0) return;
    if (const std::optional<Index> row_stride = row_stride_of(x.shape, x.strides)) {
      view_.row_stride = *row_stride;
      view_.column_stride = x.strides.back();
      return;
    }
    gathered_ = recycled_tensor(x.dtype, x.shape);
    view_.data = gathered_.bytes();
    StridedCopy(x.dtype, x.shape, {x.strides}).run(shared_pool(), x.data, gathered_.bytes());
  }

  MatrixView view(Copy copy = Copy::rowwise) const {
    return copy == Copy::rowwise ? view_ : view_.transposed();
  }

 private:
  MatrixView view_;
  Tensor gathered_;
};

void overwrite_parts(const Encoded& source, Encoded& target) {
  for (const auto part : {&Encoded::codes, &Encoded::block_scales, &Encoded::outer_scales, &Encoded::amax,
                          &Encoded::zero_points}) {
    if ((source.*part).dtype() == DType::undefined) continue;
    std::copy_n((source.*part).bytes(), (source.*part).byte_size(), (target.*part).bytes());
  }
}

Format without_seed(Format format) {
  format.seed = 0;
  return format;
}

}  // namespace

struct Quantizer::State {
  Format format;
  std::string spelling;
  std::atomic<std::uint64_t> draws = 0;  // how many tensors have been rounded stochastically
  std::optional<DelayedScale> delayed;

  bool is_stochastic() const { return format.rounding == CodeRounding::stochastic; }
};

Quantizer::Quantizer(const std::string& format, const QuantizerOptions& options)
    : rowwise(options.rowwise), columnwise(options.columnwise), state_(std::make_shared<State>()) {
  if (!rowwise && !columnwise) fail("a quantizer must make a copy: pass rowwise=True or columnwise=True");
  state_->format = format_with_options(format, options.format);
  state_->spelling = to_string(state_->format);
  if (options.delayed) state_->delayed.emplace(state_->format, *options.delayed);
}

const std::string& Quantizer::format() const {
  static const std::string none;
  return state_ ? state_->spelling : none;
}

Quantizer::State& Quantizer::require_state(const char* method) const {
  if (!state_) fail("{} has no built-in format, and does not define {}", class_name(*this), method);
  return *state_;
}

QuantizedTensor Quantizer::describe(const Shape& shape, DType dtype) {
  std::shared_ptr<Quantizer> self = weak_from_this().lock();
  if (!self && typeid(*this) != typeid(Quantizer)) {
    fail("{} must be owned by a std::shared_ptr, which its tensors share", class_name(*this));
  }
  return {.shape = shape,
          .dtype = dtype,
          .element_type = state_->format.element.name(),
          .format = state_->spelling,
          .quantizer = self ? self : std::make_shared<Quantizer>(*this)};
}

QuantizedTensor Quantizer::allocate(const Shape& shape, DType dtype) {
  if (!rowwise && !columnwise) fail("a quantizer must make a copy: set rowwise or columnwise");
  QuantizedTensor tensor = describe(shape, dtype);
  for (const Copy copy : {Copy::rowwise, Copy::columnwise}) {
    if (!(copy == Copy::rowwise ? rowwise : columnwise)) continue;
    const MatrixSize size = size_of_copy(shape, copy);
    store_copy(allocate_encoded(format_of_copy(state_->format, copy), size.rows, size.columns), copy, tensor);
  }
  return tensor;
}

void Quantizer::fill(const TensorView& x, QuantizedTensor& target) {
  const FloatScope standard_floats;
  State& state = *state_;
  const InputMatrix input(x);
  const std::uint64_t draws = state.is_stochastic() ? state.draws++ : 0;
  EncodeSettings settings;
  if (state.delayed) settings.multiplier = state.delayed->encode_scale();
  for (const Copy copy : {Copy::rowwise, Copy::columnwise}) {
    if (!has_copy(target, copy)) continue;
    Encoded encoded = read_copy(target, copy);
    encoded.format.seed = state.format.seed;
    // Where the copies can be each other's transposes, they are, whatever the rounding.
    if (copy == Copy::columnwise && target.data && state.is_stochastic() &&
        transposes_exactly(state.format)) {
      overwrite_parts(transpose(read_copy(target, Copy::rowwise)), encoded);
      continue;
    }
    settings.draw = 2 * draws + (copy == Copy::columnwise ? 1 : 0);
    encode_into(shared_pool(), input.view(copy), encoded, settings);
    if (state.delayed && !frozen) state.delayed->record(encoded.amax.values<float>()[0]);
  }
}

QuantizedTensor Quantizer::quantize(const TensorView& x) {
  require_state("quantize");
  QuantizedTensor tensor = allocate(x.shape, x.dtype);
  fill(x, tensor);
  return tensor;
}

void Quantizer::update_quantized(const TensorView& x, QuantizedTensor& target) {
  const State& state = require_state("update_quantized");
  if (x.shape != target.shape) {
    fail("cannot update a quantized tensor of shape {} from an array of shape {}; call quantize instead",
         to_string(target.shape), to_string(x.shape));
  }
  const std::string& name = format_name(target);
  if (name.empty() || without_seed(parse_format(name)) != without_seed(state.format)) {
    fail("a quantizer of {} cannot update a tensor in {}", state.spelling, name.empty() ? "no format" : name);
  }
  if (!target.data && !target.data_t) {
    fail("the quantized tensor has no data to update; make one with make_empty");
  }
  fill(x, target);
}

QuantizedTensor Quantizer::make_empty(const Shape& shape, DType dtype) {
  require_state("make_empty");
  require_float_type(dtype, "the nominal type");
  QuantizedTensor tensor = allocate(shape, dtype);
  for (std::optional<Tensor>* part :
       {&tensor.data, &tensor.scale, &tensor.amax_row, &tensor.zero_point, &tensor.data_t, &tensor.scale_t,
        &tensor.amax_col, &tensor.zero_point_t}) {
    if (*part) std::fill_n((*part)->bytes(), (*part)->byte_size(), std::byte{0});
  }
  return tensor;
}

void Quantizer::calibrate(const TensorView& x) {
  const FloatScope standard_floats;
  State& state = require_state("calibrate");
  const InputMatrix input(x);
  if (state.delayed && !frozen) state.delayed->record(amax_of(shared_pool(), input.view()));
}

Tensor Quantizer::dequantize(const QuantizedTensor& tensor) const {
  if (format_name(tensor).empty()) {
    fail("{} has no built-in format, and does not define dequantize; a product needs that or its own qgemm",
         class_name(*this));
  }
  return tensor.dequantize(DType::f32);
}

QuantizedTensor Quantizer::from_tiles(std::span<const std::byte> tiles, const Shape& shape) {
  const Format format = format_of_copy(require_state("from_tiles").format, Copy::rowwise);
  const MatrixSize size = size_of_copy(shape);
  QuantizedTensor tensor = describe(shape, DType::f32);
  store_copy(bitwright::from_tiles(format, tiles, size.rows, size.columns, matrix_count(shape)),
             Copy::rowwise, tensor);
  return tensor;
}

void Quantizer::update_scale() {
  const FloatScope standard_floats;
  if (state_ && state_->delayed) state_->delayed->end_step();
}

TensorMap Quantizer::state_dict() const {
  TensorMap state;
  if (!state_) return state;
  if (state_->is_stochastic()) {
    state["draws"] = Tensor::from<std::int64_t>({1}, {static_cast<std::int64_t>(state_->draws)});
  }
  if (state_->delayed) state_->delayed->save(state);
  return state;
}

void Quantizer::load_state_dict(const TensorMap& state) {
  const TensorMap present = state_dict();
  for (const auto& [name, value] : state) {
    if (!present.contains(name)) fail("this quantizer has no state called \"{}\"", name);
  }
  for (const auto& [name, value] : present) {
    if (!state.contains(name)) fail("the state lacks \"{}\"", name);
    if (type_of(state.at(name)) != type_of(value)) {
      fail("{} must be {}; found {}", name, to_string(type_of(value)), to_string(type_of(state.at(name))));
    }
  }
  if (!state_) return;
  if (state_->delayed) state_->delayed->load(state);
  if (state_->is_stochastic()) state_->draws = state.at("draws").values<std::int64_t>()[0];
}

}  // namespace bitwright
