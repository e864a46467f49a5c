// The native module, bitwright._core. It is private: the Python files beside it give users NumPy arrays,
// keyword arguments and docstrings.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bitwright/bitwright.h"
#include "string_caster.h"

namespace bitwright::python {

namespace nb = nanobind;

using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

/// For messages and names, which may quote bytes that are not UTF-8.
nb::object decoded(const char* bytes);

/// The type that NumPy or ml_dtypes calls `name`.
DType dtype_named(const std::string& name);

void bind_attention(nb::module_& module);
void bind_jobs(nb::module_& module);
void bind_quantizer(nb::module_& module);
void bind_results(nb::module_& module);
void bind_search(nb::module_& module);

}  // namespace bitwright::python
