#include "io/batches.h"

#include <algorithm>
#include <utility>

#include "base/dtype.h"
#include "base/input_limits.h"
#include "io/axis_names.h"
#include "io/convert.h"

namespace bitwright {
namespace {

bool allows(std::span<const Dimension> axes, std::span<const Index> sizes) {
  return std::ranges::equal(
      axes, sizes, [](const Dimension& axis, Index size) { return axis.size.value_or(size) == size; });
}

bool has_free_first_axis(const ValueInfo& input) {
  return input.shape && !input.shape->empty() && !input.shape->front().size;
}

std::string describe(const ArraySet& arrays) {
  std::vector<std::string> parts;
  for (const auto& [name, open] : arrays) {
    std::string part = name == kUnnamedArray ? "an unnamed array" : text("\"{}\"", name);
    try {
      parts.push_back(part + " " + to_string(open().type));
    } catch (const Error&) {
      parts.push_back(part);
    }
  }
  return parts.empty() ? "no arrays" : join(parts);
}

ArrayStream open_array(const ArraySet& arrays, const ValueInfo& input, bool only_input) {
  auto found = arrays.find(input.name);
  if (found == arrays.end() && only_input) found = arrays.find(kUnnamedArray);
  if (found == arrays.end()) {
    fail("input \"{}\" {} is missing; found {}", input.name, to_string(input), describe(arrays));
  }
  return with_context(text("input \"{}\"", input.name), found->second);
}

}  // namespace

Batches::Feed Batches::fit(const ValueInfo& input, ArrayStream array) {
  const TensorType type = array.type;
  const Shape& shape = type.shape;
  const auto feed = [&](Shape piece, Index pieces, bool extra_axis = false) {
    if (pieces == 0) fail("input \"{}\" has no samples: it is {}", input.name, to_string(type));
    return Feed{&input, std::move(array), std::move(piece), pieces, extra_axis};
  };
  if (!input.shape || allows(*input.shape, shape)) return feed(shape, 1);

  const std::span<const Dimension> axes = *input.shape;
  Shape with_batch = shape;
  with_batch.insert(with_batch.begin(), 1);
  if (allows(axes, with_batch)) return feed(with_batch, 1);

  std::string hint;
  if (!shape.empty() && dtype_bits(type.dtype) >= 8) {
    const Shape rest(shape.begin() + 1, shape.end());
    if (allows(axes, rest)) return feed(rest, shape[0], true);
    if (!axes.empty() && allows(axes.subspan(1), rest) && axes[0].size > 0) {
      Shape piece = shape;
      piece[0] = *axes[0].size;
      if (shape[0] % piece[0] == 0) return feed(piece, shape[0] / piece[0]);
      hint = text("; the number of stacked samples must be a multiple of {}", piece[0]);
    }
  }
  fail("input \"{}\" must be {}, found {}{}", input.name, to_string(input), to_string(type), hint);
}

Batches::Batches(const ArraySet& arrays, std::string origin, const std::vector<ValueInfo>& inputs,
                 Stacks stacks)
    : origin_(std::move(origin)) {
  with_context(origin_, [&] {
    for (const ValueInfo& input : inputs)
      feeds_.push_back(fit(input, open_array(arrays, input, inputs.size() == 1)));
    const auto leader = std::ranges::max_element(feeds_, {}, &Feed::pieces);
    if (leader != feeds_.end() && leader->pieces > 1) {
      split_in_step(*leader);
    } else if (stacks == Stacks::split && is_stack_of_samples()) {
      split_into_samples();
    }
    const auto holds_samples = [](const Feed& feed) {
      return feed.pieces > 1 && element_count(feed.piece) > 0;
    };
    if (std::ranges::none_of(feeds_, holds_samples))
      require_within_limit(count_, kMostEmptySamples, "the number of samples that hold no values");
  });
}

/// One input must be cut to fit, so the others are cut with it, or repeated if they are one batch's worth.
void Batches::split_in_step(const Feed& leader) {
  count_ = leader.pieces;
  const Index batch_size = leader.piece.empty() ? 1 : leader.piece[0];
  for (Feed& feed : feeds_) {
    if (feed.pieces == count_) continue;
    if (feed.pieces == 1) {
      if (!has_free_first_axis(*feed.input)) continue;
      const Index size = feed.piece[0];
      if (size == count_ || size == count_ * batch_size) {
        feed.piece[0] /= count_;
        feed.pieces = count_;
        continue;
      }
      if (size == 1 || size == batch_size || !may_name_batch(feed.input->shape->front().name)) continue;
    }
    fail("inputs \"{}\" {} and \"{}\" {} hold different numbers of samples", leader.input->name,
         to_string(leader.array.type), feed.input->name, to_string(feed.array.type));
  }
}

/// A free first axis may also be time, or the nodes of a graph, and cutting those would change the results.
bool Batches::is_stack_of_samples() const {
  const auto is_stack = [](const Feed& feed) {
    return has_free_first_axis(*feed.input) && feed.piece.size() > 1;
  };
  const auto leader = std::ranges::find_if(feeds_, is_stack);
  if (leader == feeds_.end()) return false;
  const std::string& name = leader->input->shape->front().name;
  if (!may_name_batch(name) && leader->piece.size() < 4) return false;

  const auto is_other_batch = [&](const Dimension& axis) {
    return !axis.size && ((!name.empty() && axis.name == name) || mentions(axis.name, {"batch"}));
  };
  return std::ranges::all_of(feeds_, [&](const Feed& feed) {
    if (!feed.input->shape || dtype_bits(feed.array.type.dtype) < 8) return false;
    const std::span<const Dimension> axes = *feed.input->shape;
    if (!has_free_first_axis(*feed.input)) {
      return std::ranges::all_of(axes, [](const Dimension& axis) { return axis.size.has_value(); });
    }
    return feed.piece[0] == leader->piece[0] && std::ranges::none_of(axes.subspan(1), is_other_batch);
  });
}

void Batches::split_into_samples() {
  for (Feed& feed : feeds_) {
    if (!has_free_first_axis(*feed.input)) continue;
    count_ = feed.pieces = std::exchange(feed.piece[0], 1);
    feed.extra_axis = false;
    if (count_ == 0)
      fail("input \"{}\" has no samples: it is {}", feed.input->name, to_string(feed.array.type));
  }
}

Index Batches::rows() const {
  for (const Feed& feed : feeds_) {
    if (count_ == 1 ? feed.piece.size() > 1 : feed.pieces > 1) return feed.extra_axis ? 0 : feed.piece[0];
  }
  return 0;
}

std::string Batches::name_piece(Index index) const {
  if (count_ == 1) return origin_;
  if (rows() <= 1) return text("{}, sample {}", origin_, index);
  return text("{}, samples {} to {}", origin_, index * rows(), (index + 1) * rows() - 1);
}

Batch Batches::next() {
  Batch batch{.origin = name_piece(done_), .rows = rows()};
  for (Feed& feed : feeds_) {
    if (done_ == 0 || feed.pieces > 1) {
      with_context(text("{}: input \"{}\"", batch.origin, feed.input->name), [&] {
        Tensor stored(feed.array.type.dtype, feed.piece);
        feed.array.read({stored.bytes(), stored.byte_size()});
        feed.current = convert_values(with_plain_booleans(stored), feed.input->dtype);
      });
    }
    batch.arrays[feed.input->name] = feed.current;
  }
  ++done_;
  return batch;
}

}  // namespace bitwright
