// The standard convolutions. Lowering turns those with constant weights into layers, so these serve only
// weights that are computed as the model runs: they build a layer, and allocate, on every call.
#include "ops/convolution.h"

#include "ops/operands.h"
#include "ops/registry.h"
#include "ops/strided.h"
#include "ops/work.h"

namespace bitwright {
namespace {

// Signed codes move up by 128, as does their zero point.
Tensor as_unsigned(const Tensor& codes) {
  if (codes.dtype() == DType::u8) return codes;
  Tensor result(DType::u8, codes.shape());
  for (Index i = 0; i < codes.size(); ++i) result.bytes()[i] = codes.bytes()[i] ^ std::byte{0x80};
  return result;
}

class Convolution final : public Op {
 public:
  Convolution(Attributes& attributes, LayerKind kind, bool on_integers)
      : spec_(convolution_spec(attributes, kind, {Constant::scalar(0.0F)})) {
    if (!on_integers) return;
    spec_.input_mode = LayerInputMode::given;
    spec_.output_dtype = DType::i32;
  }

  Prepared prepare(Inputs& in) const override {
    if (spec_.output_dtype == DType::f32) {
      require_dtypes(in, DType::f32);
    } else {
      for (const std::size_t i : {0, 1}) {
        in.require_dtype(i, in.dtype(i) == DType::i8 ? DType::i8 : DType::u8);
        in.require_dtype(i + 2, in.dtype(i));
      }
    }
    LayerSpec spec = spec_;
    spec.weights.values = Tensor(in.dtype(1), in.shape(1), nullptr);
    const Index rank = in.rank(0);
    const LayerGeometry geometry(spec, permuted(in.shape(0), to_channels_last(rank)));
    if (spec.output_dtype == DType::i32 && spec.shape().depth() > kSafeDepth) {
      fail("sums of {} products are not supported; the most is {}", spec.shape().depth(), kSafeDepth);
    }
    const Lane lane = spec.output_dtype == DType::f32 ? Lane::f32 : Lane::u8i8x4;
    return {.outputs = {{spec.output_dtype, permuted(geometry.output, to_channels_first(rank))}},
            .run = [this](const Call& call) { run(call); },
            .work = work_of_products(lane, {geometry.images, geometry.window.output_pixels(), in.count(1)})};
  }

 private:
  void run(const Call& call) const {
    const auto input = [&](std::size_t i) {
      const bool is_given = i < call.inputs.size() && call.inputs[i] != nullptr;
      return is_given ? std::optional<Constant>(*call.inputs[i]) : std::nullopt;
    };
    const Index rank = rank_of(call.inputs[0]->shape());
    Tensor x = compute("Transpose", {*call.inputs[0]}, {{"perm", to_channels_last(rank)}});
    Tensor zero_point;
    std::vector<const Tensor*> inputs = {&x};
    LayerSpec spec = spec_;
    spec.weights.values = *call.inputs[1];
    if (spec.output_dtype == DType::f32) {
      spec.bias = input(2);
    } else {
      const Constant zero =
          x.dtype() == DType::i8 ? Constant::scalar<std::int8_t>(0) : Constant::scalar<std::uint8_t>(0);
      zero_point = as_unsigned(input(2).value_or(zero).load());
      x = as_unsigned(x);
      inputs = {&x, nullptr, &zero_point};
      spec.weights.zero_points = input(3);
    }
    const Tensor y = evaluate(*make_layer(spec), inputs, call.pool)[0];
    StridedCopy::transposing(y.dtype(), y.shape(), to_channels_first(rank))
        .run(call.pool, y.bytes(), call.out());
  }

  LayerSpec spec_;  // without its weights
};

}  // namespace

LayerSpec convolution_spec(Attributes& attributes, LayerKind kind, LayerWeights weights) {
  LayerSpec spec{kind, std::move(weights), WindowAttributes(attributes), attributes.get<Index>("group", 1)};
  if (kind == LayerKind::conv_transpose) {
    spec.window.output_padding = attributes.get<Shape>("output_padding", {});
    spec.window.output_shape = attributes.get<Shape>("output_shape", {});
  }
  return spec;
}

std::vector<OpDef> convolution_ops() {
  return {
      {"Conv", make<Convolution, LayerKind::conv, false>, 2, 3},
      {"ConvInteger", make<Convolution, LayerKind::conv, true>, 2, 4},
      {"ConvTranspose", make<Convolution, LayerKind::conv_transpose, false>, 2, 3},
  };
}

}  // namespace bitwright
