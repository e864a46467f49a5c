// The step between a projection and an attention: it normalizes and rotates each head, in one pass over rows
// that it reads where they lie.
#pragma once

#include "kernels/vector/rotate.h"
#include "ops/op.h"

namespace bitwright {

/// All but the first may be omitted.
enum RotaryInput : std::uint8_t {
  kRotarySource,
  kRotaryCos,  ///< [..., width], broadcast against the heads
  kRotarySin,
  kRotaryShape,  ///< the heads', [..., size], if that is not the source's
  kRotaryScale,  ///< of the normalization; its length is the number of values that are normalized together
  kRotaryBias,
};

/// The stages run in the order of the fields.
struct RotarySpec {
  /// Only these columns of the source are read, if `columns` is not 0. They hold whole heads.
  Index first_column = 0;
  Index columns = 0;

  float epsilon = 0;
  bool centred = false;

  /// Those values, in their order, are heads before a Transpose by this, if it is not empty.
  Shape order;

  Index size = 0;   ///< of a head
  Index width = 0;  ///< how many of its values turn; with 0, the step only normalizes
  Pairing pairing = Pairing::halves;
};

/// Its one attribute, "spec", is a Payload that holds a RotarySpec.
std::unique_ptr<Op> make_rotary(Attributes& attributes);

}  // namespace bitwright
