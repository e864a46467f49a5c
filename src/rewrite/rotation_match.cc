// A rotation is spelled in one of two ways, with a and b the two members of each pair:
//  - whole heads: x * cos + turned(x) * sin, where turned(x) joins -b and a, or is a product by a matrix;
//  - by members: a * cos - b * sin and a * sin + b * cos are joined, or scattered into an empty tensor.
#include "rewrite/rotation_match.h"

#include <algorithm>
#include <array>

#include "graph/pattern.h"
#include "ops/operands.h"
#include "ops/registry.h"
#include "rewrite/flow.h"
#include "rewrite/pick_channels.h"

namespace bitwright {
namespace {

using MaybeRotation = std::optional<RotationMatch>;

// Checks that the indices of a ScatterND name every second channel.
class ScatterIndices {
 public:
  ScatterIndices(const Editor& editor, const Channels& channels) : editor_(editor), channels_(channels) {}

  /// Whether `indices` lists every position of `shape` in order, with 2 * i + `first` for its last index i.
  bool alternate(const std::string& indices, const Shape& shape, Index first) const {
    const Index rank = rank_of(shape);
    const KnownType* const type = channels_.type(indices);
    if (type == nullptr || type->dtype != DType::i64 || type->fixed_shape() != joined({shape, {rank}}))
      return false;
    const std::vector<std::string> parts = channels_.parts(indices);
    const bool is_joined = std::ssize(parts) == rank;
    for (Index axis = 0; axis < rank; ++axis) {
      const std::optional<Tensor> values = is_joined ? unexpanded(parts[axis]) : evaluated(indices);
      const bool is_last = axis == rank - 1;
      if (!values || !count_up(*values, shape, axis, is_last ? first : 0, is_last ? 2 : 1)) return false;
    }
    return true;
  }

 private:
  // Folding leaves a long Range for the run.
  std::optional<Tensor> evaluated(const std::string& value, int steps = 3) const {
    if (const Constant* const constant = editor_.constant(value)) return constant->load();
    const Node* const node = editor_.producer(value);
    if (node == nullptr || steps == 0 || !(node->is("Range") || only_reshapes(*node))) return std::nullopt;
    std::vector<Tensor> inputs;
    for (const std::string& input : node->inputs) {
      const std::optional<Tensor> tensor = evaluated(input, steps - 1);
      if (!tensor) return std::nullopt;
      inputs.push_back(*tensor);
    }
    return compute(node->op, inputs, node->attributes);
  }

  // One index of each position, as [..., 1], with the axes along which it is repeated left at size 1.
  std::optional<Tensor> unexpanded(const std::string& part) const {
    const Node* const expand = editor_.producer(channels_.before_cut(part), "Expand");
    if (expand == nullptr) return evaluated(part);
    const std::optional<Tensor> values = evaluated(expand->inputs[0]);
    if (!values) return std::nullopt;
    const Shape ones(channels_.rank(expand->outputs[0]) - rank_of(values->shape()), 1);
    return values->reshaped(joined({ones, values->shape(), {1}}));
  }

  // `values` is [..., 1] or [..., rank], and broadcasts against `shape` in its other axes.
  static bool count_up(const Tensor& values, const Shape& shape, Index axis, Index first, Index step) {
    const Shape& sizes = values.shape();
    if (sizes.size() != shape.size() + 1 || sizes[axis] != shape[axis]) return false;
    const Index inner = element_count(sizes, axis + 1, rank_of(sizes));
    const std::span<const Index> found = values.values<Index>();
    for (Index i = sizes.back() > 1 ? axis : 0; i < values.size(); i += sizes.back()) {
      if (found[i] != first + step * (i / inner % shape[axis])) return false;
    }
    return true;
  }

  const Editor& editor_;
  const Channels& channels_;
};

class RotationMatcher {
 public:
  RotationMatcher(const Editor& editor, const KnownTypes& types)
      : editor_(editor), channels_(editor, types) {}

  MaybeRotation at(const Node& node) const {
    if (!node.is("Add") && !node.is("Concat") && !node.is("ScatterND")) return std::nullopt;
    const KnownType* const type = channels_.type(node.outputs[0]);
    if (type == nullptr || type->dtype != DType::f32) return std::nullopt;
    MaybeRotation found = partial(node.outputs[0]);
    if (!found) found = full(node.outputs[0]);
    if (!found) return std::nullopt;
    found->rank = channels_.rank(found->x) - (found->x_is_paired ? 1 : 0);
    found->last = &node;
    const bool keeps_rank = type->rank() == found->rank + (found->result_is_paired ? 1 : 0);
    return keeps_rank ? found : std::nullopt;
  }

