#include <algorithm>
#include <cmath>

#include "graph/pattern.h"
#include "ops/activation.h"
#include "ops/operands.h"
#include "ops/registry.h"
#include "rewrite/channels.h"
#include "runtime/execute/program.h"
#include "runtime/lower/calls.h"

namespace bitwright {
namespace {

// The name of every Transpose that we add.
constexpr std::string_view kLayoutChange = "(layout change)";

Node layout_change(std::string input, std::string output, Shape order) {
  return {"Transpose",
          {std::move(input)},
          {std::move(output)},
          {{"perm", std::move(order)}},
          std::string(kLayoutChange)};
}

std::string add_layout_change(Editor& editor, const std::string& value, Shape order) {
  return editor.add(layout_change(value, editor.fresh_name(value + "_moved"), std::move(order))).outputs[0];
}

bool is_one_of(const Node& node, std::initializer_list<std::string_view> ops) {
  return node.domain.empty() && std::ranges::count(ops, node.op) > 0;
}

class Spreader {
 public:
  Spreader(Editor& editor, const KnownTypes& types) : editor_(editor), types_(types) {
    editor.for_each_node([&](const Node& node) {
      const LayerSpec* const spec = layer_spec(node);
      if (spec != nullptr && spec->kind != LayerKind::linear)
        image_ranks_.insert(rank_of(spec->weights.values.shape()));
    });
  }

  void visit(const Node& node) {
    if (!node.has_output(0)) return;
    if (node.is("Transpose")) return merge_transposes(node);
    if (is_one_of(node, {"MaxPool", "AveragePool", "LpPool"}) && !node.has_output(1)) {
      return move_pool(node, rank_of(node.get<Shape>("kernel_shape", {})) + 2);
    }
    const auto moved =
        std::ranges::find_if(node.inputs, [&](const std::string& input) { return moved_rank(input) > 0; });
    if (moved == node.inputs.end()) return;
    const Index rank = moved_rank(*moved);
    if (is_one_of(node, {"GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"})) return move_pool(node, rank);
    if (node.is("ReduceMean")) return move_spatial_mean(node, rank);
    if (node.is("BatchNormalization")) return move_batch_norm(node, rank);
    if (is_one_of(node, {"Concat", "Split"})) return move_along_axis(node, rank);
    if (is_one_of(node, {"Pad", "Resize", "Slice"})) return move_listed_axes(node, rank);
    if (is_elementwise(node)) move_elementwise(node, rank);
  }

 private:
  // The value's rank, if it is a Transpose back to channels-first; otherwise 0. A model's own count only
  // among convolutions of that rank, as in ConvNeXt. Elsewhere they stay where its author put them.
  Index moved_rank(const std::string& value) const {
    const Node* const node = editor_.producer(value, "Transpose");
    if (node == nullptr) return 0;
    const auto order = node->get<Shape>("perm", {});
    const Index rank = rank_of(order);
    const bool moves = node->name == kLayoutChange || image_ranks_.contains(rank);
    return moves && order == to_channels_first(rank) ? rank : 0;
  }

  bool is_one_number(const std::string& value) const {
    if (const Constant* const constant = editor_.constant(value))
      return constant->size() == 1 && constant->shape().size() <= 1;
    const auto found = types_.find(value);
    return found != types_.end() && (found->second.shape.empty() || found->second.fixed_shape() == Shape{1});
  }

  bool is_elementwise(const Node& node) const {
    if (is_one_of(node, {"QuantizeLinear", "DequantizeLinear"})) return is_one_number(node.inputs[1]);
    return activation_of(node) || is_elementwise_rounding(node) ||
           is_one_of(node, {"Abs", "Add",   "Cast",       "Celu", "Clip", "Div",      "DynamicQuantizeLinear",
                            "Elu", "Log",   "Max",        "Min",  "Mish", "Mul",      "Neg",
                            "Pow", "PRelu", "Reciprocal", "Selu", "Sin",  "Softplus", "Sqrt",
                            "Sub", "Sum",   "Where"});
  }

  bool can_move(const std::string& value, Index rank) const {
    if (value.empty() || is_one_number(value) || moved_rank(value) == rank) return true;
    if (const Constant* const constant = editor_.constant(value)) return rank_of(constant->shape()) <= rank;
    const auto found = types_.find(value);
    return found != types_.end() && found->second.rank() == rank;
  }

