// Calls of the functions in the domain "bitwright" (docs/file-format.md): what they mean, which their writer
// shares, and the steps that they become. Their bodies are for other runtimes, and are never run here.
#pragma once

#include "formats/arithmetic.h"
#include "formats/format.h"
#include "runtime/lower/passes.h"

namespace bitwright {

/// The inputs of Linear and Conv.
enum LayerCallInput : std::uint8_t {
  kCallValues,
  kCallCodes,
  kCallScales,
  kCallZeroPoints,
  kCallBias,
  kCallOuterScales,
};

/// The inputs of Attention. Any number of masks come last.
enum AttentionCallInput : std::uint8_t {
  kCallQueries,
  kCallKeys,
  kCallAttended,
  kCallScoreScale,
  kCallCondition,
  kCallFill,
  kCallMasks,
};

/// What Linear, Conv and Attention have in common.
struct CallSettings {
  /// Throws for settings that cannot be honoured.
  explicit CallSettings(Attributes& attributes);

  /// Whether the activations are the codes that the 8-bit kernels take.
  bool has_byte_activations() const;

  Format activations;
  Format outputs;  ///< what a device's packer writes
  Arithmetic arithmetic;
};

/// Adds a standard operator, and names its result.
using AddOperator = FunctionRef<std::string(const std::string& op, const std::vector<std::string>& inputs)>;

/// Spells a call of Attention in standard operators, up to the weights that multiply V, and names those.
/// `inputs` stand for the call's, with Q and K rounded. `zero` names that number.
std::string spell_attention_weights(Attributes& attributes, const std::vector<std::string>& inputs,
                                    const std::string& zero, AddOperator add);

/// Turns each call of Attention back into the operators that `fuse_attention` takes, after calls of Round.
/// Its Softmax carries a device's "arithmetic" and "outputs", or the format that is "narrow".
void expand_attention_calls(Graph& graph);

/// Every other call. Files are untrusted: this throws for one whose operands or attributes do not fit.
void lower_call(Editor& editor, const Node& node, const KnownTypes& types);

/// Whether this is a step that rounds each value by itself, and so takes any layout.
bool is_elementwise_rounding(const Node& node);

}  // namespace bitwright
