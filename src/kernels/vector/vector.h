// Kernels over runs of float32. An element's result never depends on where in a run it lies, so work may be
// cut among threads anywhere. A result may overwrite its input.
#pragma once

#include "base/cpu.h"
#include "base/shape.h"
#include "formats/scaling.h"

namespace bitwright {

/// A function of one value. NaN gives NaN.
struct Activation {
  enum class Kind : std::uint8_t {
    identity,
    clamp,         ///< to [alpha, beta]; ReLU is [0, infinity]
    leaky_relu,    ///< alpha * x below zero
    hard_sigmoid,  ///< alpha * x + beta, clamped to [0, 1]
    hard_swish,
    sigmoid,
    silu,  ///< x * sigmoid(alpha * x)
    tanh,
    gelu,
    gelu_tanh,
    exp,
    erf,
  };
  Kind kind = Kind::identity;
  float alpha = 0;
  float beta = 0;
};

enum class Operation : std::uint8_t { add, subtract, multiply, divide };

/// The mean and the reciprocal deviation that a normalization used.
struct Moments {
  float mean;
  float inverse_deviation;
};

/// The split operand of `depth` values is [hi | hi | lo | 1 | 0...], in whole tiles of 32.
constexpr Index split_width(Index depth) { return round_up(3 * depth + 1, 32); }

/// Writes the [1 | 0...] of a row of it.
inline void write_split_tail(float* row, Index depth) {
  for (Index i = 3 * depth; i < split_width(depth); ++i) row[i] = i == 3 * depth ? 1 : 0;
}

struct VectorKernels {
  void (*activate)(const Activation& activation, const float* x, float* y, Index n);

  /// y[i] = a[i * a_step] op b[i * b_step], where each step is 0 or 1.
  void (*combine)(Operation op, const float* a, Index a_step, const float* b, Index b_step, float* y,
                  Index n);

  /// y = exp(x - the greatest x), and returns the sum of y. A row that holds NaN, or only minus infinity,
  /// gives NaN, as softmax does.
  float (*shifted_exp)(const float* x, float* y, Index n);

  /// y = (x - mean) / sqrt(variance + epsilon) * gamma + beta. Unless `centred`, the mean is taken as 0,
  /// which makes it RMS normalization. `gamma` and `beta` may be null.
  Moments (*normalize)(const float* x, const float* gamma, const float* beta, float epsilon, bool centred,
                       float* y, Index n);

  /// Equal to `range_of` in formats/scaling.h.
  Range (*range)(const float* x, Index n);

  /// Equal to `encode` in formats/scaling.h, for codes from 0 to 255.
  void (*quantize)(const float* x, Scaling scaling, std::uint8_t* codes, Index n);

  /// Writes hi at y and at y + stride, and lo at y + 2 * stride. hi is x rounded to bfloat16, and lo is x -
  /// hi rounded likewise.
  void (*split)(const float* x, float* y, Index stride, Index n);

  /// y[column * y_stride + row] = x[row * x_stride + column]. It moves bits, so any 32-bit type may use it.
  void (*transpose)(const float* x, Index x_stride, float* y, Index y_stride, Index rows, Index columns);
};

const VectorKernels& vector_kernels(Isa isa = active_isa());

}  // namespace bitwright
