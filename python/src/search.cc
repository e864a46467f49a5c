// A search's budgets, findings and refusal.
#include <nanobind/stl/function.h>

#include <cstring>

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
    const auto decoded = [](const char* bytes) {
      return nb::steal(PyUnicode_DecodeUTF8(bytes, std::strlen(bytes), "backslashreplace"));
    };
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
  nb::class_<Verdict>(module, "Verdict")
      .def_ro("metric", &Verdict::metric)
      .def_ro("output", &Verdict::output)
      .def_ro("budget", &Verdict::budget)
      .def_ro("value", &Verdict::value)
      .def_ro("low", &Verdict::low)
      .def_ro("high", &Verdict::high)
      .def_ro("met", &Verdict::met)
      .def_ro("certain", &Verdict::certain);
  nb::class_<PlanPoint>(module, "PlanPoint")
      .def_ro("name", &PlanPoint::name)
      .def_ro("cost", &PlanPoint::cost)
      .def_ro("values", &PlanPoint::values)
      .def_ro("samples", &PlanPoint::samples)
      .def_ro("meets", &PlanPoint::meets)
      .def_ro("chosen", &PlanPoint::chosen);
  nb::class_<FormatEffect>(module, "FormatEffect")
      .def_ro("format", &FormatEffect::format)
      .def_ro("cost", &FormatEffect::cost)
      .def_ro("layer_sqnr", &FormatEffect::layer_sqnr)
      .def_ro("sqnr", &FormatEffect::sqnr)
      .def_ro("share", &FormatEffect::share)
      .def_ro("measured", &FormatEffect::measured);
  nb::class_<LayerSensitivity>(module, "LayerSensitivity")
      .def_ro("name", &LayerSensitivity::name)
      .def_ro("pattern", &LayerSensitivity::pattern)
      .def_ro("formats", &LayerSensitivity::formats)
      .def_ro("chosen", &LayerSensitivity::chosen)
      .def_ro("bytes", &LayerSensitivity::bytes)
      .def_ro("seconds", &LayerSensitivity::seconds);
  nb::class_<SearchReport>(module, "SearchReport")
      .def_ro("target", &SearchReport::target)
      .def_ro("minimize", &SearchReport::minimize)
      .def_ro("cost_unit", &SearchReport::cost_unit)
      .def_ro("cost", &SearchReport::cost)
      .def_ro("float_cost", &SearchReport::float_cost)
      .def_ro("timed_shapes", &SearchReport::timed_shapes)
      .def_ro("verdicts", &SearchReport::verdicts)
      .def_ro("selection_samples", &SearchReport::selection_samples)
      .def_ro("attempts", &SearchReport::attempts)
      .def_ro("curve", &SearchReport::curve)
      .def_ro("layers", &SearchReport::layers)
      .def_ro("plan", &SearchReport::plan);
}

}  // namespace bitwright::python
