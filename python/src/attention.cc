#include <nanobind/stl/pair.h>

#include "bindings.h"

namespace bitwright::python {

void bind_attention(nb::module_& module) {
  nb::enum_<AttentionLayout>(module, "AttentionLayout")
      .value("heads", AttentionLayout::heads)
      .value("merged", AttentionLayout::merged)
      .value("split", AttentionLayout::split);
  nb::class_<AttentionOptions>(module, "AttentionOptions")
      .def(nb::init<std::optional<TensorView>, std::optional<float>, bool, AttentionLayout>(),
           nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg());
  module.def(
      "attention",
      [](const TensorView& q, const TensorView& k, const TensorView& v, const AttentionOptions& options) {
        return attention(q, k, v, options);
      },
      ReleaseGil());
  module.def("attention_support", [](const TensorView& q, const TensorView& k, const TensorView& v,
                                     const AttentionOptions& options) {
    const AttentionSupport support = attention.supported(q, k, v, options);
    return std::pair(support.ok, support.reason);
  });
}

}  // namespace bitwright::python
