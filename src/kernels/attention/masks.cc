#include "kernels/attention/masks.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/attention/softmax.h"

namespace bitwright {
namespace {

constexpr float kHidden = -1e30F;
constexpr float kVisible = -1e20F;

float addend_at(const MaskRows& mask, Index query, Index key) {
  if (mask.data == nullptr) return 0;
  if (mask.dtype == DType::f32) return *reinterpret_cast<const float*>(mask.at(query, key));
  return std::bit_cast<float>(std::uint32_t{*reinterpret_cast<const std::uint16_t*>(mask.at(query, key))}
                              << 16);
}

bool is_kept(const AttentionHead& head, const AttentionSettings& options, Index query, Index key) {
  return head.selection.data == nullptr ||
         (*head.selection.at(query, key) != std::byte{0}) == options.keeps_where_true;
}

Index end_of_kept(const MaskRows& selection, bool keeps_where_true, Index query, Index end) {
  if (selection.key_stride == 1 && keeps_where_true) {
    const std::byte* const row = selection.at(query, 0);
    for (std::uint64_t word = 0; end >= 8; end -= 8) {
      std::memcpy(&word, row + end - 8, sizeof word);
      if (word != 0) break;
    }
  }
  while (end > 0 && (*selection.at(query, end - 1) != std::byte{0}) != keeps_where_true) --end;
  return end;
}

Index end_of_unmasked(const MaskRows& mask, Index query, Index end, Isa isa) {
  if (mask.dtype == DType::f32 && mask.key_stride == 1)
    return softmax_kernels(isa).end_above(reinterpret_cast<const float*>(mask.at(query, 0)), kHidden, end);
  while (end > 0 && addend_at(mask, query, end - 1) <= kHidden) --end;
  return end;
}

// The mask's run as floats: in place, or in `buffer`. Null if there is no mask.
const float* addends_of(const MaskRows& mask, Index query, Index first, Index n, float* buffer, Isa isa) {
  if (mask.data == nullptr) return nullptr;
  if (mask.key_stride != 1) {
    for (Index i = 0; i < n; ++i) buffer[i] = addend_at(mask, query, first + i);
  } else if (mask.dtype == DType::bf16) {
    softmax_kernels(isa).widen(reinterpret_cast<const std::uint16_t*>(mask.at(query, first)), buffer, n);
  } else {
    return reinterpret_cast<const float*>(mask.at(query, first));
  }
  return buffer;
}

void select_scores(const AttentionHead& head, const AttentionSettings& options, Index query, Index first,
                   Index n, ScoreTerms terms, float* scores, Isa isa) {
  if (head.selection.key_stride == 1) {
    return softmax_kernels(isa).select(reinterpret_cast<const std::uint8_t*>(head.selection.at(query, first)),
                                       options.keeps_where_true, options.fill, terms.scale, terms.addends,
                                       scores, n);
  }
  for (Index i = 0; i < n; ++i) {
    const float score = scores[i] * terms.scale + (terms.addends != nullptr ? terms.addends[i] : 0);
    scores[i] = is_kept(head, options, query, first + i) ? score : options.fill;
  }
}

}  // namespace

Index end_of_visible_keys(const AttentionHead& head, const AttentionSettings& options, Index query,
                          Index keys, Isa isa) {
  const Index causal_end =
      options.causal_offset ? std::clamp<Index>(query + *options.causal_offset + 1, 0, keys) : keys;
  const bool selects = head.selection.data != nullptr;
  if (selects && !(options.fill <= kHidden)) return causal_end;
  Index end = causal_end;
  if (selects) end = end_of_kept(head.selection, options.keeps_where_true, query, end);
  if (head.mask.data != nullptr) end = end_of_unmasked(head.mask, query, end, isa);
  // Where every key is hidden, the least hidden ones share the probability.
  const bool sees_one =
      end > 0 && is_kept(head, options, query, end - 1) && addend_at(head.mask, query, end - 1) > kVisible;
  return sees_one ? end : causal_end;
}

ScoreTerms apply_masks(const AttentionHead& head, const AttentionSettings& options, Index query, Index first,
                       Index n, float* scores, float* buffer, Isa isa) {
  const float* const addends = addends_of(head.mask, query, first, n, buffer, isa);
  if (head.selection.data == nullptr) return {options.scale, addends};
  select_scores(head, options, query, first, n, {options.scale, options.selects_first ? nullptr : addends},
                scores, isa);
  return {1, options.selects_first ? addends : nullptr};
}

}  // namespace bitwright
