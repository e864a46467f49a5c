// Scores are sums over a head's channels, so queries and keys may both have theirs in any one order. Putting
// channels i and i + width / 2 side by side turns rotate-half RoPE into one of neighbours.
#include <algorithm>

#include "ops/operands.h"
#include "quantize/prepare/passes.h"
#include "rewrite/flow.h"
#include "rewrite/pick_channels.h"
#include "rewrite/rotation_match.h"
#include "rewrite/simplify.h"

namespace bitwright {
namespace {

// The way from a projection to its rotation. Each order lists, for each new channel, the old one.
struct Projection {
  struct Norm {
    const Node* node;
    Shape order;
  };
  std::vector<Norm> norms;
  /// A Split along another axis than the last, of which the rotation takes one part.
  struct Part {
    Index axis;  // from the end
    Index first;
    Index end;
  };
  std::optional<Part> part;  // until the Reshape that made that axis
  Layer layer;
  Shape order;
};

// The same order in each run of `order.size()` among `count` channels.
Shape repeated_order(const Shape& order, Index count) {
  Shape result;
  for (Index i = 0; i < count; ++i) result.push_back(i - i % rank_of(order) + order[i % rank_of(order)]);
  return result;
}

class RotationTracer {
 public:
  RotationTracer(const Editor& editor, const KnownTypes& types)
      : editor_(editor), types_(types), channels_(editor, types) {}

  /// The MatMul that sums over the rotated channels, if that is their only use. A cache is another use.
  const Node* scores_after(const RotationMatch& found) const {
    std::string value = found.last->outputs[0];
    Index axis = -1;
    while (const Node* const node = element_reader(editor_, value)) {
      if (node->is("MatMul")) return axis == (node->inputs[0] == value ? -1 : -2) ? node : nullptr;
      const std::string& result = node->outputs[0];
      if (node->is("Transpose")) {
        const auto order = node->get<Shape>("perm", {});
        axis = std::ranges::find(order, axis + rank_of(order)) - order.end();
      } else if (!keeps_channels(*node, value, axis)) {
        return nullptr;
      }
      if (axis == 0 || channels_.size(result, axis) != found.size) return nullptr;
      value = result;
    }
    return nullptr;
  }

  /// Fails if anything else would see the new order.
  std::optional<Projection> projection_before(const RotationMatch& found) const {
    if (!feeds_only(found)) return std::nullopt;
    Projection way{.order = places_in_halves(found.width)};
    for (Index i = found.width; i < found.size; ++i) way.order.push_back(i);
    for (std::string value = found.x; const Node* const node = editor_.producer(value);
         value = node->inputs[0]) {
      if (std::optional<Layer> layer = linear_layer_giving(editor_, types_, value)) {
        way.layer = *std::move(layer);
        return way.part ? std::nullopt : std::optional(way);
      }
      if (!pass_upstream(*node, value, way)) break;
    }
    return std::nullopt;
  }

 private:
  bool is_number(const std::string& value) const {
    const KnownType* const type = channels_.type(value);
    return type != nullptr && type->fixed_shape() == Shape(type->rank(), 1);
  }

  // With the axis as long as before, and the sizes after it the same.
  bool keeps_channels(const Node& node, const std::string& value, Index axis) const {
    if (node.is("Mul") || node.is("Div")) return is_number(node.inputs[node.inputs[0] == value ? 1 : 0]);
    if (!only_reshapes(node) && !node.is("Expand")) return false;
    return axis == -1 || (axis == -2 && channels_.size(value) == channels_.size(node.outputs[0]));
  }

  // Whether every way on from x ends in the rotation's last node.
  bool feeds_only(const RotationMatch& found) const {
    constexpr std::size_t kMostValues = 32;
    std::vector<std::string> values = {found.x};
    for (std::size_t i = 0; i < values.size(); ++i) {
      const std::string value = values[i];
      if (i == kMostValues || editor_.is_output(value) || value == found.cos || value == found.sin)
        return false;
      for (const Node* reader : editor_.readers(value)) {
        if (reader == found.last || reader->is("Shape")) continue;
        for (const std::string& result : reader->outputs) {
          if (std::ranges::count(values, result) == 0) values.push_back(result);
        }
      }
    }
    return true;
  }

  // Of a packed projection, the other readers must take other channels.
  bool owns_range(const Node& cut, const ChannelRange& own) const {
    const auto stays_apart = [&](const Node* reader) {
      if (reader == &cut || reader->is("Shape")) return true;
      const std::optional<ChannelRange> other =
          reader->is("Slice") ? channels_.range(reader->outputs[0]) : std::nullopt;
      return other && other->step == 1 &&
             (other->first >= own.first + own.count || other->first + other->count <= own.first);
    };
    return !editor_.is_output(own.source) && std::ranges::all_of(editor_.readers(own.source), stays_apart);
  }

