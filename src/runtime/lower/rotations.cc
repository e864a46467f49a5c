// RoPE, and the normalization of queries and keys, as steps that read their projections in place.
#include "ops/fused/rotary.h"
#include "rewrite/rotation_match.h"
#include "runtime/execute/program.h"
#include "runtime/lower/transformer.h"

namespace bitwright {
namespace {

Node rotary_node(const RotarySpec& spec, std::vector<std::string> inputs) {
  return {.op = spec.width > 0 ? "Rotate" : "Normalize",
          .inputs = std::move(inputs),
          .attributes = {{"spec", Payload{spec}}},
          .domain = std::string(kRuntimeDomain)};
}

const RotarySpec* rotary_spec(const Node& node) { return step_payload<RotarySpec>(node, "spec"); }

// Grows a rotary step upstream, over all that it can do as it reads.
class RotaryBuilder {
 public:
  RotaryBuilder(Editor& editor, const KnownTypes& types, RotarySpec spec, std::vector<std::string> inputs)
      : editor_(editor), channels_(editor, types), spec_(std::move(spec)), inputs_(std::move(inputs)) {
    inputs_.resize(kRotaryBias + 1);
  }

  bool take_norm(const Node& node) {
    const Constant* const scale = channels_.norm_scale(node);
    if (scale == nullptr || !inputs_[kRotaryScale].empty() || scale->size() % spec_.size != 0) return false;
    inputs_[kRotaryScale] = node.inputs[1];
    inputs_[kRotaryBias] = node.has_input(2) ? node.inputs[2] : "";
    spec_.epsilon = node.get<float>("epsilon", 1e-5F);
    spec_.centred = node.is("LayerNormalization");
    return true;
  }

  /// `heads` has the values that the step starts from, as [..., size], and `shape` is its shape if that is
  /// fixed. With `is_shared`, other steps need what made them, so the step stays as it is.
  Node build(const std::string& heads, const std::optional<Shape>& shape, bool is_shared) && {
    is_reshaped_ = heads != source();
    for (bool goes_on = !is_shared; goes_on;) {
      const Node* const node = editor_.producer(source());
      if (node == nullptr || take_columns() || !(take_view(*node) || take_norm(*node))) break;
      source() = node->inputs[0];
      goes_on = element_reader(editor_, source()) != nullptr;
    }
    // The steps that lead to a Shape are prepared, but never run.
    inputs_[kRotaryShape] = shape ? editor_.add_constant("sizes", Constant::ints(*shape))
                                  : editor_.add(heads + "_shape", "Shape", {heads});
    return rotary_node(spec_, std::move(inputs_));
  }

 private:
  std::string& source() { return inputs_[kRotarySource]; }

  bool take_view(const Node& node) {
    if (only_reshapes(node)) return is_reshaped_ = true;
    if (!transposes_rows(node) || is_reshaped_ || !spec_.order.empty()) return false;
    spec_.order = node.get<Shape>("perm", {});
    return true;
  }

  bool take_columns() {
    const std::optional<ChannelRange> range = channels_.range(source());
    if (!range || range->step != 1 ||
        range->count % column_multiple(editor_, rotary_node(spec_, inputs_)) != 0)
      return false;
    source() = range->source;
    spec_.first_column = range->first;
    spec_.columns = range->count;
    return true;
  }

  Editor& editor_;
  Channels channels_;
  RotarySpec spec_;
  std::vector<std::string> inputs_;
  bool is_reshaped_ = false;
};

std::optional<Shape> fixed_heads_shape(const KnownType* type, Index rank, Index size) {
  std::optional<Shape> shape = type != nullptr ? type->fixed_shape() : std::nullopt;
  if (!shape) return std::nullopt;
  shape->resize(rank);
  shape->back() = size;
  return shape;
}

void fuse_rotation(Editor& editor, const KnownTypes& types, RotationEditor& rotations,
                   const RotationMatch& found) {
  const RotarySpec spec{.size = found.size, .width = found.width, .pairing = found.pairing};
  RotaryBuilder builder(editor, types, spec,
                        {found.x, rotations.table(found, found.cos, found.pairing),
                         rotations.table(found, found.sin, found.pairing)});
  const KnownType* const type = Channels(editor, types).type(found.x);
  rotations.replace(found, std::move(builder).build(rotations.input(found),
                                                    fixed_heads_shape(type, found.rank, found.size), false));
}

void fuse_lone_norm(Editor& editor, const KnownTypes& types, const Node& norm) {
  const Channels channels(editor, types);
  const Constant* const scale = channels.norm_scale(norm);
  if (scale == nullptr || !is_attention_operand(editor, norm.outputs[0])) return;
  const KnownType* const type = channels.type(norm.outputs[0]);
  if (type == nullptr) return;
  // The norm is about to go, so the shape must come from its input.
  RotaryBuilder builder(editor, types, {.size = scale->size()}, {norm.inputs[0]});
  builder.take_norm(norm);
  Node step = std::move(builder).build(norm.inputs[0], type->fixed_shape(),
                                       element_reader(editor, norm.inputs[0]) == nullptr);
  step.outputs = {norm.outputs[0]};
  editor.replace(norm, std::move(step));
}

}  // namespace

void fuse_rotations(Editor& editor, const KnownTypes& types) {
  RotationEditor rotations(editor, types);
  for (const RotationMatch& found : find_rotations(editor, types))
    fuse_rotation(editor, types, rotations, found);
  editor.for_each_node([&](const Node& node) { fuse_lone_norm(editor, types, node); });
}

Index column_multiple(const Editor& editor, const Node& step) {
  const RotarySpec* const spec = rotary_spec(step);
  if (spec == nullptr || spec->columns > 0) return 0;
  return step.has_input(kRotaryScale) ? editor.constant(step.inputs[kRotaryScale])->size() : spec->size;
}

void read_columns(Editor& editor, const Node& step, const std::string& source, Index first, Index count) {
  RotarySpec spec = *rotary_spec(step);
  spec.first_column = first;
  spec.columns = count;
  Node moved = rotary_node(spec, step.inputs);
  moved.inputs[kRotarySource] = source;
  moved.outputs = step.outputs;
  editor.replace(step, std::move(moved));
}

}  // namespace bitwright
