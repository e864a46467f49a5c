#include <algorithm>

#include "quantize/prepare/passes.h"
#include "rewrite/attention_match.h"
#include "rewrite/channels.h"
#include "rewrite/roles.h"

namespace bitwright {
namespace {

constexpr float kPaddingMask = -1e9F;

class AttentionPadder {
 public:
  AttentionPadder(Editor& editor, const KnownTypes& types, const AttentionMatch& found, Index multiple)
      : editor_(editor),
        channels_(editor, types),
        found_(found),
        hint_(found.softmax->outputs[0]),
        queries_(sequence_of(found.q, -2, multiple)),
        keys_(sequence_of(found.k, -1, multiple)) {}

  void pad() {
    mask_new_keys();
    const Node& first = *found_.scores;
    pad_operand(first, 0, found_.q, queries_, -2);
    pad_operand(first, 1, found_.k, keys_, -1);
    editor_.set_input(*found_.result, 1, padded(found_.v, keys_, -2));
    for (const Node* node : found_.nodes) pad_masks_of(*node);

    Node product = *found_.result;
    product.outputs = {editor_.fresh_name(hint_ + "_padded")};
    const std::string rows = editor_.add(std::move(product)).outputs[0];
    editor_.replace(*found_.result, {"Slice",
                                     {rows, ints({0}), queries_.length, ints({-2})},
                                     found_.result->outputs,
                                     {},
                                     editor_.fresh_name(hint_ + "_cut")});
  }

 private:
  // Both are vectors of int64.
  struct Sequence {
    std::string length;  // [length]
    std::string pads;    // [0, how many are added]
  };

  std::string add(const std::string& op, std::vector<std::string> inputs,
                  std::map<std::string, Attribute> attributes = {}) {
    return editor_.add(hint_ + "_" + op, op, std::move(inputs), std::move(attributes));
  }
  std::string ints(const Shape& values) { return editor_.add_constant("sizes", Constant::ints(values)); }
  std::string number(float value) { return editor_.add_constant("number", Constant::scalar(value)); }

  Sequence sequence_of(const std::string& value, Index axis, Index multiple) {
    const Index position = channels_.rank(value) + axis;
    const std::string length = add("Shape", {value}, {{"start", position}, {"end", position + 1}});
    const std::string added = add("Mod", {add("Neg", {length}), ints({multiple})});
    return {length, add("Concat", {ints({0}), added}, {{"axis", Index{0}}})};
  }

  std::string padded(const std::string& value, const Sequence& sequence, Index axis,
                     const std::string& fill = "") {
    return add("Pad", {value, sequence.pads, fill, ints({axis})});
  }

  // The factors between the operand and its product stay a part of the attention.
  void pad_operand(const Node& product, std::size_t input, const std::string& operand,
                   const Sequence& sequence, Index axis) {
    const Node* reader = &product;
    while (reader->inputs[input] != operand) {
      reader = editor_.producer(reader->inputs[input]);
      input = reader->is("Mul") && std::ranges::count(found_.factors, reader->inputs[0]) > 0 ? 1 : 0;
    }
    editor_.set_input(*reader, input, padded(operand, sequence, axis));
  }

  std::string padded_mask(const std::string& mask, const std::string& fill) {
    const Index rank = channels_.rank(mask);
    if (rank == 0 || rank == 1 || channels_.size(mask, -2) == 1)
      return padded(add("Expand", {mask, keys_.length}), keys_, -1, fill);
    const std::string shape = add("Concat", {queries_.length, keys_.length}, {{"axis", Index{0}}});
    return padded(padded(add("Expand", {mask, shape}), keys_, -1, fill), queries_, -2, fill);
  }

  // The graph's own masks let all the new scores through.
  void pad_masks_of(const Node& node) {
    if (node.is("Where") && found_.selection && node.inputs[0] == found_.selection->condition) {
      const std::string keeps =
          editor_.add_constant("keeps", Constant::scalar(found_.selection->keeps_where_true));
      editor_.set_input(node, 0, padded_mask(node.inputs[0], keeps));
    }
    for (std::size_t i = 0; i < node.inputs.size() && node.is("Add"); ++i) {
      if (std::ranges::count(found_.masks, node.inputs[i]) > 0)
        editor_.set_input(node, i, padded_mask(node.inputs[i], ""));
    }
  }

  // A row that the graph's own masks hide altogether must still not see the new keys, so their mask goes
  // lower than those do.
  std::string mask_value() {
    std::vector<std::string> least;
    least.reserve(found_.masks.size() + 1);
    const auto least_of = [&](const std::string& value) {
      return add("ReduceMin", {value}, {{"keepdims", Index{0}}});
    };
    for (const std::string& mask : found_.masks) least.push_back(least_of(mask));
    if (found_.selection) least.push_back(least_of(found_.selection->fill));
    if (least.empty()) return number(kPaddingMask);
    return add("Min", {number(kPaddingMask), add("Mul", {add("Sum", least), number(2)})});
  }

  // The new mask goes beside the others, so that the attention still matches.
  void mask_new_keys() {
    const Node* reader = found_.softmax;
    std::size_t input = 0;
    if (found_.selection && !found_.selects_first && !found_.masks.empty()) {
      reader = editor_.producer(reader->inputs[0]);
      input = found_.selection->keeps_where_true ? 1 : 2;
    }
    const std::string mask = padded(add("Expand", {number(0), keys_.length}), keys_, -1, mask_value());
    editor_.set_input(*reader, input, add("Add", {reader->inputs[input], mask}));
  }

  Editor& editor_;
  Channels channels_;
  const AttentionMatch& found_;
  std::string hint_;
  Sequence queries_;
  Sequence keys_;
};

}  // namespace

void pad_sequences(Editor& editor, const KnownTypes& types, Index multiple, Unprepared& left) {
  const Channels channels(editor, types);
  const Roles roles = find_roles(editor, types);
  const auto is_whole = [&](Index length) { return length > 0 && length % multiple == 0; };
  editor.for_each_node([&](const Node& node) {
    if (!node.is("Softmax")) return;
    const std::optional<AttentionMatch> found = match_attention(editor, types, node).match;
    if (!found) {
      if (roles.contains(node_id(node)))
        left["the attention is not padded, as its form is not known"].push_back(describe(node));
    } else if (!is_whole(channels.size(found->q, -2)) || !is_whole(channels.size(found->k, -1))) {
      AttentionPadder(editor, types, *found, multiple).pad();
    }
  });
}

}  // namespace bitwright
