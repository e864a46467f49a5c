// The attention and rotary-embedding operators of the standard and of ONNX Runtime. attend.h names the axes.
#include "rewrite/import/attend.h"
#include "rewrite/import/expand.h"
#include "rewrite/import/passes.h"

namespace bitwright::importing {
namespace {

constexpr Index kUnbounded = -1;

Value after_past(const Value& past, const Value& x) { return past ? concat({past, x}, 2) : x; }

// Extends the axis of the keys to `length`.
Value pad_keys(const Value& x, Index axis, const Value& length, const Value& filler = {}) {
  Builder& b = *x.builder;
  return apply("Pad", {x, concat({b.ints({0}), length - size_of(x, axis)}, 0), filler, b.ints({axis})});
}

// From [B] to [B, 1, 1, 1].
Value by_sample(const Value& counts) { return reshape(cast(counts, DType::i64), {-1, 1, 1, 1}); }

void require_default(Builder& b, const std::string& key, Index expected) {
  const auto found = b.attributes.get<Index>(key, expected);
  if (found != expected) fail("{} = {} is not supported", key, found);
}

// For an input that may have one of several layouts.
Index rank_of_input(const Value& x) {
  const std::optional<Index> rank = x.rank();
  if (!rank) fail("the rank of \"{}\" must be known; declare the shapes of the model's inputs", x.name);
  return *rank;
}

// ONNX Runtime takes a scale of 0 for the default.
std::optional<float> microsoft_scale(Builder& b) {
  const auto scale = b.attributes.get<float>("scale", 0);
  return scale != 0 ? std::optional(scale) : std::nullopt;
}

Value standard_mask(Builder& b, const AttentionInputs& in) {
  const bool may_be_short = !b.attributes.flag(kBroadcastsMaskKey);
  Value mask = b.optional_input(3);
  if (!mask) return {};
  if (mask.dtype() == DType::undefined) rank_of_input(mask);
  mask = mask.dtype() == DType::boolean ? mask_from(mask, kNever, in.query) : cast_like(mask, in.query);
  if (!may_be_short || (mask.size(-1) && mask.size(-1) == in.key.size(2))) return mask;
  return pad_keys(mask, -1, size_of(in.key, 2), b.real(kNever, in.query));
}

Index window_size(Builder& b, const std::string& key) {
  const auto size = b.attributes.get<Index>(key, kUnbounded);
  if (size < kUnbounded) fail("{} must be -1 or more, found {}", key, size);
  return size;
}

void standard_attention(Builder& b) {
  AttentionInputs in{b.input(0), b.input(1), b.input(2)};
  const std::optional<Index> heads = b.attributes.find<Index>("q_num_heads");
  const std::optional<Index> key_heads = b.attributes.find<Index>("kv_num_heads");
  const bool has_merged_heads = in.query.rank().value_or(heads ? 3 : 4) == 3;
  if (has_merged_heads) {
    if (!heads || !key_heads) fail("inputs of rank 3 need q_num_heads and kv_num_heads");
    in = {split_heads(in.query, *heads), split_heads(in.key, *key_heads), split_heads(in.value, *key_heads)};
  }
  in.shares_keys =
      has_merged_heads ? heads != key_heads : !in.key.size(1) || in.key.size(1) != in.query.size(1);

  Value first;
  Value padding;
  if (b.node().has_input(4) || b.node().has_input(5)) {
    first = size_of(b.input(4), 2);
    in.key = after_past(b.input(4), in.key);
    in.value = after_past(b.input(5), in.value);
  } else if (b.node().has_input(6)) {
    const Value lengths = by_sample(b.input(6));
    first = lengths - size_of(in.query, 2);
    padding = mask_from(apply("Less", {count_up(size_of(in.key, 2)), lengths}), kNever, in.query);
  }
  const Index before = window_size(b, "left_window_size");
  const Index after = window_size(b, "right_window_size");
  const bool is_causal = b.attributes.flag("is_causal");
  // With padding, each sample has its own diagonal.
  if (is_causal && !padding) in.causal_start = first ? first : b.ints({0});
  const Value window = within_window(in.query, in.key, first, before,
                                     in.causal_start ? kUnbounded
                                     : is_causal     ? 0
                                                     : after);
  const Value given = standard_mask(b, in);
  in.mask = given + mask_from(window, kNever, in.query) + padding;
  in.may_mask_rows = given || padding || before != kUnbounded;
  in.scale = b.attributes.find<float>("scale");
  in.softcap = b.attributes.get<float>("softcap", 0);
  // Half precision is widened here as everywhere.
  in.softmax_in_double = b.attributes.get<Index>("softmax_precision", 0) == static_cast<Index>(DType::f64);

  const auto mode = b.attributes.get<Index>("qk_matmul_output_mode", 0);
  if (mode < 0 || mode > 3) fail("qk_matmul_output_mode must be 0 to 3, found {}", mode);
  const AttentionResults results = attend(in, static_cast<Scores>(mode));
  b.output(0, has_merged_heads ? merge_heads(results.output) : results.output);
  b.output(1, in.key);
  b.output(2, in.value);
  b.output(3, results.scores);
}

// Whether each key is real. ONNX Runtime's masks are [B, T] or [B, S, T] with 0 for padding, or lists that
// start with each sample's end. A list of 2 * B goes on with each sample's start.
Value unpadded_keys(const Value& mask, const AttentionInputs& in) {
  Builder& b = *mask.builder;
  const Index rank = rank_of_input(mask);
  if (rank == 2 || rank == 3) {
    return apply("Greater",
                 {cast(unsqueeze(mask, rank == 2 ? Shape{1, 2} : Shape{1}), DType::i64), b.integer(0)});
  }
  if (rank != 1) fail("a mask of rank {} is not supported", rank);
  const Value batch = size_of(in.query, 0);
  const Value has_starts = cast(apply("Equal", {size_of(mask, 0), batch + batch}), DType::i64);
  const Value ends = by_sample(slice(mask, 0, b.ints({0}), batch));
  const Value starts = by_sample(slice(concat({mask, mask}, 0), 0, batch, batch + batch)) * has_starts;
  const Value keys = count_up(size_of(in.key, 2));
  return apply("And", {apply("GreaterOrEqual", {keys, starts}), apply("Less", {keys, ends})});
}

// What Attention and MultiHeadAttention share. `in` holds the new keys and values alone, and gains the past.
Value microsoft_attend(Builder& b, AttentionInputs& in, const Value& past_key, const Value& past_value,
                       const Value& padding, const Value& bias) {
  in.key = after_past(past_key, in.key);
  in.value = after_past(past_value, in.value);
  const auto penalty = b.attributes.get<float>("mask_filter_value", -10000);
  if (padding) in.mask = mask_from(unpadded_keys(padding, in), penalty, in.query);
  if (b.attributes.flag("unidirectional")) {
    // A lone query sees every key.
    const Value is_lone = apply("Equal", {size_of(in.query, 2), b.ints({1})});
    const Value past = past_key ? size_of(past_key, 2) : b.ints({0});
    const Value first = apply("Where", {is_lone, size_of(in.key, 2), past});
    in.mask = apply("Where", {within_window(in.query, in.key, first, kUnbounded, 0),
                              in.mask ? in.mask : b.real(0, in.query), b.real(penalty, in.query)});
  }
  in.mask = in.mask + bias;
  in.scale = microsoft_scale(b);
  return merge_heads(attend(in).output);
}

std::vector<Value> split_last_axis(const Value& x, const Shape& sizes) {
  Builder& b = *x.builder;
  if (sizes.empty()) return b.add("Split", {x}, {{"axis", Index{-1}}, {"num_outputs", Index{3}}}, 3);
  if (sizes.size() != 3) fail("qkv_hidden_sizes must have 3 entries, found {}", sizes.size());
  return b.add("Split", {x, b.ints(sizes)}, {{"axis", Index{-1}}}, 3);
}

Value pick(const Value& x, Index axis, Index position) {
  return apply("Gather", {x, x.builder->integer(position)}, {{"axis", axis}});
}

// `projected` is [B, S, queries + keys + values], and the cache is [2, B, N, T, H].
void attend_to_projection(Builder& b, const Value& projected, const Value& padding, const Value& past,
                          const Value& bias) {
  require_default(b, "past_present_share_buffer", 0);
  require_default(b, "do_rotary", 0);
  b.attributes.ignore("rotary_embedding_dim");  // for do_rotary
  const auto heads = b.attributes.require<Index>("num_heads");
  const std::vector<Value> parts =
      split_last_axis(projected, b.attributes.get<Shape>("qkv_hidden_sizes", {}));
  AttentionInputs in{split_heads(parts[0], heads), split_heads(parts[1], heads),
                     split_heads(parts[2], heads)};
  const Value past_key = past ? pick(past, 0, 0) : Value();
  const Value past_value = past ? pick(past, 0, 1) : Value();
  b.output(0, microsoft_attend(b, in, past_key, past_value, padding, bias));
  b.output(1, concat({unsqueeze(in.key, {0}), unsqueeze(in.value, {0})}, 0));
}

void microsoft_attention(Builder& b) {
  const Value projected = apply("MatMul", {b.input(0), b.input(1)}) + b.optional_input(2);
  attend_to_projection(b, projected, b.optional_input(3), b.optional_input(4), b.optional_input(5));
}

void quantized_attention(Builder& b) {
  const Value product = integer_product(b.input(0), b.input(3), b.optional_input(6), b.input(1), b.input(4),
                                        b.optional_input(7));
  attend_to_projection(b, product + b.input(2), b.optional_input(5), b.optional_input(8), {});
}

// Packed inputs are [B, S, N, 3 or 2, H]. Keys and values may also come with their heads split, and then have
// had their bias.
AttentionInputs multi_head_inputs(Builder& b) {
  const auto heads = b.attributes.require<Index>("num_heads");
  const auto unpack = [](const Value& x, Index part) { return transpose(pick(x, 3, part), {0, 2, 1, 3}); };
  const Value query = b.input(0);
  if (!b.node().has_input(1)) return {unpack(query, 0), unpack(query, 1), unpack(query, 2)};
  const Value key = b.input(1);
  if (!b.node().has_input(2)) return {split_heads(query, heads), unpack(key, 0), unpack(key, 1)};

  const Value bias = b.optional_input(3);
  const Value width = size_of(query, 2);
  const auto prepare = [&](const Value& x, const Value& begin, const Value& end) {
    return split_heads(bias ? x + slice(bias, 0, begin, end) : x, heads);
  };
  const Value split_query = prepare(query, b.ints({0}), width);
  if (rank_of_input(key) == 4) return {split_query, key, b.input(2)};
  return {split_query, prepare(key, width, width + width),
          prepare(b.input(2), width + width, width + width + size_of(b.input(2), 2))};
}

void multi_head_attention(Builder& b) {
  AttentionInputs in = multi_head_inputs(b);
  const Value past_key = b.optional_input(6);
  const Value past_value = past_key ? b.input(7) : Value();
  b.output(0, microsoft_attend(b, in, past_key, past_value, b.optional_input(4), b.optional_input(5)));
  b.output(1, in.key);
  b.output(2, in.value);
}

AttentionInputs group_query_inputs(Builder& b) {
  const auto heads = b.attributes.require<Index>("num_heads");
  const auto key_heads = b.attributes.require<Index>("kv_num_heads");
  if (heads < 1 || key_heads < 1 || heads % key_heads != 0 || heads > kAnyNumber) {
    fail("{} heads cannot share {} key heads", heads, key_heads);
  }
  AttentionInputs in;
  if (b.node().has_input(1)) {
    in = {split_heads(b.input(0), heads), split_heads(b.input(1), key_heads),
          split_heads(b.input(2), key_heads)};
  } else {
    const std::vector<Value> parts = b.add(
        "Split", {split_heads(b.input(0), heads + 2 * key_heads), b.ints({heads, key_heads, key_heads})},
        {{"axis", Index{1}}}, 3);
    in = {parts[0], parts[1], parts[2]};
  }
  in.shares_keys = heads != key_heads;
  return in;
}

// `positions` is [B or 1, S].
Rotation rotation_at(const Value& positions, const Value& cos_table, const Value& sin_table) {
  return {apply("Gather", {cos_table, positions}), apply("Gather", {sin_table, positions})};
}

// The cache may be longer than what it holds, and its samples may hold different numbers of tokens. Each
// sample's new tokens go right after its old ones.
void group_query_attention(Builder& b) {
  for (const char* key : {"qk_output", "sliding_window_cache", "kv_cache_bit_width"})
    require_default(b, key, 0);
  for (const char* key : {"k_quant_type", "v_quant_type"}) b.attributes.choice(key, {"NONE"});
  b.attributes.ignore("qk_norm_epsilon");  // for inputs that are refused
  AttentionInputs in = group_query_inputs(b);
  const Value count = size_of(in.query, 2);
  const Value longest = reshape(cast(b.input(6), DType::i64), {1});
  const Value lengths = by_sample(b.input(5)) + b.integer(1);
  const Value is_first_call = apply("Equal", {count, longest});  // whose prompts are padded on the right
  const Value first = apply("Where", {is_first_call, b.integer(0), lengths - count});
  const Value steps = count_up(count);

  const bool interleaved = b.attributes.flag("rotary_interleaved");
  const Value given_positions = b.optional_input(9);
  if (b.attributes.flag("do_rotary")) {
    Value positions = reshape(first, {-1, 1}) + steps;
    if (given_positions) {
      const Value from_the_first = pick(reshape(given_positions, {-1}), 0, 0) + steps;
      positions = apply("Where", {is_first_call, from_the_first, given_positions});
    }
    Rotation rotation = rotation_at(positions, b.input(7), b.input(8));
    rotation.interleaved = interleaved;
    in.query = rotate(in.query, 1, rotation);
    in.key = rotate(in.key, 1, rotation);
  } else {
    b.optional_input(7);  // the tables serve only to rotate
    b.optional_input(8);
  }

  if (b.node().has_input(3) || b.node().has_input(4)) {
    const Value capacity = apply("Max", {longest, size_of(b.input(3), 2)});
    const Value rows = apply("Expand", {first + unsqueeze(steps, {1}), apply("Shape", {in.key})});
    in.key =
        apply("ScatterElements", {pad_keys(b.input(3), 2, capacity), rows, in.key}, {{"axis", Index{2}}});
    in.value =
        apply("ScatterElements", {pad_keys(b.input(4), 2, capacity), rows, in.value}, {{"axis", Index{2}}});
  }

  const Index window = window_size(b, "local_window_size");  // counts the query's own position
  if (window == 0) fail("local_window_size must not be 0");
  Value allowed = apply("Less", {count_up(size_of(in.key, 2)), lengths});
  const Value near = within_window(in.query, in.key, first, window > 0 ? window - 1 : kUnbounded,
                                   b.attributes.flag("causal", true) ? 0 : kUnbounded);
  if (near) allowed = apply("And", {allowed, near});
  in.mask = mask_from(allowed, kNever, in.query);
  if (const Value bias = b.optional_input(10)) in.mask = in.mask + pad_keys(bias, -1, size_of(in.key, 2));
  in.may_mask_rows = window > 0;  // for padding that lies past the window
  in.scale = microsoft_scale(b);
  in.softcap = b.attributes.get<float>("softcap", 0);
  in.sink = b.optional_input(11);
  if (b.attributes.get<Index>("smooth_softmax", 0) == 1 && !in.sink) in.sink = b.real(0, in.query);
  b.output(0, merge_heads(attend(in).output));
  b.output(1, in.key);
  b.output(2, in.value);
}

// The input is [B, N, S, H] or [B, S, N * H].
void rotate_input(Builder& b, Rotation rotation) {
  rotation.interleaved = b.attributes.flag("interleaved");
  rotation.width = b.attributes.get<Index>("rotary_embedding_dim", 0);
  const auto heads = b.attributes.get<Index>("num_heads", 0);
  const Value x = b.input(0);
  if (rank_of_input(x) == 4) return b.output(0, rotate(x, 1, rotation));
  if (heads < 0 || (heads == 0 && rotation.width != 0)) fail("an input of rank 3 needs num_heads");
  const Value pairs = size_of(rotation.cos, -1);
  const Value shape = heads > 0 ? b.ints({0, 0, heads, -1}) : concat({b.ints({0, 0, -1}), pairs + pairs}, 0);
  b.output(0, reshape(rotate(apply("Reshape", {x, shape}), 2, rotation), {0, 0, x.size(-1).value_or(-1)}));
}

void standard_rotary_embedding(Builder& b) {
  const Value positions = b.optional_input(3);
  rotate_input(b,
               positions ? rotation_at(positions, b.input(1), b.input(2)) : Rotation{b.input(1), b.input(2)});
}

// One position stands for that of the first token.
void microsoft_rotary_embedding(Builder& b) {
  require_default(b, "is_packed_batching", 0);
  if (const auto scale = b.attributes.get<float>("scale", 1); scale != 1) {
    fail("scale = {} is not supported", scale);
  }
  Value positions = b.input(1);
  if (rank_of_input(positions) < 2) {
    positions = reshape(positions, {1, 1}) + count_up(size_of(b.input(0), -2));
  }
  rotate_input(b, rotation_at(positions, b.input(2), b.input(3)));
}

}  // namespace

std::vector<Expansion> attention_expansions() {
  return {
      {"", "Attention", standard_attention},
      {"", "RotaryEmbedding", standard_rotary_embedding},
      {kMicrosoft, "Attention", microsoft_attention},
      {kMicrosoft, "GroupQueryAttention", group_query_attention},
      {kMicrosoft, "MultiHeadAttention", multi_head_attention},
      {kMicrosoft, "QAttention", quantized_attention},
      {kMicrosoft, "RotaryEmbedding", microsoft_rotary_embedding},
  };
}

}  // namespace bitwright::importing
