// A search's budgets, and its refusal.
#include <nanobind/stl/function.h>

#include "bindings.h"

namespace bitwright::python {
namespace {

using Score = decltype(Budget::function);

void make_budget(Budget* self, std::string metric, double value, const std::optional<Score>& function) {
  new (self) Budget{std::move(metric), value, function.value_or(nullptr)};
}

/// Its arguments are the message, the verdicts and the layers. The package turns it into its own exception.
void translate_refusal(const std::exception_ptr& exception, void* type) {
  try {
    std::rethrow_exception(exception);
  } catch (const BudgetNotMet& refusal) {
    nb::list layers;
    for (const std::string& layer : refusal.layers()) layers.append(decoded(layer.c_str()));
    const nb::tuple arguments = nb::make_tuple(decoded(refusal.what()), std::vector(refusal.best()), layers);
    PyErr_SetObject(static_cast<PyObject*>(type), arguments.ptr());
  }
}

}  // namespace

void bind_search(nb::module_& module) {
  const nb::object refusal = nb::steal(PyErr_NewException("bitwright._core.BudgetNotMet", nullptr, nullptr));
  module.attr("BudgetNotMet") = refusal;
  nb::register_exception_translator(translate_refusal, refusal.ptr());

  nb::class_<Budget>(module, "Budget").def("__init__", make_budget);
}

}  // namespace bitwright::python