 private:
  // The channels that one member of each pair takes. The source may be [..., pairs, 2].
  struct Member {
    ChannelRange range;
    bool is_paired = false;
  };

  std::optional<Member> member_of_paired(const std::string& source, Index which) const {
    const Index pairs = channels_.size(source, -2);
    if (channels_.size(source) != 2 || pairs == 0) return std::nullopt;
    const std::string flat = channels_.before_cut(source);
    return Member{{flat.empty() ? source : flat, which, 2, pairs}, flat.empty()};
  }

  // Of a value [..., pairs, 1].
  std::optional<Member> column_member(const std::string& value) const {
    if (const std::string flat = channels_.before_cut(value); !flat.empty()) return member(flat);
    const std::optional<ChannelRange> range = channels_.range(value);
    return range && range->count == 1 ? member_of_paired(range->source, range->first) : std::nullopt;
  }

  // Of a value [..., pairs].
  std::optional<Member> member(const std::string& value) const {
    if (const std::optional<ChannelRange> range = channels_.range(value)) return Member{*range};
    if (const Node* const gather = editor_.producer(value, "Gather")) {
      const std::optional<double> index = number_in(editor_, gather->inputs[1]);
      if (!index || channels_.rank(gather->inputs[1]) != 0 ||
          !channels_.is_last_axis(gather->inputs[0], gather->get<Index>("axis", 0))) {
        return std::nullopt;
      }
      return member_of_paired(gather->inputs[0], static_cast<Index>(*index));
    }
    const std::optional<ChannelRange> range = channels_.range(channels_.before_join(value));
    return range && range->count == 1 ? member_of_paired(range->source, range->first) : std::nullopt;
  }

  // Fills in all that says what x is.
  MaybeRotation pair_up(const std::optional<Member>& a, const std::optional<Member>& b,
                        Pairing pairing) const {
    if (!a || !b) return std::nullopt;
    const std::string& x = a->range.source;
    const Index pairs = a->range.count;
    const bool is_halves = pairing == Pairing::halves;
    const Index step = is_halves ? 1 : 2;
    if (pairs < 2 || a->range != ChannelRange{x, 0, step, pairs} || b->is_paired != a->is_paired ||
        b->range != ChannelRange{x, is_halves ? pairs : 1, step, pairs}) {
      return std::nullopt;
    }
    return RotationMatch{.x = x,
                         .size = a->is_paired ? 2 * pairs : channels_.size(x),
                         .width = 2 * pairs,
                         .pairing = pairing,
                         .x_is_paired = a->is_paired};
  }

  std::string negated(const std::string& value) const {
    const Node* const node = editor_.producer(value, "Neg");
    return node != nullptr ? node->inputs[0] : "";
  }

  MaybeRotation turned_by_matrix(const std::string& value) const {
    const std::string tiles = channels_.before_join(value);
    const Node* const product = editor_.producer(tiles.empty() ? value : tiles);
    if (product == nullptr || !rotates_pairs(editor_, *product)) return std::nullopt;
    const std::string x = tiles.empty() ? product->inputs[0] : channels_.before_cut(product->inputs[0]);
    const Index size = channels_.size(value);
    if (size == 0 || channels_.size(x) != size) return std::nullopt;
    return RotationMatch{.x = x, .size = size, .width = size, .pairing = Pairing::neighbours};
  }

  MaybeRotation turned(const std::string& value) const {
    if (const std::vector<std::string> halves = channels_.parts(value); halves.size() == 2)
      return pair_up(member(halves[1]), member(negated(halves[0])), Pairing::halves);
    const std::vector<std::string> columns = channels_.parts(channels_.before_join(value));
    if (columns.size() != 2 || channels_.size(columns[0]) != 1 || channels_.size(columns[1]) != 1)
      return turned_by_matrix(value);
    const std::optional<Member> b = negated(columns[0]).empty()
                                        ? member(negated(channels_.before_cut(columns[0])))
                                        : column_member(negated(columns[0]));
    return pair_up(column_member(columns[1]), b, Pairing::neighbours);
  }

  // The other factor of a product that has `factor`, or "".
  std::string cofactor(const std::string& product, const std::string& factor) const {
    const Node* const node = editor_.producer(product, "Mul");
    if (node == nullptr || std::ranges::count(node->inputs, factor) == 0) return "";
    return node->inputs[node->inputs[0] == factor ? 1 : 0];
  }

  std::vector<std::string> factors(const std::string& product) const {
    const Node* const node = editor_.producer(product, "Mul");
    return node != nullptr ? node->inputs : std::vector<std::string>();
  }

