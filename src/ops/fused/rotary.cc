#include "ops/fused/rotary.h"

#include "kernels/vector/vector.h"
#include "ops/operands.h"
#include "ops/strided.h"

namespace bitwright {
namespace {

// A rotary step, specialized to the shapes of its inputs. A token is a row of the source.
struct RotaryStep {
  StridedLoop heads;  // in the source's order, with the offsets of the result, the cosines and the sines
  Index tokens;
  Index stride;                           // between tokens
  Index columns;                          // read from each
  Index norm_length;                      // or 0
  ScratchLayout::Part<float> normalized;  // a token for each thread
};

class Rotary final : public Op {
 public:
  explicit Rotary(Attributes& attributes)
      : spec_(std::any_cast<RotarySpec>(attributes.require<Payload>("spec").value)) {}

  Prepared prepare(Inputs& in) const override {
    for (const RotaryInput i : {kRotarySource, kRotaryCos, kRotarySin}) in.require_dtype(i, DType::f32);
    const Shape x = in.has(kRotaryShape) ? in.ints(kRotaryShape) : in.shape(kRotarySource);
    const Index norm_length = in.has(kRotaryScale) ? in.count(kRotaryScale) : 0;
    const Index stride = token_stride(in, norm_length);
    const Index columns = spec_.columns > 0 ? spec_.columns : stride;
    const Index tokens = in.count(kRotarySource) / stride;
    if (x.empty() || x.back() != spec_.size || spec_.first_column + columns > stride ||
        element_count(x) != tokens * columns || (!spec_.order.empty() && spec_.order.size() != x.size())) {
      fail("shape {} does not hold heads of shape {}", to_string(in.shape(kRotarySource)), to_string(x));
    }
    const Shape cos = table_shape(in, kRotaryCos);
    const Shape sin = table_shape(in, kRotarySin);
    const Shape rows = broadcast_shapes(leading(x), broadcast_shapes(cos, sin));
    const Shape order = source_order(leading(x), rows);
    const auto strides = [&](const Shape& operand, Index row_length) {
      Shape steps = permuted(broadcast_strides(operand, rows), order);
      for (Index& step : steps) step *= row_length;
      return steps;
    };
    ScratchLayout layout;
    const RotaryStep step{{permuted(rows, order),
                           {strides(rows, spec_.size), strides(cos, spec_.width), strides(sin, spec_.width)}},
                          tokens,
                          stride,
                          columns,
                          norm_length,
                          layout.add<float>(norm_length > 0 ? in.threads() * padded(columns) : 0)};
    return {{{DType::f32, joined({rows, {spec_.size}})}},
            [this, step](const Call& call) { run(step, call); },
            layout.bytes()};
  }

 private:
  static Shape leading(const Shape& shape) { return sub_shape(shape, 0, rank_of(shape) - 1); }
  // So that no two threads write to one cache line.
  static Index padded(Index columns) { return round_up(columns, 16); }

  // Dense rows can be cut anywhere between heads and norms.
  Index token_stride(const Inputs& in, Index norm_length) const {
    require_least_rank(in, kRotarySource, 1);
    const Index row = in.shape(kRotarySource).back();
    const Index least = std::max(norm_length, spec_.size);
    return row > 0 && (spec_.columns > 0 || row % least == 0) ? row : least;
  }

  Shape table_shape(const Inputs& in, RotaryInput table) const {
    if (spec_.width == 0) return {};
    if (in.rank(table) == 0 || in.shape(table).back() != spec_.width)
      fail("a table of shape {} cannot turn {} values", to_string(in.shape(table)), spec_.width);
    return leading(in.shape(table));
  }

  // The axes of the result's rows, as the source has them. Those along which the tables repeat the heads come
  // first, so that the source is just read again from its start.
  Shape source_order(const Shape& x, const Shape& rows) const {
    const Index added = rank_of(rows) - rank_of(x);
    Shape order = all_axes(rank_of(rows));
    for (Index axis = 0; axis + 1 < rank_of(spec_.order); ++axis)
      order[added + spec_.order[axis]] = added + axis;
    std::ranges::stable_partition(order, [&](Index axis) { return axis < added || x[axis - added] == 1; });
    return order;
  }

  void run(const RotaryStep& step, const Call& call) const {
    const Index count = step.heads.count() / (step.columns / spec_.size);
    for_each_item(call.pool, count, grain_for(step.columns), [&](Index token, int thread) {
      const float* x = call.in<float>(kRotarySource) + token % step.tokens * step.stride + spec_.first_column;
      if (step.norm_length > 0) {
        float* const normalized = step.normalized.in(call) + thread * padded(step.columns);
        for (Index i = 0; i < step.columns; i += step.norm_length) {
          vector_kernels().normalize(x + i, call.in<float>(kRotaryScale), call.in<float>(kRotaryBias),
                                     spec_.epsilon, spec_.centred, normalized + i, step.norm_length);
        }
        x = normalized;
      }
      turn_heads(step, call, token, x);
    });
  }

  void turn_heads(const RotaryStep& step, const Call& call, Index token, const float* x) const {
    const Index heads = step.columns / spec_.size;
    step.heads.run(token * heads, (token + 1) * heads, [&](const StridedLoop::Run& run) {
      for (Index i = 0; i < run.length; ++i, x += spec_.size) {
        const auto offset = [&](int operand) { return run.offsets[operand] + i * run.steps[operand]; };
        float* const y = call.out<float>() + offset(0);
        if (spec_.width > 0) {
          rotate_(spec_.pairing, x, call.in<float>(kRotaryCos) + offset(1),
                  call.in<float>(kRotarySin) + offset(2), y, spec_.width);
        }
        std::copy(x + spec_.width, x + spec_.size, y + spec_.width);
      }
    });
  }

  RotarySpec spec_;
  Rotate rotate_ = rotate_kernel();
};

}  // namespace

std::unique_ptr<Op> make_rotary(Attributes& attributes) { return std::make_unique<Rotary>(attributes); }

}  // namespace bitwright
