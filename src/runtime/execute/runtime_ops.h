// The operators that are not among ops/registry.h's standard ones.
#pragma once

#include <vector>

#include "ops/op.h"

namespace bitwright {

struct Program;

/// An operator that runs programs of its own.
class ControlFlow : public Op {
 public:
  /// Gives a body's outputs for these inputs. Here a tensor may lack its elements, and one that is not known
  /// has an undefined type.
  using RehearseBody = FunctionRef<std::vector<Tensor>(const Program& body, std::span<const Tensor> inputs)>;
  struct Rehearsed {
    std::vector<Tensor> outputs;
    std::uint64_t own_bytes = 0;  ///< beside those of its bodies
  };

  /// What a run would give and hold, as far as that follows from the inputs' types. Nothing runs.
  virtual Rehearsed rehearse(std::span<const Tensor> inputs, RehearseBody rehearse_body) const = 0;
};

/// If, Loop and Scan. They are standard operators, but they run programs, so they live here.
std::vector<OpDef> control_flow_ops();

/// The steps that lowering makes, in `kRuntimeDomain`.
std::vector<OpDef> fused_ops();

}  // namespace bitwright
