// A linear layer or a convolution with constant weights, and all that lowering has fused around it.
// Channels lie along the last axis of its input and its output.
#pragma once

#include "formats/arithmetic.h"
#include "formats/format.h"
#include "ops/layer_weights.h"
#include "ops/window.h"

namespace bitwright {

/// The inputs of a layer. All but the first may be omitted.
enum LayerInput : std::uint8_t {
  kLayerValues,
  kLayerResidual,   ///< broadcast against the result, as Add would
  kLayerZeroPoint,  ///< of codes whose scaling is computed as the model runs
  kLayerScale,
  kLayerFactor,  ///< multiplies the result before the residual is added, and broadcasts as that does
  kLayerInputs,
};

/// How the input meets the weights.
enum class LayerInputMode : std::uint8_t {
  floats,       ///< the weights are decoded, if they are codes
  bf16,         ///< the same, for floats that are known to be exact in bfloat16
  rounded,      ///< floats, of which a linear layer rounds each token through `input_format`
  fixed,        ///< codes under `input_scaling`, or floats to quantize under it
  given,        ///< codes, with their zero point and scale as inputs
  token_codes,  ///< codes, with the Scaling of each token as two int32 in place of the scale
  measured,     ///< floats, of which each token or image is quantized under its own range
};

struct LayerSpec {
  LayerKind kind;
  LayerWeights weights;
  WindowAttributes window = {};
  Index groups = 1;
  Shape result_sizes = {};    ///< of a convolution, along its spatial axes, if they are known to be fixed
  bool needs_matrix = false;  ///< the input must have rank 2, as Gemm's must

  LayerInputMode input_mode = LayerInputMode::floats;
  Scaling input_scaling = {};
  /// Any format for a rounded input. For a fixed or measured one, its codes: uint8 or int16.
  Format input_format = find_format("uint8");
  /// Tenstorrent's engine adds the bias in its own way, and packs its results to `engine_output`, before the
  /// other stages. Nothing else may be folded into its weights or its bias.
  Arithmetic arithmetic = {};
  Format engine_output = {};

  // The stages of kernels/gemm/epilogue.h, in their order.
  std::optional<Constant> bias = {};      ///< float32 or, if codes are multiplied, int32
  std::optional<Activation> gating = {};  ///< for a linear layer, whose result then has half its outputs
  std::optional<Scaling> rounding = {};
  std::optional<Scaling> residual_scaling = {};  ///< if the residual is uint8
  Activation activation = {};
  DType output_dtype = DType::f32;
  Scaling output_scaling = {};
  std::optional<WindowAttributes> max_pool = {};  ///< after them all: see kernels/conv/pooled.h

  FilterShape shape() const;
  LeftType left_type() const;
};

/// The geometry of a convolution, and the shape of its result, for channels-last input.
struct LayerGeometry {
  LayerGeometry(const LayerSpec& spec, const Shape& input);

  Window window;
  Index images;  ///< a linear layer's rows are images of one pixel
  Shape output;
};

/// Packs the weights.
std::unique_ptr<Op> make_layer(const LayerSpec& spec);

}  // namespace bitwright