  bool pass_range(const Node& cut, const ChannelRange& range, Projection& way) const {
    if (range.step != 1 || !owns_range(cut, range)) return false;
    Shape order = all_axes(channels_.size(range.source));
    for (Index i = 0; i < range.count; ++i) order[range.first + i] = range.first + way.order[i];
    way.order = std::move(order);
    return true;
  }

  // As when a projection is reshaped to [batch, tokens, 3, heads, size], and then split.
  bool pass_split(const Node& split, const std::string& value, Projection& way) const {
    const Index rank = channels_.rank(value);
    Projection::Part part{normalize_axis(split.get<Index>("axis", 0), rank) - rank, 0, 0};
    for (const std::string& output : split.outputs) {
      part.first = std::exchange(part.end, part.end + channels_.size(output, part.axis));
      if (part.end == part.first || output == value) break;
    }
    way.part = part;
    return part.axis < -1 && part.end > part.first;
  }

  bool pass_reshape(const Node& node, Projection& way) const {
    const Index size = channels_.size(node.inputs[0]);
    if (size == 0 || size % rank_of(way.order) != 0) return false;
    way.order = repeated_order(way.order, size);
    if (!way.part) return true;
    const auto [axis, first, end] = *std::exchange(way.part, std::nullopt);
    const Index length = channels_.size(node.outputs[0], axis);
    Index inner = 1;
    for (Index i = axis + 1; i < 0; ++i) inner *= channels_.size(node.outputs[0], i);
    if (length * inner == 0 || size % (length * inner) != 0) return false;
    for (Index i = 0; i < size; ++i) {
      if (i / inner % length < first || i / inner % length >= end) way.order[i] = i;
    }
    return true;
  }

  // Makes `way` hold for the node's input.
  bool pass_upstream(const Node& node, const std::string& value, Projection& way) const {
    if (const std::optional<ChannelRange> range = channels_.range(value))
      return !way.part && pass_range(node, *range, way);
    if (!node.has_input(0) || element_reader(editor_, node.inputs[0]) != &node) return false;
    if (only_reshapes(node)) return pass_reshape(node, way);
    if (transposes_rows(node)) {
      const auto order = node.get<Shape>("perm", {});
      if (way.part) way.part->axis = order[way.part->axis + rank_of(order)] - rank_of(order);
      return true;
    }
    if (way.part) return false;
    if (node.is("Split")) return pass_split(node, value, way);
    if (node.is("Mul") || node.is("Div")) return is_number(node.inputs[1]);
    way.norms.push_back({&node, way.order});
    return channels_.norm_scale(node) != nullptr;
  }

  const Editor& editor_;
  const KnownTypes& types_;
  Channels channels_;
};

class RopeWriter {
 public:
  RopeWriter(Editor& editor, const KnownTypes& types) : editor_(editor), rotations_(editor, types) {}

  /// Queries and keys may come from one layer, so their orders are gathered first.
  void permute(const std::vector<Projection>& ways) {
    std::map<std::string, std::pair<Layer, Shape>> layers;
    for (const Projection& way : ways) {
      for (const auto& [norm, order] : way.norms) {
        for (std::size_t i = 1; i < norm->inputs.size() && norm->has_input(i); ++i) {
          const Constant vector = pick_channels({*editor_.constant(norm->inputs[i])}, 0, order);
          editor_.set_input(*norm, i, editor_.add_constant(norm->inputs[i], vector));
        }
      }
      const auto [entry, is_new] = layers.try_emplace(way.layer.output, way.layer, way.order);
      if (!is_new) entry->second.second = permuted(entry->second.second, way.order);
    }
    for (const auto& [output, job] : layers) {
      renamed_[output] = add_reordered_layer(editor_, {job.first}, job.second);
      editor_.bypass(*editor_.producer(output), renamed_[output]);
    }
  }

  /// Spells the rotation anew, for neighbours. A product by the matrix is a layer called `name`.
  void rewrite(RotationMatch found, bool by_matrix, const std::string& name) {
    if (renamed_.contains(found.x)) found.x = renamed_[found.x];
    std::string x = rotations_.input(found);
    std::string rest;
    if (found.width < found.size) std::tie(x, rest) = split(x, {found.width, found.size - found.width});
    const auto times = [&](const std::string& value, const std::string& table) {
      return editor_.add(value + "_term", "Mul",
                         {value, rotations_.table(found, table, Pairing::neighbours)});
    };
    const std::string turned = by_matrix ? turn_by_matrix(x, found, name) : turn_by_moving(x, found);
    Node result{"Add", {times(x, found.cos), times(turned, found.sin)}};
    if (!rest.empty())
      result = {
          "Concat", {editor_.add(x + "_rotated", "Add", result.inputs), rest}, {}, {{"axis", Index{-1}}}};
    rotations_.replace(found, std::move(result));
  }

