#include "runtime/lower/caches.h"

#include <algorithm>

#include "graph/pattern.h"
#include "ops/fused/append.h"
#include "ops/operands.h"
#include "rewrite/channels.h"
#include "runtime/execute/program.h"

namespace bitwright {
namespace {

constexpr Index kHeadsRank = 4;
constexpr Index kHeadsAxis = 1;
constexpr Index kTokensAxis = 2;

// A number, times the size of one of a tensor's axes if it names one.
struct AxisMultiple {
  Index factor = 1;
  std::optional<Index> axis = {};

  bool operator==(const AxisMultiple&) const = default;
};
using AxisMultiples = std::vector<AxisMultiple>;

// Follows arithmetic on the sizes of one tensor of heads.
class HeadSizes {
 public:
  HeadSizes(const Editor& editor, const KnownTypes& types, const std::string& heads)
      : editor_(editor), heads_(heads) {
    // A cache has the sizes that its past declares, even where those of the added tokens are not known.
    const Node* const maker = editor.producer(heads);
    const bool is_cache = maker != nullptr && maker->op == "Append" &&
                          (maker->get<Index>("axis", 0) + kHeadsRank) % kHeadsRank == kTokensAxis;
    const auto type = types.find(is_cache ? maker->inputs[kAppendPast] : heads);
    if (type == types.end() || type->second.rank() != kHeadsRank) return;
    for (Index axis = 0; axis < kHeadsRank; ++axis) {
      const std::optional<Index> size =
          is_cache && axis == kTokensAxis ? std::nullopt : type->second.shape[axis];
      own_.push_back(size ? AxisMultiple{*size} : AxisMultiple{1, axis});
    }
  }

  /// Empty unless the tensor is known to have the rank of heads.
  const AxisMultiples& own() const { return own_; }

  /// What an integer or a list of them holds. Empty if that is anything else.
  AxisMultiples in(const std::string& value, int steps = 8) const {
    if (const std::optional<Shape> numbers = ints_in(editor_, value)) {
      AxisMultiples sizes;
      for (const Index number : *numbers) sizes.push_back({number});
      return sizes;
    }
    const Node* const node = editor_.producer(value);
    return node != nullptr && node->has_input(0) && steps > 0 ? result_of(*node, steps - 1) : AxisMultiples();
  }

 private:
  AxisMultiples result_of(const Node& node, int steps) const {
    if (node.is("Shape") && node.inputs[0] == heads_) {
      const auto position = [](Index i) {
        return std::clamp<Index>(i < 0 ? i + kHeadsRank : i, 0, kHeadsRank);
      };
      const Index start = position(node.get<Index>("start", 0));
      return {own_.begin() + start,
              own_.begin() + std::max(start, position(node.get<Index>("end", kHeadsRank)))};
    }
    if (only_reshapes(node)) return in(node.inputs[0], steps);
    if (node.is("Concat")) return joined_sizes(node, steps);
    if (node.is("Gather")) return picked(in(node.inputs[0], steps), ints_in(editor_, node.inputs[1]));
    if (node.is("Mul")) return product(in(node.inputs[0], steps), in(node.inputs[1], steps));
    return node.is("Where") ? with_ones_for_kept_sizes(node, steps) : AxisMultiples();
  }

  AxisMultiples joined_sizes(const Node& concat, int steps) const {
    AxisMultiples sizes;
    for (const std::string& input : concat.inputs) {
      const AxisMultiples part = in(input, steps);
      if (part.empty() || sizes.size() > kHeadsRank) return {};
      sizes.insert(sizes.end(), part.begin(), part.end());
    }
    return sizes;
  }

  static AxisMultiples picked(const AxisMultiples& sizes, const std::optional<Shape>& index) {
    const Index count = std::ssize(sizes);
    if (!index || index->size() != 1 || (*index)[0] < -count || (*index)[0] >= count) return {};
    return {sizes[((*index)[0] + count) % count]};
  }

