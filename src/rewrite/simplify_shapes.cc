// Where a model has free sizes, exporters build a Reshape's target as it runs, from the sizes of some earlier
// tensor. A constant target says the same, and lets inference find the number and the size of heads.
#include <algorithm>

#include "base/input_limits.h"
#include "graph/pattern.h"
#include "rewrite/channels.h"
#include "rewrite/simplify_passes.h"

namespace bitwright {
namespace {

struct AxisOf {
  std::string value;
  Index axis = 0;

  bool operator==(const AxisOf&) const = default;
};

class SizeTracer {
 public:
  SizeTracer(const Editor& editor, const KnownTypes& types) : editor_(editor), channels_(editor, types) {}

  /// The axes whose sizes an integer or a list of them holds. Empty if that is not what it is.
  std::vector<AxisOf> sizes_in(const std::string& value, int steps = 4) const {
    const Node* const node = editor_.producer(value);
    if (node == nullptr || steps == 0) return {};
    if (node->is("Shape")) return shape_axes(*node);
    if (only_reshapes(*node)) return sizes_in(node->inputs[0], steps - 1);
    if (channels_.rank(node->has_input(0) ? node->inputs[0] : "") != 1) return {};
    std::optional<ChannelRange> range = channels_.range(value);
    const std::optional<double> index =
        node->is("Gather") ? number_in(editor_, node->inputs[1]) : std::nullopt;
    if (index && std::abs(*index) < kMostRank) range = {node->inputs[0], static_cast<Index>(*index), 1, 1};
    if (!range || range->step != 1 || range->first < 0) return {};
    const std::vector<AxisOf> sizes = sizes_in(range->source, steps - 1);
    if (range->first + range->count > std::ssize(sizes)) return {};
    return {sizes.begin() + range->first, sizes.begin() + range->first + range->count};
  }

  /// Whether the two have the same size in every run.
  bool are_equal(const AxisOf& a, const AxisOf& b) const {
    const std::vector<AxisOf> others = lineage(b);
    return std::ranges::any_of(lineage(a),
                               [&](const AxisOf& each) { return std::ranges::count(others, each) > 0; });
  }

 private:
  std::vector<AxisOf> shape_axes(const Node& shape) const {
    const Index rank = std::max<Index>(channels_.rank(shape.inputs[0]), 0);
    const auto position = [&](Index i) { return std::clamp<Index>(i < 0 ? i + rank : i, 0, rank); };
    std::vector<AxisOf> axes;
    for (Index axis = position(shape.get<Index>("start", 0)); axis < position(shape.get<Index>("end", rank));
         ++axis)
      axes.push_back({shape.inputs[0], axis});
    return axes;
  }

  // The axis itself, and the nearest few that it has its size from.
  std::vector<AxisOf> lineage(const AxisOf& last) const {
    constexpr std::size_t kLongest = 16;
    std::vector<AxisOf> axes = {last};
    while (const std::optional<AxisOf> earlier = axes.size() < kLongest ? parent(axes.back()) : std::nullopt)
      axes.push_back(*earlier);
    return axes;
  }

  std::optional<AxisOf> parent(const AxisOf& child) const {
    const auto& [value, axis] = child;
    const Node* const node = editor_.producer(value);
    const Index rank = channels_.rank(value);
    if (node == nullptr || axis >= rank) return std::nullopt;
    if (node->is("Transpose") && rank_of(node->get<Shape>("perm", {})) == rank)
      return AxisOf{node->inputs[0], node->get<Shape>("perm", {})[axis]};
    if (node->is("Reshape")) {
      const Shape target = ints_in(editor_, node->inputs[1]).value_or(Shape());
      const bool keeps =
          rank_of(target) == rank && target[axis] == 0 && node->get<Index>("allowzero", 0) == 0;
      return keeps ? std::optional(AxisOf{node->inputs[0], axis}) : std::nullopt;
    }
    if (node->is("Add") || node->is("Mul")) return broadcast_parent(*node, axis - rank);
    const bool changes_channels_alone = (node->is("MatMul") && channels_.rank(node->inputs[1]) == 2) ||
                                        channels_.range(value) ||
                                        (node->op.ends_with("Normalization") && node->outputs[0] == value);
    if (!changes_channels_alone || axis == rank - 1 || channels_.rank(node->inputs[0]) != rank)
      return std::nullopt;
    return AxisOf{node->inputs[0], axis};
  }

  // `axis` counts from the end.
  std::optional<AxisOf> broadcast_parent(const Node& node, Index axis) const {
    for (const int side : {0, 1}) {
      const std::string& other = node.inputs[1 - side];
      const Index position = channels_.rank(node.inputs[side]) + axis;
      const bool is_repeated = channels_.rank(other) >= 0 &&
                               (channels_.rank(other) + axis < 0 || channels_.size(other, axis) == 1);
      if (is_repeated && position >= 0) return AxisOf{node.inputs[side], position};
    }
    return std::nullopt;
  }

  const Editor& editor_;
  Channels channels_;
};

}  // namespace

bool fix_reshape_target(Editor& editor, const Node& node, const KnownTypes& types) {
  const Node* const list = node.is("Reshape") ? editor.producer(node.inputs[1], "Concat") : nullptr;
  if (list == nullptr) return false;
  const SizeTracer tracer(editor, types);
  Shape target;
  for (const std::string& part : list->inputs) {
    if (const std::optional<Shape> sizes = ints_in(editor, part)) {
      if (std::ranges::count(*sizes, 0) > 0) return false;
      target.insert(target.end(), sizes->begin(), sizes->end());
      continue;
    }
    const std::vector<AxisOf> sizes = tracer.sizes_in(part);
    if (sizes.empty()) return false;
    for (const AxisOf& size : sizes) {
      if (!tracer.are_equal(size, {node.inputs[0], rank_of(target)})) return false;
      target.push_back(0);
    }
  }
  editor.replace(
      node,
      {"Reshape", {node.inputs[0], editor.add_constant("sizes", Constant::ints(target))}, node.outputs});
  return true;
}

}  // namespace bitwright
