#include "rewrite/channels.h"

#include <algorithm>
#include <numeric>

#include "graph/pattern.h"
#include "ops/operands.h"

namespace bitwright {
namespace {

constexpr int kLongestShapeChain = 6;

bool serves_shapes_alone(const Editor& editor, const Node& reader, const std::string& value, int steps) {
  if (reader.is("Shape")) return true;
  const bool passes = only_reshapes(reader) || reader.is("Transpose") || reader.is("RMSNormalization") ||
                      reader.is("LayerNormalization");
  if (!passes || steps == 0 || reader.inputs[0] != value || reader.outputs.size() != 1) return false;
  const std::string& result = reader.outputs[0];
  return !editor.is_output(result) && std::ranges::all_of(editor.readers(result), [&](const Node* next) {
    return serves_shapes_alone(editor, *next, result, steps - 1);
  });
}

}  // namespace

const KnownType* Channels::type(const std::string& value) const { return find_type(types_, value); }

Index Channels::rank(const std::string& value) const { return known_rank(types_, value); }

Index Channels::size(const std::string& value, Index axis) const {
  return rank(value) + axis >= 0 ? type(value)->shape[rank(value) + axis].value_or(0) : 0;
}

bool Channels::is_last_axis(const std::string& value, Index axis) const {
  return axis == -1 || (axis >= 0 && axis == rank(value) - 1);
}

std::optional<ChannelRange> Channels::range(const std::string& value) const {
  const Node* const node = editor_.producer(value);
  if (node == nullptr || !(node->is("Slice") || node->is("Split")) || size(node->inputs[0]) == 0)
    return std::nullopt;
  return node->is("Slice") ? slice_range(*node) : split_range(*node, value);
}

std::optional<ChannelRange> Channels::slice_range(const Node& slice) const {
  const std::string& source = slice.inputs[0];
  Shape numbers = {0, 0, 0, 1};  // start, end, axis and step
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    if (!slice.has_input(i + 1)) continue;
    const std::optional<Shape> given = ints_in(editor_, slice.inputs[i + 1]);
    if (!given || given->size() != 1) return std::nullopt;
    numbers[i] = given->front();
  }
  const auto position = [&](Index i) {
    return std::clamp<Index>(i < 0 ? i + size(source) : i, 0, size(source));
  };
  const Index first = position(numbers[0]);
  const Index end = position(numbers[1]);
  const Index step = numbers[3];
  if (!is_last_axis(source, numbers[2]) || step < 1 || end <= first) return std::nullopt;
  return ChannelRange{source, first, step, (end - first - 1) / step + 1};
}

std::optional<ChannelRange> Channels::split_range(const Node& split, const std::string& value) const {
  const std::string& source = split.inputs[0];
  const Index count = std::ssize(split.outputs);
  const Shape sizes = split.has_input(1) ? ints_in(editor_, split.inputs[1]).value_or(Shape())
                                         : Shape(count, size(source) / count);
  const auto fits = [&](Index part) { return part > 0 && part <= size(source); };
  if (!is_last_axis(source, split.get<Index>("axis", 0)) || rank_of(sizes) != count ||
      !std::ranges::all_of(sizes, fits) || std::reduce(sizes.begin(), sizes.end()) != size(source)) {
    return std::nullopt;
  }
  const Index part = std::ranges::find(split.outputs, value) - split.outputs.begin();
  return ChannelRange{source, std::reduce(sizes.begin(), sizes.begin() + part), 1, sizes[part]};
}

std::vector<std::string> Channels::parts(const std::string& value) const {
  const Node* const concat = editor_.producer(value, "Concat");
  if (concat == nullptr || !is_last_axis(value, concat->get<Index>("axis", 0))) return {};
  return concat->inputs;
}

std::string Channels::reshaped_input(const std::string& value) const {
  const Node* const node = editor_.producer(value);
  return node != nullptr && only_reshapes(*node) ? node->inputs[0] : "";
}

