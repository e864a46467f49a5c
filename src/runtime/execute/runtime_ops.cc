#include "runtime/execute/runtime_ops.h"

#include "ops/fused/append.h"
#include "ops/fused/attention.h"
#include "ops/fused/code_blend.h"
#include "ops/fused/code_table.h"
#include "ops/fused/lookup.h"
#include "ops/fused/normalized_codes.h"
#include "ops/fused/rotary.h"
#include "ops/fused/split_operand.h"
#include "ops/layer.h"
#include "ops/pooling.h"
#include "ops/rounding.h"

namespace bitwright {
namespace {

std::unique_ptr<Op> make_layer_op(Attributes& attributes) {
  return make_layer(std::any_cast<LayerSpec>(attributes.require<Payload>("spec").value));
}

}  // namespace

std::vector<OpDef> fused_ops() {
  std::vector<OpDef> ops = channels_last_pooling_ops();
  ops.push_back({"Append", make_append, 2, kAppendInputs});
  ops.push_back({"Attention", make_attention, 3, kAnyNumber});
  ops.push_back({"CodeBlend", make_code_blend, 2, 2});
  ops.push_back({"CodeTable", make_code_table, 2, 2});
  ops.push_back({"Conv", make_layer_op, 1, kLayerInputs});
  ops.push_back({"Linear", make_layer_op, 1, kLayerInputs});
  ops.push_back({"Lookup", make_lookup});
  ops.push_back({"Round", make_rounding});
  ops.push_back({"Normalize", make_rotary, 1, kRotaryBias + 1});
  ops.push_back({"NormalizedCodes", make_normalized_codes, 2, 3});
  ops.push_back({"Rotate", make_rotary, 3, kRotaryBias + 1});
  ops.push_back({"SplitOperand", make_split_operand});
  return ops;
}

}  // namespace bitwright