  // The value with its channels last, as it would broadcast at this rank.
  std::string moved(const std::string& value, Index rank) {
    if (moved_rank(value) == rank) return editor_.producer(value)->inputs[0];
    if (value.empty() || is_one_number(value)) return value;
    const Shape order = to_channels_last(rank);
    const Constant* const constant = editor_.constant(value);
    if (constant == nullptr) return moved_variable(value, rank);
    const Constant full =
        constant->reshaped(joined({Shape(rank - rank_of(constant->shape()), 1), constant->shape()}));
    return editor_.add_constant(value, {{full.dtype(), permuted(full.shape(), order)}, [full, order] {
                                          return compute("Transpose", {full.load()}, {{"perm", order}});
                                        }});
  }

  // Codes are moved before they are dequantized, as a convolution may have moved them already.
  std::string moved_variable(const std::string& value, Index rank) {
    const Node* const dequantize = editor_.producer(value, "DequantizeLinear");
    if (dequantize != nullptr && unsigned_scaling(editor_, *dequantize)) {
      return editor_.add(value + "_moved", dequantize->op,
                         {moved(dequantize->inputs[0], rank), dequantize->inputs[1], dequantize->inputs[2]});
    }
    std::string& shared = transposes_[{value, to_channels_last(rank)}];
    if (editor_.producer(shared) == nullptr)
      shared = add_layout_change(editor_, value, to_channels_last(rank));
    return shared;
  }

  // Replaces `old` with `node`, whose first `count` outputs have their channels last.
  void finish_move(const Node& old, Node node, Index rank, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      if (!old.has_output(i)) continue;
      node.outputs[i] = editor_.fresh_name(old.outputs[i] + "_moved");
      editor_.add(layout_change(node.outputs[i], old.outputs[i], to_channels_first(rank)));
    }
    editor_.replace(old, std::move(node));
  }

  void merge_transposes(const Node& node) {
    auto order = node.get<Shape>("perm", {});
    std::string source = node.inputs[0];
    const Node* const before = editor_.producer(source, "Transpose");
    const bool may_merge = before != nullptr && (node.name == kLayoutChange || before->name == kLayoutChange);
    const std::optional<Shape> merged =
        may_merge ? combined_order(before->get<Shape>("perm", {}), order) : std::nullopt;
    if (!merged && node.name != kLayoutChange) return;
    if (merged) {
      order = *merged;
      source = before->inputs[0];
    }
    std::string& same = transposes_[{source, order}];
    if (order == all_axes(rank_of(order))) return editor_.bypass(node, source);
    if (editor_.producer(same) != nullptr) return editor_.bypass(node, same);
    same = node.outputs[0];
    if (merged) editor_.replace(node, {"Transpose", {source}, node.outputs, {{"perm", order}}});
  }

  void move_pool(const Node& node, Index rank) {
    Node pool = node;
    pool.domain = kRuntimeDomain;
    pool.inputs = {moved(node.inputs[0], rank)};
    finish_move(node, std::move(pool), rank, 1);
  }

  void move_spatial_mean(const Node& node, Index rank) {
    const std::optional<Shape> axes = node.has_input(1) ? ints_in(editor_, node.inputs[1]) : std::nullopt;
    const auto type = types_.find(node.inputs[0]);
    if (!axes || (type != types_.end() && type->second.dtype != DType::f32) ||
        !std::ranges::is_permutation(normalize_axes(*axes, rank), sub_shape(all_axes(rank), 2, rank))) {
      return;
    }
    Node pool{"GlobalAveragePool", {moved(node.inputs[0], rank)}, node.outputs, {},
              node.name,           std::string(kRuntimeDomain)};
    if (node.get<Index>("keepdims", 1) != 0) return finish_move(node, std::move(pool), rank, 1);
    pool.outputs = {editor_.fresh_name(node.outputs[0] + "_pooled")};
    editor_.replace(node, {"Flatten", editor_.add(std::move(pool)).outputs, node.outputs});
  }

