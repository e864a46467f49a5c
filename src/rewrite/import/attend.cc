#include "rewrite/import/attend.h"

#include <array>
#include <cmath>

#include "rewrite/import/import.h"

namespace bitwright::importing {
namespace {

constexpr Index kToTheEnd = std::numeric_limits<Index>::max();

Value scale_of(const AttentionInputs& in) {
  Builder& b = *in.query.builder;
  if (in.scale) return b.real(*in.scale, in.query);
  if (const std::optional<Index> size = in.query.size(-1)) return b.real(1 / std::sqrt(*size), in.query);
  const Value size = cast_like(reshape(size_of(in.query, -1), {}), in.query);
  return apply("Reciprocal", {apply("Sqrt", {size})});
}

// Each head, once for every query head that shares it. The fused step reads through this, and copies nothing.
Value repeat_heads(const Value& x, const AttentionInputs& in) {
  if (!in.shares_keys) return x;
  Builder& b = *x.builder;
  const Value heads = size_of(in.query, 1);
  const Value times = concat({heads / size_of(x, 1), b.ints({1, 1})}, 0);
  const Value sizes = concat({size_of(x, 0), heads, apply("Shape", {x}, {{"start", Index{2}}})}, 0);
  return apply("Reshape", {apply("Expand", {unsqueeze(x, {2}), times}), sizes}, {{"allowzero", Index{1}}});
}

// Minus infinity above a diagonal. It is marked, so that the fused step takes the diagonal alone.
Value causal_mask(const AttentionInputs& in) {
  if (!in.causal_start) return {};
  Builder& b = *in.query.builder;
  const Value never =
      apply("Expand", {b.real(kNever, in.query), concat({size_of(in.query, 2), size_of(in.key, 2)}, 0)});
  const Value mask = apply("Trilu", {never, reshape(in.causal_start, {}) + b.integer(1)});
  b.annotate(mask, kCausalMaskKey, "");
  return mask;
}

Value normalize(const Value& scores, const AttentionInputs& in) {
  const auto softmax = [&](const Value& x) {
    if (!in.softmax_in_double) return apply("Softmax", {x}, {{"axis", Index{-1}}});
    return cast_like(apply("Softmax", {cast(x, DType::f64)}, {{"axis", Index{-1}}}), x);
  };
  if (!in.sink) return softmax(scores);
  const Value shape =
      concat({apply("Shape", {in.query}, {{"end", Index{3}}}), in.sink.builder->ints({1})}, 0);
  const Value column = apply("Expand", {reshape(in.sink, {-1, 1, 1}), shape});
  return slice(softmax(concat({scores, column}, -1)), -1, 0, -1);
}

}  // namespace

AttentionResults attend(const AttentionInputs& in, Scores reported) {
  Builder& b = *in.query.builder;
  const Value scaled =
      apply("MatMul", {in.query, transpose(repeat_heads(in.key, in), {0, 1, 3, 2})}) * scale_of(in);
  const Value capped = in.softcap > 0 ? apply("Tanh", {scaled * (1.0 / in.softcap)}) * in.softcap : scaled;
  const Value masked = capped + in.mask + causal_mask(in);
  Value weights = normalize(masked, in);
  if (in.may_mask_rows) weights = apply("Where", {apply("IsNaN", {weights}), b.real(0, in.query), weights});
  const Value output = apply("MatMul", {weights, repeat_heads(in.value, in)});

  return {output, std::array{scaled, capped, masked, weights}.at(static_cast<std::size_t>(reported))};
}

Value split_heads(const Value& x, Index heads) {
  if (heads < 1) fail("the number of heads must be positive, found {}", heads);
  const std::optional<Index> width = x.size(-1);
  if (width && *width % heads != 0) fail("{} values do not divide among {} heads", *width, heads);
  return transpose(reshape(x, {0, 0, heads, width ? *width / heads : -1}), {0, 2, 1, 3});
}

Value merge_heads(const Value& x) {
  const std::optional<Index> heads = x.size(1);
  const std::optional<Index> size = x.size(3);
  return reshape(transpose(x, {0, 2, 1, 3}), {0, 0, heads && size ? *heads * *size : -1});
}

Value mask_from(const Value& allowed, double penalty, const Value& like) {
  if (!allowed) return {};
  return apply("Where", {allowed, like.builder->real(0, like), like.builder->real(penalty, like)});
}

Value within_window(const Value& query, const Value& key, const Value& first, Index before, Index after) {
  Builder& b = *query.builder;
  const Value queries = unsqueeze(count_up(size_of(query, 2)), {1}) + first;
  const Value keys = count_up(size_of(key, 2));
  Value late_enough = before < 0 ? Value() : apply("GreaterOrEqual", {keys, queries - b.integer(before)});
  if (after < 0) return late_enough;
  Value early_enough = apply("LessOrEqual", {keys, after == 0 ? queries : queries + b.integer(after)});
  return late_enough ? apply("And", {late_enough, early_enough}) : early_enough;
}

Value rotate(const Value& x, Index head_axis, const Rotation& rotation) {
  Builder& b = *x.builder;
  if (rotation.width < 0 || rotation.width % 2 != 0) fail("cannot rotate {} values in pairs", rotation.width);
  const Index known_width = rotation.width > 0 ? rotation.width : 2 * rotation.cos.size(-1).value_or(0);
  const Value pairs = known_width > 0 ? b.ints({known_width / 2}) : size_of(rotation.cos, -1);
  const Value width = pairs + pairs;
  const auto member = [&](Index which) {
    if (rotation.interleaved) return apply("Slice", {x, b.ints({which}), width, b.ints({3}), b.ints({2})});
    return which == 0 ? slice(x, 3, b.ints({0}), pairs) : slice(x, 3, pairs, width);
  };
  const Value first = member(0);
  const Value second = member(1);
  const Value cos = unsqueeze(rotation.cos, {head_axis});
  const Value sin = unsqueeze(rotation.sin, {head_axis});
  std::vector<Value> parts = {first * cos - second * sin, first * sin + second * cos};
  if (rotation.interleaved) {
    parts = {reshape(concat({unsqueeze(parts[0], {4}), unsqueeze(parts[1], {4})}, 4), {0, 0, 0, -1})};
  }
  if (x.size(3) != known_width) parts.push_back(slice(x, 3, width, b.ints({kToTheEnd})));
  return parts.size() == 1 ? parts[0] : concat(parts, 3);
}

}  // namespace bitwright::importing