  MaybeRotation by_whole_heads(const Node& sum) const {
    for (const int side : {0, 1}) {
      for (const std::string& factor : factors(sum.inputs[side])) {
        MaybeRotation found = turned(factor);
        if (!found || found->x_is_paired || found->width != found->size) continue;
        found->cos = cofactor(sum.inputs[1 - side], found->x);
        found->sin = cofactor(sum.inputs[side], factor);
        if (!found->cos.empty()) return found;
      }
    }
    return std::nullopt;
  }

  Index broadcast_axes(const std::string& value) const {
    const KnownType* const type = channels_.type(value);
    return type != nullptr ? std::ranges::count(type->shape, 1) - type->rank() : 0;
  }

  // The formula is symmetric in (a, b) and (cos, sin). If both could be members, x is the larger.
  MaybeRotation by_members(const std::string& first, const std::string& second, Pairing pairing) const {
    const Node* const difference = editor_.producer(first, "Sub");
    const Node* const sum = editor_.producer(second, "Add");
    if (difference == nullptr || sum == nullptr) return std::nullopt;
    MaybeRotation best;
    for (const std::string& a : factors(difference->inputs[0])) {
      for (const std::string& b : factors(difference->inputs[1])) {
        MaybeRotation found = pair_up(member(a), member(b), pairing);
        if (!found) continue;
        found->cos = cofactor(difference->inputs[0], a);
        found->sin = cofactor(difference->inputs[1], b);
        found->tables_by_pair = true;
        const auto has_terms = [&](int side) {
          return cofactor(sum->inputs[side], a) == found->sin &&
                 cofactor(sum->inputs[1 - side], b) == found->cos;
        };
        if ((has_terms(0) || has_terms(1)) && (!best || broadcast_axes(found->x) < broadcast_axes(best->x)))
          best = found;
      }
    }
    return best;
  }

  // out[..., 0::2] = first; out[..., 1::2] = second. The older exporter indexes every element. The newer one
  // moves the channels to the front, and indexes those.
  MaybeRotation scattered(const Node& odd) const {
    const Node* const even = editor_.producer(odd.inputs[0], "ScatterND");
    if (even == nullptr) return std::nullopt;
    std::array<std::string, 2> updates = {even->inputs[2], odd.inputs[2]};
    std::array<Shape, 2> orders;
    for (const int i : {0, 1}) {
      const Node* const transpose = editor_.producer(updates[i], "Transpose");
      if (transpose == nullptr) continue;
      updates[i] = transpose->inputs[0];
      orders[i] = transpose->get<Shape>("perm", {});
      if (orders[i].empty() || !channels_.is_last_axis(updates[i], orders[i][0])) return std::nullopt;
    }
    MaybeRotation found = by_members(updates[0], updates[1], Pairing::neighbours);
    const KnownType* const target = channels_.type(odd.outputs[0]);
    if (!found || orders[0] != orders[1] || target == nullptr || target->rank() == 0) return std::nullopt;
    Shape indexed =
        orders[0].empty() ? target->fixed_shape().value_or(Shape{0}) : Shape{target->shape[0].value_or(0)};
    if (indexed.back() != found->width) return std::nullopt;
    indexed.back() /= 2;
    const ScatterIndices indices(editor_, channels_);
    const auto fills = [&](const Node& scatter, Index first) {
      return scatter.get<std::string>("reduction", "none") == "none" &&
             indices.alternate(scatter.inputs[1], indexed, first);
    };
    found->result_order = orders[0];
    return fills(*even, 0) && fills(odd, 1) ? found : std::nullopt;
  }

  // A value that holds the turned channels alone, which need not be all of x's.
  MaybeRotation core(const std::string& value) const {
    if (const Node* const sum = editor_.producer(value, "Add")) return by_whole_heads(*sum);
    if (const Node* const scatter = editor_.producer(value, "ScatterND")) return scattered(*scatter);
    const std::vector<std::string> parts = channels_.parts(value);
    if (parts.size() != 2) return std::nullopt;
    if (channels_.size(value) != 2) return by_members(parts[0], parts[1], Pairing::halves);
    MaybeRotation found =
        by_members(channels_.before_cut(parts[0]), channels_.before_cut(parts[1]), Pairing::neighbours);
    if (found) found->result_is_paired = true;
    return found;
  }

  MaybeRotation full(const std::string& value) const {
    const MaybeRotation found = core(value);
    return found && found->width == found->size ? found : std::nullopt;
  }

