// Reading what a step does to the last axis of a tensor, along which a transformer's channels lie.
#pragma once

#include "graph/editor.h"
#include "rewrite/infer_types.h"

namespace bitwright {

/// `count` channels of `source`, from `first` on and `step` apart.
struct ChannelRange {
  std::string source;
  Index first = 0;
  Index step = 1;
  Index count = 0;

  bool operator==(const ChannelRange&) const = default;
};

class Channels {
 public:
  Channels(const Editor& editor, const KnownTypes& types) : editor_(editor), types_(types) {}

  /// Null if unknown.
  const KnownType* type(const std::string& value) const;
  /// -1 if unknown.
  Index rank(const std::string& value) const;
  /// The size of an axis, counted from the end; 0 if it is not fixed.
  Index size(const std::string& value, Index axis = -1) const;
  bool is_last_axis(const std::string& value, Index axis) const;

  /// What a Slice or a Split along the last axis has taken.
  std::optional<ChannelRange> range(const std::string& value) const;
  /// The inputs of a Concat along the last axis, or nothing.
  std::vector<std::string> parts(const std::string& value) const;
  /// The input of a step that only cuts the last axis in two, or "".
  std::string before_cut(const std::string& value) const;
  /// The input of a step that only joins the last two axes, or "".
  std::string before_join(const std::string& value) const;
  /// The scale of a normalization along the last axis, if it and any bias are constant vectors. Else null.
  const Constant* norm_scale(const Node& node) const;

 private:
  std::string reshaped_input(const std::string& value) const;
  bool is_cut(const std::string& whole, const std::string& cut, const Node& reshape) const;
  bool copies_size(const Node& reshape, Index axis, Index cut_rank) const;
  std::optional<ChannelRange> slice_range(const Node& slice) const;
  std::optional<ChannelRange> split_range(const Node& split, const std::string& value) const;

  const Editor& editor_;
  const KnownTypes& types_;
};

/// Whether the node keeps its input's elements in their order.
bool only_reshapes(const Node& node);
/// Whether the node is a Transpose that leaves the last axis last.
bool transposes_rows(const Node& node);
/// The order of the one Transpose that does what these two do in turn. Absent unless both list all the axes.
std::optional<Shape> combined_order(const Shape& first, const Shape& second);

/// The one node that reads the value's elements, or null. Others may read its shape, or that of a view or
/// norm of it.
const Node* element_reader(const Editor& editor, const std::string& value);

/// Adds a Reshape that keeps the first `kept_axes`, and gives the others these sizes.
std::string reshape_tail(Editor& editor, const std::string& value, Index kept_axes, const Shape& sizes);

}  // namespace bitwright
