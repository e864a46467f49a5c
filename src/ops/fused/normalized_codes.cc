#include "ops/fused/normalized_codes.h"

#include "formats/encode.h"
#include "kernels/vector/vector.h"
#include "ops/operands.h"

namespace bitwright {
namespace {

class NormalizedCodes final : public Op {
 public:
  explicit NormalizedCodes(Attributes& attributes)
      : format_(std::any_cast<Format>(attributes.require<Payload>("format").value)),
        epsilon_(attributes.require<float>("epsilon")),
        centred_(attributes.flag("centred")),
        keeps_floats_(attributes.node().has_output(2)) {}

  Prepared prepare(Inputs& in) const override {
    static_assert(sizeof(Scaling) == 2 * sizeof(std::int32_t));
    in.require_dtype(0, DType::f32);
    const Index length = in.count(1);
    if (in.rank(0) == 0 || in.shape(0).back() != length)
      fail("an input of shape {} does not fit a scale of {} values", to_string(in.shape(0)), length);
    Shape scalings = in.shape(0);
    scalings.back() = 2;
    std::vector<TensorType> outputs = {{DType::u8, in.shape(0)}, {DType::i32, scalings}};
    if (keeps_floats_) outputs.push_back(in.type(0));

    const Index tokens = in.count(0) / length;
    const Index stride = round_up(length, 16);  // so that no two threads write to one cache line
    ScratchLayout layout;
    const auto spare = layout.add<float>(keeps_floats_ ? 0 : in.threads() * stride);
    const auto run = [=, this](const Call& call) {
      for_each_item(call.pool, tokens, grain_for(2 * length), [&](Index token, int thread) {
        code_token(call, token, length,
                   keeps_floats_ ? call.out<float>(2) + token * length : spare.in(call) + thread * stride);
      });
    };
    return {outputs, run, layout.bytes()};
  }

 private:
  void code_token(const Call& call, Index token, Index length, float* normalized) const {
    vector_.normalize(call.in<float>(0) + token * length, call.in<float>(1), call.in<float>(2), epsilon_,
                      centred_, normalized, length);
    const Scaling scaling = choose_scaling(format_, vector_.range(normalized, length));
    vector_.quantize(normalized, scaling, call.out<std::uint8_t>(0) + token * length, length);
    call.out<Scaling>(1)[token] = scaling;
  }

  const VectorKernels& vector_ = vector_kernels();
  Format format_;
  float epsilon_;
  bool centred_;
  bool keeps_floats_;
};

}  // namespace

std::unique_ptr<Op> make_normalized_codes(Attributes& attributes) {
  return make<NormalizedCodes>(attributes);
}

}  // namespace bitwright