  MaybeRotation partial(const std::string& value) const {
    const std::vector<std::string> parts = channels_.parts(value);
    const std::optional<ChannelRange> rest = parts.size() >= 2 ? channels_.range(parts.back()) : std::nullopt;
    if (!rest || parts.size() > 3) return std::nullopt;
    const std::string paired = channels_.before_join(parts[0]);
    MaybeRotation found = parts.size() == 3 ? by_members(parts[0], parts[1], Pairing::halves)
                                            : core(paired.empty() ? parts[0] : paired);
    if (!found || found->x_is_paired || !found->result_order.empty() ||
        found->result_is_paired == paired.empty())
      return std::nullopt;
    const std::string& x = rest->source;
    const Index size = channels_.size(x);
    if (*rest != ChannelRange{x, found->width, 1, size - found->width}) return std::nullopt;
    if (found->x != x && channels_.range(found->x) != ChannelRange{x, 0, 1, found->width})
      return std::nullopt;
    found->x = x;
    found->size = size;
    found->result_is_paired = false;
    return found;
  }

  const Editor& editor_;
  Channels channels_;
};

}  // namespace

std::vector<RotationMatch> find_rotations(Editor& editor, const KnownTypes& types) {
  const RotationMatcher matcher(editor, types);
  std::vector<RotationMatch> matches;
  std::unordered_set<std::string> within_partial;
  editor.for_each_node([&](const Node& node) {
    const MaybeRotation found = node.has_output(0) ? matcher.at(node) : std::nullopt;
    if (!found) return;
    matches.push_back(*found);
    if (found->width == found->size) return;
    within_partial.insert(node.inputs[0]);
    within_partial.insert(Channels(editor, types).before_join(node.inputs[0]));
  });
  std::erase_if(matches,
                [&](const RotationMatch& found) { return within_partial.contains(found.last->outputs[0]); });
  return matches;
}

Shape places_in_halves(Index width) {
  Shape places;
  for (Index i = 0; i < width; ++i) places.push_back(i / 2 + i % 2 * (width / 2));
  return places;
}

std::string RotationEditor::input(const RotationMatch& found) {
  return found.x_is_paired ? reshape_tail(editor_, found.x, found.rank - 1, {found.size}) : found.x;
}

std::string RotationEditor::table(const RotationMatch& found, const std::string& name, Pairing pairing) {
  const Index entries = found.tables_by_pair ? found.width / 2 : found.width;
  Shape taken = pairing == found.pairing ? all_axes(found.width) : places_in_halves(found.width);
  for (Index i = 0; i < found.width && found.tables_by_pair; ++i)
    taken[i] = pairing == Pairing::halves ? i % entries : i / 2;
  std::string& table = tables_[{name, taken}];
  if (editor_.producer(table) != nullptr || editor_.constant(table) != nullptr) return table;
  const auto add_list = [&](const Shape& list) {
    return editor_.add_constant("entries", Constant::ints(list));
  };
  const bool is_whole = channels_.size(name) == entries;
  if (const Constant* const constant = editor_.constant(name); constant != nullptr && is_whole) {
    const Constant picked = pick_channels({*constant}, rank_of(constant->shape()) - 1, taken);
    return table = picked.identity() == constant->identity() ? name : editor_.add_constant(name, picked);
  }
  table = is_whole ? name : editor_.add(name + "_wide", "Expand", {name, add_list({entries})});
  if (taken != all_axes(found.width))
    table = editor_.add(name + "_by_channel", "Gather", {table, add_list(taken)}, {{"axis", Index{-1}}});
  return table;
}

void RotationEditor::replace(const RotationMatch& found, Node result) {
  const Node* last = found.last;
  Shape order = found.result_order;
  const Node* const next = order.empty() ? nullptr : editor_.sole_reader(last->outputs[0], "Transpose");
  if (next != nullptr && std::ranges::is_permutation(next->get<Shape>("perm", {}), order)) {
    order = permuted(order, next->get<Shape>("perm", {}));
    last = next;
  }
  if (found.result_is_paired || !std::ranges::is_sorted(order)) {
    result.outputs = {editor_.fresh_name(last->outputs[0] + "_turned")};
    const std::string y = editor_.add(std::move(result)).outputs[0];
    if (found.result_is_paired) {
      const Shape sizes = joined({Shape(found.rank - 1, 0), {found.size / 2, 2}});
      result = {"Reshape", {y, editor_.add_constant("sizes", Constant::ints(sizes))}};
    } else {
      result = {"Transpose", {y}, {}, {{"perm", order}}};
    }
  }
  result.outputs = last->outputs;
  editor_.replace(*last, std::move(result));
}

}  // namespace bitwright
