// The step that adds new tokens to a decoder's keys or values. docs/decoding.md describes what users see.
#pragma once

#include "ops/op.h"

namespace bitwright {

/// The last two inputs are GroupQueryAttention's, whose cache may be longer than what it holds.
enum AppendInput : std::uint8_t {
  kAppendPast,
  kAppendAdded,
  kAppendPadding,  ///< int64 [2], as Pad takes it: 0, and how many tokens of zeros the past gains
  kAppendPlaces,   ///< int64 [samples or 1, 1, tokens or 1, 1]: where each added token goes
  kAppendInputs,
};

/// An input that may be a cache's view. Each run may bring another, so the step is prepared in every run.
/// Unlike `Inputs::value`, it takes a tensor without elements, as when memory is reckoned before a run.
const Tensor& cache_input(Inputs& in, std::size_t i);

/// Concat of the first two inputs along the attribute "axis". If the past is the result of an earlier run,
/// the result is a view of a cache (base/kv_cache.h), which whoever reads it through `bytes()` will copy.
std::unique_ptr<Op> make_append(Attributes& attributes);

}  // namespace bitwright