  // One that could not be folded into a convolution is a product and a sum along the channels.
  void move_batch_norm(const Node& node, Index rank) {
    std::vector<Tensor> parts;  // scale, bias, mean, variance
    for (std::size_t i = 1; i < node.inputs.size(); ++i) {
      const Constant* const part = editor_.constant(node.inputs[i]);
      if (part == nullptr || part->dtype() != DType::f32 || part->shape().size() != 1) return;
      parts.push_back(part->load());
    }
    if (node.get<Index>("training_mode", 0) != 0) return;
    const Tensor epsilon = Constant::scalar(node.get<float>("epsilon", 1e-5F)).load();
    const Tensor factor = compute("Div", {parts[0], compute("Sqrt", {compute("Add", {parts[3], epsilon})})});
    const Tensor offset = compute("Sub", {parts[1], compute("Mul", {parts[2], factor})});
    const std::string scaled =
        editor_.add(node.outputs[0] + "_scaled", "Mul",
                    {moved(node.inputs[0], rank), editor_.add_constant("factor", factor)});
    finish_move(node, {"Add", {scaled, editor_.add_constant("offset", offset)}, {node.outputs[0]}}, rank, 1);
  }

  void move_along_axis(const Node& node, Index rank) {
    Node result = node;
    const auto data = std::span(result.inputs).first(node.is("Split") ? 1 : node.inputs.size());
    if (!std::ranges::all_of(data, [&](const std::string& input) { return can_move(input, rank); })) return;
    for (std::string& input : data) input = moved(input, rank);
    result.attributes.insert_or_assign(
        "axis", to_channels_first(rank)[normalize_axis(node.get<Index>("axis", 0), rank)]);
    finish_move(node, std::move(result), rank, node.outputs.size());
  }

  // These name their axes, and their other operands follow that list.
  void move_listed_axes(const Node& node, Index rank) {
    constexpr std::size_t kAxes = 3;
    std::optional<Shape> axes = all_axes(rank);
    if (node.is("Resize")) {
      axes = node.get<Shape>("axes", *axes);
    } else if (node.is("Slice") || node.has_input(kAxes)) {
      axes = node.has_input(kAxes) ? ints_in(editor_, node.inputs[kAxes]) : std::nullopt;
    }
    if (!axes || moved_rank(node.inputs[0]) != rank) return;
    Shape places = normalize_axes(*axes, rank);
    for (Index& axis : places) axis = to_channels_first(rank)[axis];
    Node result = node;
    result.inputs[0] = moved(node.inputs[0], rank);
    if (node.is("Resize")) {
      result.attributes.insert_or_assign("axes", places);
    } else {
      result.inputs.resize(std::max(result.inputs.size(), kAxes + 1));
      result.inputs[kAxes] = editor_.add_constant("axes", Constant::ints(places));
    }
    finish_move(node, std::move(result), rank, 1);
  }

  void move_elementwise(const Node& node, Index rank) {
    if (!std::ranges::all_of(node.inputs, [&](const std::string& input) { return can_move(input, rank); }))
      return;
    Node result = node;
    for (std::string& input : result.inputs) input = moved(input, rank);
    finish_move(node, std::move(result), rank, 1);
  }

  Editor& editor_;
  const KnownTypes& types_;
  std::set<Index> image_ranks_;                                      // of the convolutions
  std::map<std::pair<std::string, Shape>, std::string> transposes_;  // by source and order, to share them
};

// Tells a convolution the size of its result, which the Transpose after it gives under the model's own name.
void note_result_sizes(Editor& editor, const KnownTypes& types, const Node& node) {
  const LayerSpec* const spec = layer_spec(node);
  if (spec == nullptr || spec->kind != LayerKind::conv) return;
  const Node* const back = editor.sole_reader(node.outputs[0], "Transpose");
  const auto type = back != nullptr ? types.find(back->outputs[0]) : types.end();
  if (type == types.end()) return;
  LayerSpec sized = *spec;
  for (Index axis = 2; axis < type->second.rank(); ++axis) {
    const std::optional<Index> size = type->second.shape[axis];
    if (!size) return;
    sized.result_sizes.push_back(*size);
  }
  editor.replace(node, layer_node(std::move(sized), node.inputs, node.outputs[0]));
}

}  // namespace

void replace_channels_last(Editor& editor, const Node& old, Node node, Index rank) {
  node.inputs[0] = add_layout_change(editor, node.inputs[0], to_channels_last(rank));
  node.outputs[0] = editor.fresh_name(old.outputs[0] + "_moved");
  editor.replace(
      old, layout_change(editor.add(std::move(node)).outputs[0], old.outputs[0], to_channels_first(rank)));
}

void spread_channels_last(Editor& editor, const KnownTypes& types) {
  editor.for_each_node([&](const Node& node) { note_result_sizes(editor, types, node); });
  Spreader spreader(editor, types);
  editor.for_each_node(
      [&](const Node& node) { with_context(describe(node), [&] { spreader.visit(node); }); });
}

}  // namespace bitwright