  static AxisMultiples product(const AxisMultiples& a, const AxisMultiples& b) {
    Index factor = 0;
    if (a.size() != 1 || b.size() != 1 || (a[0].axis && b[0].axis) ||
        __builtin_mul_overflow(a[0].factor, b[0].factor, &factor) || factor < 1)
      return {};
    return {{factor, a[0].axis ? a[0].axis : b[0].axis}};
  }

  // Where(Equal(sizes, -1), 1, sizes), which turns the sizes of PyTorch's expand into ONNX's.
  AxisMultiples with_ones_for_kept_sizes(const Node& where, int steps) const {
    const Node* const equal = editor_.producer(where.inputs[0], "Equal");
    AxisMultiples sizes = in(where.inputs[2], steps);
    if (equal == nullptr || equal->inputs[0] != where.inputs[2] ||
        ints_in(editor_, equal->inputs[1]) != Shape(sizes.size(), -1) ||
        ints_in(editor_, where.inputs[1]) != Shape(sizes.size(), 1))
      return {};
    std::ranges::replace(sizes, AxisMultiple{-1}, AxisMultiple{1});
    return sizes;
  }

  const Editor& editor_;
  const std::string& heads_;
  AxisMultiples own_;
};

// How often an Expand to `target` repeats along a new axis after the heads. 0 if it may do anything else.
Index repeats_in(AxisMultiples target, const AxisMultiples& own) {
  if (target.empty() || target.size() > kHeadsRank + 1) return 0;
  target.insert(target.begin(), kHeadsRank + 1 - target.size(), {});
  const AxisMultiple times = target[kHeadsAxis + 1];
  target.erase(target.begin() + kHeadsAxis + 1);
  const auto keeps = [](const AxisMultiple& to, const AxisMultiple& from) {
    return to == from || to == AxisMultiple{};
  };
  return !times.axis && times.factor <= kAnyNumber && std::ranges::equal(target, own, keeps) ? times.factor
                                                                                             : 0;
}

// Walks downstream through the steps that an attention can read through.
const Node* attention_after(const Editor& editor, const std::string& value, int steps = 5) {
  for (const Node* reader : editor.readers(value)) {
    if (is_runtime_step(*reader, "Attention")) {
      if (reader->inputs[1] == value || reader->inputs[2] == value) return reader;
    } else if (steps > 0 && (only_reshapes(*reader) || reader->is("Expand") || reader->is("Transpose")) &&
               reader->inputs[0] == value) {
      if (const Node* const attention = attention_after(editor, reader->outputs[0], steps - 1))
        return attention;
    }
  }
  return nullptr;
}

// GroupQueryAttention's form, as it is imported. Empty for any other.
std::vector<std::string> scattered_cache_inputs(const Editor& editor, const KnownTypes& types,
                                                const Node& scatter) {
  const Node* const pad = editor.producer(scatter.inputs[0], "Pad");
  const Node* const spread = editor.producer(scatter.inputs[1], "Expand");
  if (pad == nullptr || spread == nullptr || scatter.attributes.size() != 1 ||
      scatter.get<Index>("axis", 0) != kTokensAxis || !pad->attributes.empty() || pad->has_input(2) ||
      !pad->has_input(3) || ints_in(editor, pad->inputs[3]) != Shape{kTokensAxis})
    return {};
  const Node* const ends = editor.producer(pad->inputs[1], "Concat");
  const std::optional<Shape> before = ints_in(editor, ends != nullptr ? ends->inputs[0] : pad->inputs[1]);
  const auto places = types.find(spread->inputs[0]);
  if (!before || before->empty() || (*before)[0] != 0 || places == types.end()) return {};
  const KnownType& type = places->second;
  if (type.dtype != DType::i64 || type.rank() != kHeadsRank || type.shape[kHeadsAxis] != 1 ||
      type.shape.back() != 1)
    return {};
  return {pad->inputs[0], scatter.inputs[2], pad->inputs[1], spread->inputs[0]};
}

void place_append(Editor& editor, const KnownTypes& types, const Node& node) {
  std::vector<std::string> inputs;
  if (node.is("Concat") && node.inputs.size() == 2) inputs = node.inputs;
  if (node.is("ScatterElements")) inputs = scattered_cache_inputs(editor, types, node);
  if (inputs.empty() || editor.producer(inputs[kAppendPast]) != nullptr ||
      editor.constant(inputs[kAppendPast]) != nullptr || !editor.is_output(node.outputs[0]) ||
      attention_after(editor, node.outputs[0]) == nullptr)
    return;
  editor.replace(node, {"Append", inputs, node.outputs, node.attributes, {}, std::string(kRuntimeDomain)});
}

// One of the sizes that repeating leaves as they were is taken from the source, so that the steps which
// repeat need not stay for it.
void take_size_from_source(Editor& editor, const KnownTypes& types, const Node& gather) {
  const Node* const shape = editor.producer(gather.inputs[0], "Shape");
  const std::optional<Shape> index = ints_in(editor, gather.inputs[1]);
  if (shape == nullptr || !shape->attributes.empty() || !index || index->size() != 1) return;
  const Index axis = (*index)[0] < 0 ? (*index)[0] + kHeadsRank : (*index)[0];
  const std::optional<RepeatedHeads> repeated = find_repeated_heads(editor, types, shape->inputs[0]);
  if (!repeated || axis < 0 || axis >= kHeadsRank || axis == kHeadsAxis) return;
  const AxisMultiple size = HeadSizes(editor, types, repeated->source).own()[axis];
  if (size.axis)
    return editor.set_input(gather, 0, editor.add(gather.inputs[0], "Shape", {repeated->source}));
  const Shape result = editor.constant(gather.inputs[1])->shape();
  editor.replace_with_constants(gather, {Constant::ints({size.factor}).reshaped(result)});
}

}  // namespace

void grow_caches_in_place(Editor& editor, const KnownTypes& types) {
  editor.for_each_node([&](const Node& node) { place_append(editor, types, node); });
  editor.for_each_node([&](const Node& node) {
    if (node.is("Gather")) take_size_from_source(editor, types, node);
  });
}

const Node* attention_of_cache(const Editor& editor, const Node& node) {
  return is_runtime_step(node, "Append") ? attention_after(editor, node.outputs[0]) : nullptr;
}

std::optional<RepeatedHeads> find_repeated_heads(const Editor& editor, const KnownTypes& types,
                                                 const std::string& value) {
  const Node* const reshape = editor.producer(value, "Reshape");
  const Node* const expand = reshape != nullptr ? editor.producer(reshape->inputs[0], "Expand") : nullptr;
  const Node* const unsqueeze = expand != nullptr ? editor.producer(expand->inputs[0], "Unsqueeze") : nullptr;
  if (unsqueeze == nullptr || ints_in(editor, unsqueeze->inputs[1]) != Shape{kHeadsAxis + 1})
    return std::nullopt;
  const HeadSizes sizes(editor, types, unsqueeze->inputs[0]);
  AxisMultiples expected = sizes.own();
  const Index times = expected.empty() ? 0 : repeats_in(sizes.in(expand->inputs[1]), expected);
  if (times < 1 || expected[kHeadsAxis].factor > kAnyNumber) return std::nullopt;
  expected[kHeadsAxis].factor *= times;
  AxisMultiples target = sizes.in(reshape->inputs[1]);
  if (target.size() != kHeadsRank) return std::nullopt;
  if (target[0] == AxisMultiple{0} && reshape->get<Index>("allowzero", 0) == 0) target[0] = expected[0];
  const auto inferred = std::ranges::find(target, AxisMultiple{-1});
  if (inferred != target.end()) *inferred = expected[inferred - target.begin()];
  return target == expected ? std::optional(RepeatedHeads{unsqueeze->inputs[0], times}) : std::nullopt;
}

}  // namespace bitwright
