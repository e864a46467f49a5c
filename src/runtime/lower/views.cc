#include "runtime/lower/views.h"

#include <algorithm>

#include "graph/pattern.h"
#include "rewrite/channels.h"
#include "runtime/lower/caches.h"

namespace bitwright {
namespace {

std::optional<ViewStep> split_as_step(const KnownTypes& types, const Node& split, const std::string& value) {
  ViewStep step{.kind = ViewStep::Kind::slice, .axis = split.get<Index>("axis", 0)};
  for (const std::string& part : split.outputs) {
    if (part == value) break;
    const KnownType* const type = find_type(types, part);
    const std::optional<Index> size =
        type != nullptr ? type->shape[normalize_axis(step.axis, type->rank())] : std::nullopt;
    if (!size) return std::nullopt;
    step.start += *size;
  }
  return step;
}

// Only the start need be constant. The end shows in the result's shape.
std::optional<ViewStep> slice_as_step(const Editor& editor, const Node& slice) {
  const std::optional<Shape> starts = ints_in(editor, slice.inputs[1]);
  const std::optional<Shape> axes = slice.has_input(3) ? ints_in(editor, slice.inputs[3]) : Shape{0};
  if (!starts || starts->size() != 1 || !axes || axes->size() != 1) return std::nullopt;
  if (slice.has_input(4) && ints_in(editor, slice.inputs[4]) != Shape{1}) return std::nullopt;
  return ViewStep{.kind = ViewStep::Kind::slice, .axis = (*axes)[0], .start = (*starts)[0]};
}

std::optional<ViewStep> gather_as_step(const Editor& editor, const Node& gather) {
  const std::optional<Shape> index = ints_in(editor, gather.inputs[1]);
  if (!index || !editor.constant(gather.inputs[1])->shape().empty()) return std::nullopt;
  return ViewStep{.kind = ViewStep::Kind::slice, .axis = gather.get<Index>("axis", 0), .start = (*index)[0]};
}

std::optional<ViewStep> step_that_makes(const Editor& editor, const KnownTypes& types,
                                        const std::string& value) {
  const Node* const node = editor.producer(value);
  if (node == nullptr) return std::nullopt;
  if (only_reshapes(*node)) return ViewStep{ViewStep::Kind::reshape};
  if (node->is("Expand")) return ViewStep{ViewStep::Kind::expand};
  if (node->is("Split")) return split_as_step(types, *node, value);
  if (node->is("Slice")) return slice_as_step(editor, *node);
  if (node->is("Gather")) return gather_as_step(editor, *node);
  if (!node->is("Transpose") || node->get<Shape>("perm", {}).empty()) return std::nullopt;
  const auto order = node->get<Shape>("perm", {});
  return ViewStep{ViewStep::Kind::transpose, normalize_axes(order, rank_of(order))};
}

}  // namespace

ViewedOperand read_through(Editor& editor, const KnownTypes& types, std::size_t input,
                           std::vector<std::string>& inputs) {
  ViewedOperand operand{.input = input, .first_shape = inputs.size()};
  std::vector<std::string> shapes;
  std::string source = inputs[input];
  while (const std::optional<ViewStep> step = step_that_makes(editor, types, source)) {
    if (const std::optional<RepeatedHeads> repeated = find_repeated_heads(editor, types, source)) {
      operand.steps.insert(operand.steps.begin(),
                           {.kind = ViewStep::Kind::repeat, .axis = 1, .times = repeated->times});
      source = repeated->source;
      continue;
    }
    operand.steps.insert(operand.steps.begin(), *step);
    if (step->needs_shape()) shapes.push_back(editor.add(source + "_shape", "Shape", {source}));
    source = editor.producer(source)->inputs[0];
  }
  const Node* const maker = editor.producer(source);
  operand.may_be_cache = maker != nullptr && maker->op == "Append";
  inputs[input] = source;
  inputs.insert(inputs.end(), shapes.rbegin(), shapes.rend());
  return operand;
}

}  // namespace bitwright
