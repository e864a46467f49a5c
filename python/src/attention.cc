#include <nanobind/stl/pair.h>

#include "bindings.h"

namespace bitwright::python {

void bind_attention(nb::module_& module) {
  nb::enum_<AttentionLayout>(module, "AttentionLayout")
      .value("heads", AttentionLayout::heads)
      .value("merged", AttentionLayout::merged)
      .value("split", AttentionLayout::split);
  nb::class_<AttentionSettings>(module, "AttentionSettings")
      .def(nb::init<std::optional<TensorView>, std::optional<float>, bool, AttentionLayout>(),
           nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg());
  module.def(
      "attention",
      [](const TensorView& q, const TensorView& k, const TensorView& v, const AttentionSettings& settings) {
        return attention(q, k, v, settings);
      },
      ReleaseGil());
  module.def("attention_support", [](const TensorView& q, const TensorView& k, const TensorView& v,
                                     const AttentionSettings& settings) {
    const Support support = attention.supported(q, k, v, settings);
    return std::pair(support.ok, support.reason);
  });
}

}  // namespace bitwright::python
