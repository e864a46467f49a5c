#include "ops/fused/split_operand.h"

#include <algorithm>

#include "kernels/vector/vector.h"
#include "ops/operands.h"

namespace bitwright {
namespace {

class SplitOperand final : public Op {
 public:
  explicit SplitOperand(Attributes& attributes) : depth_(attributes.require<Index>("depth")) {}

  Prepared prepare(Inputs& in) const override {
    in.require_dtype(0, DType::f32);
    Shape shape = in.shape(0);
    if (shape.empty() || shape.back() != depth_)
      fail("an input of shape {} does not fit weights with {} inputs", to_string(shape), depth_);
    const Index width = shape.back() = split_width(depth_);
    const Index rows = element_count(shape) / width;
    return {{{DType::f32, shape}}, [=, this](const Call& call) {
              call.pool.run_ranges(rows, grain_for(width), [&](Index begin, Index end) {
                for (Index row = begin; row < end; ++row) {
                  float* const operand = call.out<float>() + row * width;
                  vector_kernels().split(call.in<float>(0) + row * depth_, operand, depth_, depth_);
                  write_split_tail(operand, depth_);
                }
              });
            }};
  }

 private:
  Index depth_;
};

}  // namespace

std::unique_ptr<Op> make_split_operand(Attributes& attributes) { return make<SplitOperand>(attributes); }

Tensor split_weights(const Tensor& weights, const Tensor& bias) {
  const Index outputs = weights.shape()[0];
  const Index depth = weights.shape()[1];
  const Index width = split_width(depth);
  Tensor result(DType::f32, {outputs, width});
  for (Index output = 0; output < outputs; ++output) {
    float* const row = result.values<float>().data() + output * width;
    vector_kernels().split(weights.values<float>().data() + output * depth, row, depth, depth);
    std::swap_ranges(row + depth, row + 2 * depth, row + 2 * depth);
    write_split_tail(row, depth);
    row[3 * depth] = bias.values<float>()[output];
  }
  return result;
}

}  // namespace bitwright
