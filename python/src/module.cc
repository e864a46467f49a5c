#include <nanobind/ndarray.h>

#include <cstring>

#include "bindings.h"
#include "bitwright/detail/arguments.h"

namespace bitwright::python {
namespace {

using Bytes = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void translate_error(const std::exception_ptr& exception, void* type) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    PyErr_SetObject(static_cast<PyObject*>(type), decoded(error.what()).ptr());
  }
}

void view_bytes(Tensor* self, const std::string& dtype, Shape shape, const Bytes& bytes) {
  Tensor view(dtype_named(dtype), std::move(shape), bytes.data(), std::make_shared<Bytes>(bytes));
  if (view.byte_size() != bytes.size()) throw Error("the array's bytes do not fill its shape");
  new (self) Tensor(std::move(view));
}

nb::ndarray<nb::numpy, std::uint8_t> bytes_of(Tensor& tensor) {
  return {tensor.bytes(), {tensor.byte_size()}};
}

/// NumPy cannot import bfloat16 or float8 through DLPack. So the elements go to it as unsigned integers of
/// the same width, along with DLPack's code for their type.
template <class... Access>
nb::tuple import_dlpack(const nb::ndarray<nb::device::cpu, Access...>& array) {
  const nb::dlpack::dtype found = array.dtype();
  if (found.lanes != 1 || found.bits % 8 != 0) throw Error("packed DLPack arrays are not supported");
  nb::dlpack::dtype carrier = found;
  if (found.bits <= 64) carrier.code = static_cast<std::uint8_t>(nb::dlpack::dtype_code::UInt);
  const std::vector<std::size_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  const nb::ndarray<nb::numpy, Access...> view(array.data(), shape.size(), shape.data(), nb::cast(array),
                                               array.stride_ptr(), carrier);
  return nb::make_tuple(view, found.code);
}

std::vector<nb::object> sizes_of(const ValueInfo& info) {
  std::vector<nb::object> sizes;
  for (const Dimension& axis : info.shape.value_or(std::vector<Dimension>{})) {
    const nb::object name = axis.name.empty() ? nb::none() : nb::cast(axis.name);
    sizes.push_back(axis.size ? nb::cast(*axis.size) : name);
  }
  return sizes;
}

/// In bytes, for a view of a decoder's cache. Any other tensor is dense.
std::optional<Shape> cache_strides(const Tensor& tensor) {
  if (!detail::is_cache_view(tensor)) return std::nullopt;
  Shape strides = detail::strides_in_place(tensor);
  for (std::int64_t& stride : strides) stride *= dtype_bits(tensor.dtype()) / 8;
  return strides;
}

/// Python's buffer protocol. A cache's memory is shared with its past and its future, so it is read-only.
int export_elements(PyObject* self, Py_buffer* buffer, int flags) {
  const Tensor& tensor = *nb::inst_ptr<Tensor>(self);
  const std::optional<Shape> strides = cache_strides(tensor);
  const auto length =
      strides ? tensor.shape()[0] * (*strides)[0] : static_cast<Py_ssize_t>(tensor.byte_size());
  return PyBuffer_FillInfo(buffer, self, const_cast<std::byte*>(detail::elements_in_place(tensor)), length,
                           strides ? 1 : 0, flags);
}

void bind_tensor(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_elements)}, {}};
  nb::class_<Tensor>(module, "Tensor", nb::type_slots(slots))
      .def("__init__", view_bytes)
      .def_prop_ro("dtype", [](const Tensor& tensor) { return std::string(dtype_name(tensor.dtype())); })
      .def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("strides", cache_strides)
      .def_prop_ro("bytes", bytes_of, nb::rv_policy::reference_internal);
  nb::class_<ValueInfo>(module, "ValueInfo")
      .def_ro("name", &ValueInfo::name)
      .def_prop_ro("dtype", [](const ValueInfo& info) { return std::string(dtype_name(info.dtype)); })
      .def_prop_ro("shape", sizes_of);
  module.def("import_dlpack", import_dlpack<nb::ro>);
  module.def("import_writable_dlpack", import_dlpack<>);
}

void open_session(Session* self, const std::filesystem::path& model, int threads, const std::string& plan,
                  std::uint64_t memory_limit, bool load) {
  new (self) Session(model, {.threads = threads, .plan = plan, .memory_limit = memory_limit, .load = load});
}

void bind_session(nb::module_& module) {
  module.def("parse_memory_size", [](const std::string& size) { return detail::parse_memory_size(size); });
  nb::class_<Session>(module, "Session")
      .def("__init__", open_session, ReleaseGil())
      .def("get_inputs", &Session::get_inputs, nb::rv_policy::copy)
      .def("get_outputs", &Session::get_outputs, nb::rv_policy::copy)
      .def("threads", &Session::threads)
      .def("warnings", &Session::warnings)
      .def("unload", &Session::unload, ReleaseGil())
      .def("load", &Session::load, ReleaseGil())
      .def("is_loaded", &Session::is_loaded)
      .def("memory_stats", &Session::memory_stats)
      .def("set_plan", &Session::set_plan, ReleaseGil())
      .def("plan_summary", &Session::plan_summary)
      .def("run", &Session::run, ReleaseGil());
  module.def("instruction_set", instruction_set);
  module.def("version", version);
}

}  // namespace

nb::object decoded(const char* bytes) {
  return nb::steal(PyUnicode_DecodeUTF8(bytes, std::strlen(bytes), "backslashreplace"));
}

DType dtype_named(const std::string& name) {
  for (int code = 0; code <= static_cast<int>(DType::i2); ++code) {
    const auto dtype = static_cast<DType>(code);
    if (dtype_name(dtype) == name && dtype_bits(dtype) > 0) return dtype;
  }
  throw Error("arrays of type " + name + " are not supported");
}

NB_MODULE(_core, module) {
  const nb::object error = nb::steal(PyErr_NewExceptionWithDoc(
      "bitwright.Error",
      "Bad input or a failed operation. The message names the file or node, and the cause.",
      PyExc_RuntimeError, nullptr));
  module.attr("Error") = error;
  nb::register_exception_translator(translate_error, error.ptr());
  bind_tensor(module);
  bind_session(module);
  bind_results(module);
  bind_search(module);
  bind_jobs(module);
  bind_quantizer(module);
  bind_attention(module);
}

}  // namespace bitwright::python
