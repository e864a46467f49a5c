// Loops over runs of uint8 codes, for what lies between a network's convolutions. Each gives the bits of the
// ONNX operators that it stands for, so quantizing divides by the scale.
#pragma once

#include <optional>

#include "kernels/vector/vector.h"

namespace bitwright {

/// quantize(clamp(a op b)), where each operand is float32, or codes that are dequantized first.
struct Blend {
  Operation operation = Operation::add;  ///< add or multiply
  std::optional<Scaling> a;              ///< absent for float32
  std::optional<Scaling> b;
  std::optional<Range> bounds;
  Scaling result;
};

struct CodeKernels {
  /// QuantizeLinear. NaN gives 0.
  void (*quantize)(const float* x, Scaling scaling, std::uint8_t* y, Index n);
  /// DequantizeLinear.
  void (*dequantize)(const std::uint8_t* x, Scaling scaling, float* y, Index n);
  void (*blend)(const Blend& blend, const std::byte* a, const std::byte* b, std::uint8_t* y, Index n);
  /// y[i] = table[x[i]], for a table of 256.
  void (*look_up)(const std::uint8_t* x, const std::uint8_t* table, std::uint8_t* y, Index n);
};

const CodeKernels& code_kernels(Isa isa = active_isa());

}  // namespace bitwright