 private:
  std::pair<std::string, std::string> split(const std::string& x, const Shape& sizes) {
    const Node& node = editor_.add({"Split",
                                    {x, editor_.add_constant("sizes", Constant::ints(sizes))},
                                    {editor_.fresh_name(x + "_part"), editor_.fresh_name(x + "_part")},
                                    {{"axis", Index{-1}}}});
    return {node.outputs[0], node.outputs[1]};
  }

  std::string turn_by_moving(const std::string& x, const RotationMatch& found) {
    const auto [a, b] = split(reshape_tail(editor_, x, found.rank - 1, {found.width / 2, 2}), {1, 1});
    const std::string pairs = editor_.add(
        x + "_turned", "Concat", {editor_.add(b + "_negated", "Neg", {b}), a}, {{"axis", Index{-1}}});
    return reshape_tail(editor_, pairs, found.rank - 1, {found.width});
  }

  std::string turn_by_matrix(const std::string& x, const RotationMatch& found, const std::string& name) {
    if (editor_.constant(matrix_) == nullptr)
      matrix_ = editor_.add_constant("pair_rotation", pair_rotation());
    const std::string tiles =
        reshape_tail(editor_, x, found.rank - 1, {found.width / kRotationTile, kRotationTile});
    Node product{
        "MatMul", {tiles, matrix_}, {editor_.fresh_name(x + "_turned")}, {}, editor_.fresh_name(name)};
    product.metadata.emplace(kLayerNamesKey, name);
    return reshape_tail(editor_, editor_.add(std::move(product)).outputs[0], found.rank - 1, {found.width});
  }

  Editor& editor_;
  RotationEditor rotations_;
  std::map<std::string, std::string> renamed_;  // the results of permuted layers
  std::string matrix_;
};

// After the projection, where there is one.
std::string rotation_name(const Editor& editor, const KnownTypes& types, const Flow& flow,
                          const RotationMatch& found) {
  for (const Node* end : flow.upstream(found.x, kMoves | kNorms | kScales).ends) {
    if (const std::optional<Layer> layer = linear_layer_giving(editor, types, node_id(*end)))
      return layer->name + ".rope";
  }
  return found.last->outputs[0] + ".rope";
}

}  // namespace

void pair_rotations(Editor& editor, const KnownTypes& types, bool by_matrix, Unprepared& left) {
  const std::vector<RotationMatch> rotations = find_rotations(editor, types);
  const RotationTracer tracer(editor, types);
  const Flow flow(editor, types);
  std::vector<std::string> names;
  std::unordered_set<const RotationMatch*> paired;
  std::unordered_map<const Node*, std::pair<const RotationMatch*, Projection>> first_operands;  // by product
  std::vector<Projection> ways;
  for (const RotationMatch& found : rotations) {
    names.push_back(rotation_name(editor, types, flow, found));
    const Node* const scores = found.pairing == Pairing::halves ? tracer.scores_after(found) : nullptr;
    const std::optional<Projection> way = scores != nullptr ? tracer.projection_before(found) : std::nullopt;
    if (!way) continue;
    const auto [entry, is_first] = first_operands.try_emplace(scores, &found, *way);
    const auto& [other, other_way] = entry->second;
    if (is_first || other->width != found.width || other->size != found.size) continue;
    paired.insert({other, &found});
    ways.insert(ways.end(), {other_way, *way});
  }

  RopeWriter writer(editor, types);
  writer.permute(ways);
  for (std::size_t i = 0; i < rotations.size(); ++i) {
    const RotationMatch& found = rotations[i];
    const bool fits_matrix = found.width % kRotationTile == 0;
    if (found.pairing == Pairing::halves && !paired.contains(&found)) {
      left["RoPE is not turned into pairs, as its channels are cached, shared, or not a float layer's"]
          .push_back(describe(*found.last));
      continue;
    }
    if (by_matrix && !fits_matrix) {
      left[text("RoPE uses no matrix, as its width is not a multiple of {}", kRotationTile)].push_back(
          describe(*found.last));
    }
    if (found.pairing == Pairing::halves || (by_matrix && fits_matrix))
      writer.rewrite(found, by_matrix && fits_matrix, names[i]);
  }
}

}  // namespace bitwright
