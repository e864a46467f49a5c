#pragma once

#include "graph/graph.h"

namespace bitwright {

/// The version of the files that we write, and its key in their metadata. Import refuses a later one.
inline constexpr int kFormatVersion = 1;
inline constexpr const char* kFormatVersionKey = "bitwright.format_version";

/// Brings a model from the form that its exporter chose to the one that graph/graph.h describes, or throws.
/// Afterwards `model.opsets[""]` is the opset to write: the source's, and at least 21. It reads no large
/// weight.
void import_model(Model& model);

/// Sets the opsets and the IR version to those that the model's nodes need. Import ends with this.
void set_versions(Model& model);

/// The operators that import replaces with others, by their qualified names, sorted.
std::vector<std::string> rewritten_ops();

/// The last step before writing. Import widens half-precision weights, and this stores each large float32
/// constant that float16 or bfloat16 holds exactly in that type, with a Cast. It loads them one at a time.
void narrow_exact_constants(Graph& graph);

/// Why import had to leave `node` as the file has it, so that it cannot run. Empty for any other node.
std::string import_refusal(const Node& node);

/// Whether `node` calls one of our own functions (docs/file-format.md), which have their own kernels.
/// Import leaves these calls in place, and inlines every other function.
bool is_layer_call(const Node& node);

/// In the metadata of a Trilu that is an attention's causal mask, of shape [queries, keys].
inline constexpr const char* kCausalMaskKey = "bitwright.causal_mask";

/// In the metadata of a MatMul by quantized weights whose input is to be rounded to bytes as it runs, as
/// MatMulNBits asks at accuracy level 4.
inline constexpr const char* kActivationsKey = "bitwright.activations";

}  // namespace bitwright
