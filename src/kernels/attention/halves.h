// The vector loops of narrow attention. Rows of scratch memory have room for whole vectors.
#pragma once

#include "base/cpu.h"
#include "formats/scaling.h"

namespace bitwright {

struct HalfKernels {
  /// Rounds to the nearest bfloat16.
  void (*to_bf16)(const float* x, std::int16_t* halves, Index n);
  /// The same, and leaves the values floats.
  void (*round_in_place)(float* x, Index n);
  /// Equal to `encode` in formats/scaling.h, with no zero point.
  void (*to_codes)(const float* x, float scale, CodeRange range, std::int16_t* codes, Index n);
  /// lanes[i] = (low[i], high[i]), and zero up to the next whole vector.
  void (*interleave)(const std::int16_t* low, const std::int16_t* high, std::int32_t* lanes, Index n);
  /// Turns int32 sums into floats, times both scales.
  void (*scale_scores)(float* scores, float row_scale, const float* key_scales, Index n);
  /// probabilities *= scales. Returns the largest, or NaN if there is one.
  float (*weigh)(float* probabilities, const float* scales, Index n);
  /// results = sums * scale, or with `accumulate` += that. The sums are int32.
  void (*add_sums)(const float* sums, float scale, bool accumulate, float* results, Index n);
};

const HalfKernels& half_kernels(Isa isa);

}  // namespace bitwright
