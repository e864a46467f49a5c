// The step that lowering makes of MatMul, Softmax and MatMul, with the masks between them and the rearranging
// around them.
#pragma once

#include "formats/scaling.h"
#include "ops/fused/view.h"

namespace bitwright {

struct Format;

/// softmax(scale * Q K + mask) V, with MatMul's and Add's broadcasting, so K has its keys along the last
/// axis. Numbers are positions among the step's inputs.
struct AttentionSpec {
  ViewedOperand q;  ///< Q, K and V are the first three inputs
  ViewedOperand k;
  ViewedOperand v;
  float scale = 1;
  std::vector<std::size_t> factors = {};  ///< of one element each, which multiply the scale

  std::optional<ViewedOperand> mask = {};
  std::optional<ViewedOperand> condition = {};  ///< with the next three, as in ScoreSelection
  std::size_t fill = 0;
  bool keeps_where_true = true;
  bool selects_first = false;
  std::optional<std::size_t> first_hidden = {};  ///< query i sees the keys before i + this
  bool zero_nan_rows = false;

  Shape output_order = {};  ///< of a Transpose that follows, and leaves the last axis in its place
  std::optional<std::size_t> result_shape = {};  ///< after a Reshape that comes before that Transpose
  std::optional<Scaling> output_scaling = {};    ///< for uint8 codes
  Index split_depth = 0;  ///< for the split operand of the last two axes, which hold this many values
};

/// Its spec is the payload of the attribute "attention". With the attributes "arithmetic" and "outputs", as a
/// call spells them, it runs on the matrix engine. With "narrow", a format, it runs on 16-bit lanes.
std::unique_ptr<Op> make_attention(Attributes& attributes);

/// Whether a narrow step rounds Q, K and V itself on this CPU. If not, they must come rounded.
bool rounds_its_operands(const Format& narrow);

}  // namespace bitwright