// Whether the node's own operands say that this axis, which is before the channels, keeps its size.
bool Channels::copies_size(const Node& reshape, Index axis, Index cut_rank) const {
  const Shape list = reshape.has_input(1) ? ints_in(editor_, reshape.inputs[1]).value_or(Shape()) : Shape();
  if (reshape.is("Reshape"))
    return axis < rank_of(list) && list[axis] == 0 && reshape.get<Index>("allowzero", 0) == 0;
  return list.size() == 1 &&
         axis < (list[0] < 0 ? list[0] + cut_rank : list[0]);  // a Squeeze or an Unsqueeze
}

// The other axes hold as many rows as before. So if all but one of them keep their sizes, that one does too.
bool Channels::is_cut(const std::string& whole, const std::string& cut, const Node& reshape) const {
  if (size(whole) < 2 || rank(cut) != rank(whole) + 1 || size(cut, -2) * size(cut) != size(whole))
    return false;
  int unknown = 0;
  for (Index axis = -rank(whole); axis < -1; ++axis) {
    const Index before = size(whole, axis);
    const Index after = size(cut, axis - 1);
    if (before == 0 || after == 0) {
      unknown += copies_size(reshape, axis + rank(whole), rank(cut)) ? 0 : 1;
    } else if (before != after) {
      return false;
    }
  }
  return unknown <= 1;
}

std::string Channels::before_cut(const std::string& value) const {
  const std::string input = reshaped_input(value);
  return !input.empty() && is_cut(input, value, *editor_.producer(value)) ? input : "";
}

std::string Channels::before_join(const std::string& value) const {
  const std::string input = reshaped_input(value);
  return !input.empty() && is_cut(value, input, *editor_.producer(value)) ? input : "";
}

const Constant* Channels::norm_scale(const Node& node) const {
  if (!node.is("RMSNormalization") && !node.is("LayerNormalization")) return nullptr;
  const TensorType vector{DType::f32, {size(node.inputs[0])}};
  const auto is_vector = [&](std::size_t i) {
    return editor_.constant(node.inputs[i]) != nullptr && editor_.constant(node.inputs[i])->type() == vector;
  };
  const bool fits = is_last_axis(node.inputs[0], node.get<Index>("axis", -1)) && vector.shape[0] > 0 &&
                    is_vector(1) && (!node.has_input(2) || is_vector(2)) && !node.has_output(1) &&
                    !node.has_output(2);
  return fits ? editor_.constant(node.inputs[1]) : nullptr;
}

bool only_reshapes(const Node& node) {
  return node.is("Reshape") || node.is("Squeeze") || node.is("Unsqueeze") || node.is("Flatten");
}

bool transposes_rows(const Node& node) {
  const Shape order = node.is("Transpose") ? node.get<Shape>("perm", {}) : Shape();
  return !order.empty() && order.back() == rank_of(order) - 1 &&
         std::ranges::is_permutation(order, all_axes(rank_of(order)));
}

std::optional<Shape> combined_order(const Shape& first, const Shape& second) {
  const bool are_orders = !first.empty() && std::ranges::is_permutation(first, all_axes(rank_of(first))) &&
                          std::ranges::is_permutation(first, second);
  return are_orders ? std::optional(permuted(first, second)) : std::nullopt;
}

const Node* element_reader(const Editor& editor, const std::string& value) {
  const Node* found = nullptr;
  for (const Node* reader : editor.readers(value)) {
    if (serves_shapes_alone(editor, *reader, value, kLongestShapeChain)) continue;
    if (found != nullptr) return nullptr;
    found = reader;
  }
  return editor.is_output(value) ? nullptr : found;
}

std::string reshape_tail(Editor& editor, const std::string& value, Index kept_axes, const Shape& sizes) {
  const Constant shape = Constant::ints(joined({Shape(kept_axes, 0), sizes}));
  return editor.add(value + "_reshaped", "Reshape", {value, editor.add_constant("sizes", shape)});
}

}  // namespace bitwright
