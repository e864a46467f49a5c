#include "runtime/execute/denormals.h"

#include <set>

namespace bitwright {

Denormals denormals_in(std::string_view op) {
  // clang-format off
  static const std::set<std::string_view> flushing = {
      // Products
      "Attention", "Conv", "ConvTranspose", "CumProd", "DFT", "Einsum", "GRU", "Gemm", "LSTM", "Linear", "MatMul",
      "Mul", "RNN", "ReduceProd", "ReduceSumSquare", "Rotate", "STFT",
      // Normalization
      "BatchNormalization", "GroupNormalization", "InstanceNormalization", "LRN", "LayerNormalization",
      "LogSoftmax", "Normalize", "NormalizedCodes", "RMSNormalization", "Softmax",
      // Activations
      "Celu", "Elu", "Erf", "Exp", "GeGLU", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu",
      "Selu", "Sigmoid", "Softplus", "Softsign", "SwiGLU", "Swish", "Tanh",
      // Averages
      "AveragePool", "GlobalAveragePool", "GridSample", "Mean", "Resize", "RoiAlign"};
  // clang-format on
  return flushing.contains(op) ? Denormals::flushed : Denormals::kept;
}

}  // namespace bitwright
