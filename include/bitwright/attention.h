#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "bitwright/tensor_view.h"

namespace bitwright {

enum class AttentionLayout : std::uint8_t {
  heads,   ///< [batch, heads, queries, value size]
  merged,  ///< [batch, queries, heads * value size]
  split,   ///< [batch, queries, hi | hi | lo | 1 | 0...] of the merged values, in whole tiles of 32
};

struct AttentionOptions {
  /// Broadcasts to [batch, heads, queries, keys]. float32 and bfloat16 are added to the scores; a boolean is
  /// true where a query may see a key.
  std::optional<TensorView> mask;
  std::optional<float> scale;  ///< 1 / sqrt(head size) if absent
  /// The queries are the last of the keys, and each sees none after its own.
  bool causal = false;
  AttentionLayout output = AttentionLayout::heads;
};

struct AttentionSupport {
  bool ok = true;
  std::string reason;  ///< why not

  explicit operator bool() const { return ok; }
};

namespace detail {
struct AttentionFunction {
  Tensor operator()(const TensorView& q, const TensorView& k, const TensorView& v,
                    const AttentionOptions& options = {}) const;
  /// Whether the call would succeed. It reads no element.
  AttentionSupport supported(const TensorView& q, const TensorView& k, const TensorView& v,
                             const AttentionOptions& options = {}) const;
};
}  // namespace detail

/// attention(q, k, v, options) is softmax(scale * q k^T + mask) v. The operands are float32 [batch, heads,
/// length, head size], with any strides. k and v may have fewer heads, each of which serves a group of
/// neighbouring heads of q. A query that sees no key gives zeros.
inline constexpr detail::AttentionFunction attention;

}  // namespace bitwright
