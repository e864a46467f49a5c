#include "ops/fused/attention.h"

#include <algorithm>
#include <limits>

#include "graph/pattern.h"
#include "kernels/vector/vector.h"
#include "rewrite/attention_match.h"
#include "rewrite/channels.h"
#include "rewrite/import/import.h"
#include "runtime/execute/program.h"
#include "runtime/lower/passes.h"
#include "runtime/lower/views.h"

namespace bitwright {
namespace {

const AttentionSpec* attention_spec(const Node& node) {
  return step_payload<AttentionSpec>(node, "attention");
}

// The value's one reader, if that is a Transpose that leaves the last axis in its place.
const Node* transpose_of_rows(const Editor& editor, const std::string& value) {
  const Node* const transpose = editor.sole_reader(value, "Transpose");
  const bool keeps_rows =
      transpose != nullptr && transposes_rows(*transpose) && transpose->get<Shape>("perm", {}).size() >= 2;
  return keeps_rows ? transpose : nullptr;
}

class AttentionLowering {
 public:
  AttentionLowering(Editor& editor, AttentionMatch found)
      : editor_(editor),
        found_(std::move(found)),
        spec_{.q = operand(found_.q),
              .k = operand(found_.k),
              .v = operand(found_.v),
              .scale = found_.scale,
              .zero_nan_rows = found_.zero_nan_rows} {}

  void run() && {
    for (const std::string& factor : found_.factors) spec_.factors.push_back(input(factor));
    take_causal_mask();
    take_boolean_mask();
    take_masks();
    const Node& last = take_output_order();
    Node fused{"Attention",          inputs_,
               last.outputs,         found_.softmax->attributes,
               found_.softmax->name, std::string(kRuntimeDomain)};
    fused.attributes.erase("axis");
    fused.attributes["attention"] = Payload{spec_};
    editor_.replace(last, std::move(fused));
  }

 private:
  std::size_t input(const std::string& value) {
    inputs_.push_back(value);
    return inputs_.size() - 1;
  }
  ViewedOperand operand(const std::string& value) { return {input(value)}; }

  // Removes the first mask that `is_wanted` from the list, and returns its producer.
  const Node* take_mask(FunctionRef<bool(const Node&)> is_wanted) {
    const auto found = std::ranges::find_if(found_.masks, [&](const std::string& mask) {
      return editor_.producer(mask) != nullptr && is_wanted(*editor_.producer(mask));
    });
    if (found == found_.masks.end()) return nullptr;
    const Node* const producer = editor_.producer(*found);
    found_.masks.erase(found);
    return producer;
  }

  void take_causal_mask() {
    if (found_.selection && !found_.selects_first) return;
    const Node* const triangle = take_mask([](const Node& node) {
      return node.is("Trilu") && node.has_input(1) && node.metadata.contains(kCausalMaskKey);
    });
    if (triangle != nullptr) spec_.first_hidden = input(triangle->inputs[1]);
  }

  // Where(allowed, 0, -infinity), which would take four times the memory of its condition.
  void take_boolean_mask() {
    if (found_.selection) return;
    const Node* const where = take_mask([&](const Node& node) {
      const auto is_scalar = [&](const std::string& value, double number) {
        return number_in(editor_, value) == number && editor_.constant(value)->shape().size() <= 2;
      };
      return node.is("Where") && editor_.sole_reader(node.outputs[0]) != nullptr &&
             is_scalar(node.inputs[1], 0) &&
             is_scalar(node.inputs[2], -std::numeric_limits<double>::infinity());
    });
    if (where != nullptr) found_.selection = {where->inputs[0], where->inputs[2]};
  }

  void take_masks() {
    std::string sum;
    for (const std::string& mask : found_.masks)
      sum = sum.empty() ? mask : editor_.add(mask + "_sum", "Add", {sum, mask});
    if (!sum.empty()) spec_.mask = operand(sum);
    if (!found_.selection) return;
    spec_.condition = operand(found_.selection->condition);
    spec_.fill = input(found_.selection->fill);
    spec_.keeps_where_true = found_.selection->keeps_where_true;
    spec_.selects_first = found_.selects_first;
  }

  // Returns the last node that the step stands for.
  const Node& take_output_order() {
    const Node* const transpose = transpose_of_rows(editor_, found_.result->outputs[0]);
    if (transpose == nullptr) return *found_.result;
    spec_.output_order = transpose->get<Shape>("perm", {});
    return *transpose;
  }

