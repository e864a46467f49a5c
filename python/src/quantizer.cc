// Python's Quantizer and QuantizedTensor are classes of its own, so that users can subclass, copy and pickle
// them. They call these for the built-in formats.
#include <nanobind/ndarray.h>
#include <nanobind/stl/variant.h>

#include <array>

#include "bindings.h"

namespace bitwright::python {
namespace {

using StridedArray = nb::ndarray<nb::ro, nb::device::cpu>;

/// The array's elements are unsigned integers as wide as `dtype`. The Python object keeps the array alive.
void make_view(TensorView* self, const std::string& dtype, const StridedArray& array) {
  const Shape shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  const Shape strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
  new (self) TensorView(dtype_named(dtype), shape, array.data(), strides);
}

std::optional<DType> dtype_if_named(const std::optional<std::string>& name) {
  return name ? std::optional(dtype_named(*name)) : std::nullopt;
}

void make_quantizer(Quantizer* self, const std::string& format,
                    const std::map<std::string, FormatOption>& options,
                    const std::optional<DelayedScaling>& delayed) {
  new (self) Quantizer(format, {.format = options, .delayed = delayed});
}

/// A copy shares the quantizer's state, and leaves its flags alone for other threads.
Quantizer with_flags(const Quantizer& quantizer, bool rowwise, bool columnwise, bool frozen) {
  Quantizer copy = quantizer;
  copy.rowwise = rowwise;
  copy.columnwise = columnwise;
  copy.frozen = frozen;
  return copy;
}

Tensor multiply_quantized(const QuantizedTensor& a, const QuantizedTensor& b, GemmType gemm_type,
                          const std::optional<Tensor>& bias, const std::optional<Tensor>& out,
                          bool accumulate, const std::optional<std::string>& out_dtype,
                          bool use_split_accumulator) {
  return qgemm(a, b, {gemm_type, bias, out, accumulate, dtype_if_named(out_dtype), use_split_accumulator});
}

using Parts = std::vector<std::optional<Tensor>>;

/// In the order of PARTS in _quantized_tensor.py.
constexpr std::array kParts = {&QuantizedTensor::data,     &QuantizedTensor::scale,
                               &QuantizedTensor::amax_row, &QuantizedTensor::zero_point,
                               &QuantizedTensor::data_t,   &QuantizedTensor::scale_t,
                               &QuantizedTensor::amax_col, &QuantizedTensor::zero_point_t};

void make_quantized_tensor(QuantizedTensor* self, const Parts& parts, const Shape& shape,
                           const std::string& dtype, const std::string& format) {
  QuantizedTensor tensor{.shape = shape, .dtype = dtype_named(dtype), .format = format};
  for (std::size_t i = 0; i < kParts.size(); ++i) tensor.*kParts[i] = parts.at(i);
  new (self) QuantizedTensor(std::move(tensor));
}

Parts parts_of(const QuantizedTensor& tensor) {
  Parts parts;
  for (const auto part : kParts) parts.push_back(tensor.*part);
  return parts;
}

void bind_quantized_tensor(nb::module_& module) {
  using Q = QuantizedTensor;
  nb::class_<Q>(module, "QuantizedTensor")
      .def("__init__", make_quantized_tensor)
      .def("parts", parts_of)
      .def_ro("shape", &Q::shape)
      .def_prop_ro("dtype", [](const Q& tensor) { return std::string(dtype_name(tensor.dtype)); })
      .def_ro("element_type", &Q::element_type)
      .def_ro("format", &Q::format)
      .def(
          "dequantize",
          [](const Q& tensor, const std::string& dtype, bool columnwise) {
            return tensor.dequantize(dtype_named(dtype), columnwise);
          },
          ReleaseGil())
      .def("update_usage", &Q::update_usage, ReleaseGil())
      .def("to_tiles", &Q::to_tiles, ReleaseGil());
}

void bind_builtin_quantizer(nb::module_& module) {
  nb::enum_<AmaxRule>(module, "AmaxRule")
      .value("max", AmaxRule::max)
      .value("most_recent", AmaxRule::most_recent);
  nb::class_<DelayedScaling>(module, "DelayedScaling").def(nb::init<int, AmaxRule, int>());
  nb::class_<Quantizer>(module, "Quantizer")
      .def("__init__", make_quantizer, nb::arg(), nb::arg(), nb::arg().none())
      .def("with_flags", with_flags)
      .def("format", &Quantizer::format)
      .def("quantize", &Quantizer::quantize, ReleaseGil())
      .def("update_quantized", &Quantizer::update_quantized, ReleaseGil())
      .def("calibrate", &Quantizer::calibrate, ReleaseGil())
      .def(
          "make_empty",
          [](Quantizer& quantizer, const Shape& shape, const std::string& dtype) {
            return quantizer.make_empty(shape, dtype_named(dtype));
          },
          ReleaseGil())
      .def(
          "from_tiles",
          [](Quantizer& quantizer, const Tensor& tiles, const Shape& shape) {
            return quantizer.from_tiles({tiles.bytes(), tiles.byte_size()}, shape);
          },
          ReleaseGil())
      .def("update_scale", &Quantizer::update_scale)
      .def("state_dict", &Quantizer::state_dict)
      .def("load_state_dict", &Quantizer::load_state_dict);
}

}  // namespace

void bind_quantizer(nb::module_& module) {
  // A model's gradients are our tensors, and PyTorch may still hold them when the interpreter exits.
  nb::set_leak_warnings(false);
  nb::class_<TensorView>(module, "TensorView").def("__init__", make_view, nb::keep_alive<1, 3>());
  bind_quantized_tensor(module);
  bind_builtin_quantizer(module);
  nb::enum_<GemmType>(module, "GemmType")
      .value("fprop", GemmType::fprop)
      .value("dgrad", GemmType::dgrad)
      .value("wgrad", GemmType::wgrad);
  module.def("qgemm", multiply_quantized, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
             nb::arg(), nb::arg().none(), nb::arg(), ReleaseGil());
  module.def("set_threads", set_threads);
  module.def("get_threads", get_threads);
}

}  // namespace bitwright::python
