// The parts that all the attention operators are made of.
// Axes: B samples, N heads, S queries, T keys (those of the cache included), H values in a head.
#pragma once

#include <limits>

#include "rewrite/import/builder.h"

namespace bitwright::importing {

inline constexpr double kNever = -std::numeric_limits<double>::infinity();

struct AttentionInputs {
  Value query;  ///< [B, N, S, H]
  Value key;    ///< [B, N or a divisor of it, T, H]
  Value value;
  Value mask;          ///< optional; added to the scores, against which it broadcasts
  Value causal_start;  ///< optional; one element. Query i sees the keys up to this + i.
  Value sink;          ///< optional; [N or 1], the score of one more key, whose value is zero
  std::optional<float> scale;
  float softcap = 0;
  bool shares_keys = false;    ///< whether there may be fewer key heads than query heads
  bool may_mask_rows = false;  ///< whether a query may see no key at all. Its result is then zero.
  bool softmax_in_double = false;
};

/// The steps on the way to the output, numbered as by Attention's `qk_matmul_output_mode`.
enum class Scores : std::uint8_t { scaled, capped, masked, normalized };

struct AttentionResults {
  Value output;  ///< [B, N, S, H]
  Value scores;  ///< [B, N, S, T]
};

/// softmax(query . key * scale + mask) . value, in the form that lowering fuses.
AttentionResults attend(const AttentionInputs& in, Scores reported = Scores::scaled);

/// From [B, S, N * H] to [B, N, S, H].
Value split_heads(const Value& x, Index heads);
Value merge_heads(const Value& x);

/// A mask to add: 0 where `allowed`, and `penalty` elsewhere, in the type of `like`.
Value mask_from(const Value& allowed, double penalty, const Value& like);

/// Whether each key lies at most `before` positions before each query, and at most `after` after it. A
/// negative bound is no bound, and with neither the result is omitted. Query i is at position `first` + i,
/// where `first` is omitted, has one element, or is [B, 1, 1, 1].
Value within_window(const Value& query, const Value& key, const Value& first, Index before, Index after);

struct Rotation {
  Value cos;  ///< [B or 1, S, pairs]
  Value sin;
  bool interleaved = false;  ///< a pair is two neighbours, and not one value from each half
  Index width = 0;           ///< how many values of a head turn; 0 for twice the pairs
};

/// Rotary position embedding of `x`, which has four axes. Its heads lie along `head_axis`, 1 or 2.
Value rotate(const Value& x, Index head_axis, const Rotation& rotation);

}  // namespace bitwright::importing
