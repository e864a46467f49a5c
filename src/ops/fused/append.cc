#include "ops/fused/append.h"

#include <algorithm>

#include "base/kv_cache.h"
#include "ops/operands.h"
#include "ops/registry.h"

namespace bitwright {
namespace {

// The axes of a cache that has places.
enum CacheAxis : std::uint8_t { kCacheSamples, kCacheHeads, kCacheTokens, kCacheValues, kCacheRank };

// Where a sample's added token goes.
Index place_of_token(const Tensor& places, Index sample, Index token) {
  const Shape& shape = places.shape();
  return places
      .values<Index>()[sample % shape[kCacheSamples] * shape[kCacheTokens] + token % shape[kCacheTokens]];
}

// One head of the present: the past, zeros, and the added tokens in their places.
void place_head(const Call& call, Index head) {
  const Shape& present = call.outputs[0]->shape();
  const Index old_tokens = call.inputs[kAppendPast]->shape()[kCacheTokens];
  const Index added_tokens = call.inputs[kAppendAdded]->shape()[kCacheTokens];
  const auto bytes = static_cast<Index>(byte_size(call.outputs[0]->dtype(), present[kCacheValues]));
  const Index kept = std::min(old_tokens, present[kCacheTokens]);
  std::byte* const target = call.out() + head * present[kCacheTokens] * bytes;
  std::copy_n(call.in(kAppendPast) + head * old_tokens * bytes, kept * bytes, target);
  std::fill(target + kept * bytes, target + present[kCacheTokens] * bytes, std::byte{0});
  for (Index token = 0; token < added_tokens; ++token) {
    const Index place = place_of_token(*call.inputs[kAppendPlaces], head / present[kCacheHeads], token);
    std::copy_n(call.in(kAppendAdded) + (head * added_tokens + token) * bytes, bytes,
                target + checked_index(place, present[kCacheTokens]) * bytes);
  }
}

class Append final : public Op {
 public:
  explicit Append(Attributes& attributes) : axis_(attributes.require<Index>("axis")) {
    const Node concat{.op = "Concat", .inputs = {"past", "added"}, .attributes = {{"axis", axis_}}};
    concat_ = make_op(*find_standard_op(concat), concat);
  }

  Prepared prepare(Inputs& in) const override {
    const Tensor& past = cache_input(in, kAppendPast);
    const bool has_places = in.has(kAppendPlaces);
    if (has_places) check_places(in);
    const bool can_grow = detail::CacheView::is_result(past) && agree(in) && (!has_places || follow_past(in));
    if (can_grow) {
      const Index axis = normalize_axis(axis_, in.rank(kAppendPast));
      return Prepared::lend({detail::CacheView::append(past, in.value(kAppendAdded), axis)});
    }
    return has_places ? prepare_placing(in) : concat_->prepare(in);
  }

 private:
  // In all but their numbers of tokens.
  bool agree(const Inputs& in) const {
    const Shape& past = in.shape(kAppendPast);
    const Shape& added = in.shape(kAppendAdded);
    const DType dtype = in.dtype(kAppendPast);
    if (past.size() != added.size() || dtype != in.dtype(kAppendAdded) || dtype_bits(dtype) < 8) return false;
    const Index axis = normalize_axis(axis_, rank_of(past));
    for (Index i = 0; i < rank_of(past); ++i) {
      if (i != axis && past[i] != added[i]) return false;
    }
    return true;
  }

  void check_places(const Inputs& in) const {
    in.require_dtype(kAppendPadding, DType::i64);
    in.require_dtype(kAppendPlaces, DType::i64);
    const Shape& added = in.shape(kAppendAdded);
    const Shape& places = in.shape(kAppendPlaces);
    const auto spreads = [&](CacheAxis axis) { return places[axis] == 1 || places[axis] == added[axis]; };
    if (added.size() != kCacheRank || places.size() != kCacheRank || !agree(in) || !spreads(kCacheSamples) ||
        !spreads(kCacheTokens) || in.count(kAppendPadding) != 2) {
      fail("a cache {} cannot take the tokens {} at places of shape {}", to_string(in.type(kAppendPast)),
           to_string(in.type(kAppendAdded)), to_string(places));
    }
  }

  // Whether the padding is just the room for the added tokens, and they fill it in order.
  static bool follow_past(Inputs& in) {
    const Shape& added = in.shape(kAppendAdded);
    if (in.value(kAppendPadding).values<Index>()[1] != added[kCacheTokens]) return false;
    const Tensor& places = in.value(kAppendPlaces);
    for (Index sample = 0; sample < added[kCacheSamples]; ++sample) {
      for (Index token = 0; token < added[kCacheTokens]; ++token) {
        if (place_of_token(places, sample, token) != in.shape(kAppendPast)[kCacheTokens] + token)
          return false;
      }
    }
    return true;
  }

  static Prepared prepare_placing(Inputs& in) {
    TensorType present = in.type(kAppendPast);
    present.shape[kCacheTokens] = checked_sum(present.shape[kCacheTokens], in.ints(kAppendPadding)[1]);
    const Index heads = element_count(present.shape, 0, kCacheTokens);
    const Index grain = grain_for(element_count(present.shape, kCacheTokens, kCacheRank));
    return {{present}, [=](const Call& call) {
              for_each_item(call.pool, heads, grain, [&](Index head, int) { place_head(call, head); });
            }};
  }

  Index axis_;
  std::unique_ptr<Op> concat_;
};

}  // namespace

const Tensor& cache_input(Inputs& in, std::size_t i) {
  const bool lacks_elements = in.count(i) > 0 && detail::elements_in_place(*in.tensors()[i]) == nullptr;
  return lacks_elements ? *in.tensors()[i] : in.value(i);
}

std::unique_ptr<Op> make_append(Attributes& attributes) { return make<Append>(attributes); }

}  // namespace bitwright
