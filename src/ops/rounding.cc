#include "ops/rounding.h"

#include <numeric>

#include "kernels/encode/encode.h"
#include "kernels/vector/vector.h"
#include "ops/operands.h"

namespace bitwright {
namespace {

// Rounds a group of lines as one row of the encoder. Each is padded with zeros to whole blocks and rotations,
// which changes no scale, and keeps blocks from reaching into the next line.
class LineRounder {
 public:
  LineRounder(Format format, const AxisSplit& split, Index lines_per_outer_scale)
      : format_(std::move(format)), split_(split) {
    constexpr Index kLongestPadding = 128;
    const Index rotated = encoded_columns(format_, split.size);
    if (format_.block > rotated + kLongestPadding) format_.block = rotated;
    stride_ = std::max<Index>(
        round_up(rotated, std::lcm(std::max<Index>(format_.block, 1), encoded_columns(format_, 1))), 1);
    group_ = format_.has_outer_scale() ? std::max<Index>(lines_per_outer_scale, 1) : grain_for(stride_);
  }

  Index groups() const { return ceil_div(split_.lanes(), group_); }
  Index group_values() const { return checked_product(group_, stride_); }
  bool needs_buffer() const { return split_.inner != 1 || stride_ != split_.size; }

  void round_group(Index group, const float* x, float* y, float* buffer) const {
    const Index first = group * group_;
    const Index lines = std::min(group_, split_.lanes() - first);
    if (!needs_buffer()) return round(x + first * stride_, y + first * stride_, lines * stride_);
    std::fill_n(buffer, lines * stride_, 0.0F);
    for_each_value(first, lines, [&](Index place, Index slot) { buffer[slot] = x[place]; });
    round(buffer, buffer, lines * stride_);
    for_each_value(first, lines, [&](Index place, Index slot) { y[place] = buffer[slot]; });
  }

 private:
  void round(const float* x, float* y, Index n) const {
    finish_row(format_, round_row(format_, x, y, n), y, n);
  }

  template <class Visit>
  void for_each_value(Index first, Index lines, Visit visit) const {
    for (Index line = 0; line < lines; ++line) {
      const Index start = split_.lane_start(first + line);
      for (Index i = 0; i < split_.size; ++i) visit(start + i * split_.inner, line * stride_ + i);
    }
  }

  Format format_;
  AxisSplit split_;
  Index stride_ = 0;  // of the padded lines
  Index group_ = 0;   // lines
};

class FormatRounding final : public Op {
 public:
  explicit FormatRounding(Attributes& attributes)
      : format_(parse_format(attributes.require<std::string>("format"))),
        axis_(attributes.get<Index>("axis", -1)),
        per_image_(attributes.flag("per_image")) {
    if (const std::string refusal = run_time_refusal(format_); !refusal.empty()) fail("{}", refusal);
  }

  Prepared prepare(Inputs& in) const override {
    in.require_dtype(0, DType::f32);
    if (per_image_) require_least_rank(in, 0, 2);
    const AxisSplit split = lines_of(in.shape(0));
    const LineRounder rounder(format_, split,
                              per_image_ ? split.lanes() / std::max<Index>(in.shape(0)[0], 1) : 1);
    const Index buffer_size = rounder.needs_buffer() ? rounder.group_values() : 0;
    ScratchLayout layout;
    const auto buffers = layout.add<float>(checked_product(buffer_size, in.threads()));
    const auto run = [=](const Call& call) {
      for_each_item(call.pool, rounder.groups(), grain_for(rounder.group_values()),
                    [&](Index group, int thread) {
                      rounder.round_group(group, call.in<float>(0), call.out<float>(),
                                          buffers.in(call) + thread * buffer_size);
                    });
    };
    return {{in.type(0)}, run, layout.bytes()};
  }

 private:
  // As for MatMul, a vector is summed along its one axis on either side.
  AxisSplit lines_of(const Shape& shape) const {
    if (rounds_each_alone(format_) || shape.empty()) return {{element_count(shape), 1}, 1};
    return {shape, normalize_axis(std::max(axis_, -rank_of(shape)), rank_of(shape))};
  }

  Format format_;
  Index axis_;
  bool per_image_;
};

}  // namespace

std::string run_time_refusal(const Format& format) {
  if (format.is_tiled) return "tiles span several tokens, so they are for weights; use blocks along a row";
  if (format.rounding == CodeRounding::stochastic)
    return "stochastic rounding is for weights, since a sample would depend on its place in the batch";
  if (format.has_outer_scale() && format.per == Grouping::tensor) {
    return R"(one scale for a tensor must be calibrated, which only plain integers of 8 or 16 bits can be; )"
           R"(use per = "row")";
  }
  return {};
}

void finish_row(const Format& format, float outer_scale, float* values, Index n) {
  if (format.has_outer_scale())
    vector_kernels().combine(Operation::multiply, values, 1, &outer_scale, 0, values, n);
  if (format.hadamard) unrotate_row(values, n);
}

std::unique_ptr<Op> make_rounding(Attributes& attributes) {
  return std::make_unique<FormatRounding>(attributes);
}

}  // namespace bitwright