  Editor& editor_;
  AttentionMatch found_;
  std::vector<std::string> inputs_;
  AttentionSpec spec_;
};

// Adds a copy of the attention with another spec, and returns its result.
std::string add_variant(Editor& editor, Node attention, const AttentionSpec& spec) {
  attention.attributes["attention"] = Payload{spec};
  attention.outputs = {editor.fresh_name(attention.outputs[0] + "_operand")};
  return editor.add(std::move(attention)).outputs[0];
}

// Some exporters put a Reshape between an attention and the Transpose of its heads. That and the old step
// stay for their shapes, and do not run.
void write_through_reshape(Editor& editor, const Node& attention, AttentionSpec spec) {
  const std::string& result = attention.outputs[0];
  std::vector<const Node*> readers = editor.readers(result);
  std::erase_if(readers, [](const Node* reader) { return reader->is("Shape"); });
  if (!spec.output_order.empty() || editor.is_output(result) || readers.size() != 1 ||
      !readers[0]->is("Reshape"))
    return;
  const std::string reshaped = readers[0]->outputs[0];
  const Node* const transpose = transpose_of_rows(editor, reshaped);
  if (transpose == nullptr) return;
  Node writing = attention;
  spec.output_order = transpose->get<Shape>("perm", {});
  spec.result_shape = writing.inputs.size();
  writing.inputs.push_back(editor.add(reshaped + "_shape", "Shape", {reshaped}));
  writing.outputs = transpose->outputs;
  writing.attributes["attention"] = Payload{spec};
  editor.replace(*transpose, std::move(writing));
}

// `reshape` merges the heads. It comes to act on the codes.
void emit_codes(Editor& editor, const Node& attention, AttentionSpec spec, const Node& reshape) {
  const Node* const quantize = editor.sole_reader(reshape.outputs[0], "QuantizeLinear");
  if (quantize != nullptr) spec.output_scaling = unsigned_scaling(editor, *quantize);
  if (!spec.output_scaling) return;
  const std::string codes = add_variant(editor, attention, spec);
  editor.replace(*quantize, {"Reshape", {codes, reshape.inputs[1]}, quantize->outputs, reshape.attributes});
}

// `reshape` and the old step stay for their shapes, and do not
// run.
void emit_split_operand(Editor& editor, const KnownTypes& types, const Node& attention, AttentionSpec spec,
                        const Node& reshape) {
  const Node* const split = editor.sole_reader(reshape.outputs[0]);
  const auto heads = types.find(attention.outputs[0]);
  if (split == nullptr || split->op != "SplitOperand" || spec.output_order != Shape{0, 2, 1, 3} ||
      heads == types.end())
    return;
  spec.split_depth = split->get<Index>("depth", 0);
  if (heads->second.shape[2].value_or(0) * heads->second.shape[3].value_or(0) != spec.split_depth) return;
  const std::string operand = add_variant(editor, attention, spec);
  const std::string leading =
      editor.add(operand + "_sizes", "Shape", {reshape.outputs[0]}, {{"end", Index{-1}}});
  const std::string width = editor.add_constant("width", Constant::ints({split_width(spec.split_depth)}));
  const std::string sizes = editor.add(operand + "_sizes", "Concat", {leading, width}, {{"axis", Index{0}}});
  editor.replace(*split, {"Reshape", {operand, sizes}, split->outputs, {{"allowzero", Index{1}}}});
}

}  // namespace

void fuse_attention(Editor& editor, const KnownTypes& types) {
  editor.for_each_node([&](const Node& node) {
    AttentionSearch search = match_attention(editor, types, node);
    if (search.match) AttentionLowering(editor, *std::move(search.match)).run();
  });
}

void read_attention_in_place(Editor& editor, const KnownTypes& types) {
  editor.for_each_node([&](const Node& node) {
    if (const AttentionSpec* const spec = attention_spec(node)) write_through_reshape(editor, node, *spec);
  });
  editor.for_each_node([&](const Node& node) {
    if (attention_spec(node) == nullptr) return;
    AttentionSpec spec = *attention_spec(node);
    Node reading = node;
    std::vector<ViewedOperand*> operands = {&spec.q, &spec.k, &spec.v};
    if (spec.mask) operands.push_back(&*spec.mask);
    if (spec.condition) operands.push_back(&*spec.condition);
    for (ViewedOperand* operand : operands)
      *operand = read_through(editor, types, operand->input, reading.inputs);
    reading.attributes["attention"] = Payload{spec};
    editor.replace(node, std::move(reading));
  });
}

void fuse_attention_outputs(Editor& editor, const KnownTypes& types) {
  editor.for_each_node([&](const Node& node) {
    const AttentionSpec* const spec = attention_spec(node);
    const Node* const reshape = spec != nullptr ? editor.sole_reader(node.outputs[0], "Reshape") : nullptr;
    if (reshape == nullptr) return;
    emit_codes(editor, node, *spec, *reshape);
    emit_split_operand(editor, types, node, *spec, *reshape);
  });
}

}  // namespace bitwright
