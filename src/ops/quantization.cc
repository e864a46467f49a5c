// QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear, with ONNX's arithmetic: they divide by the
// scale, where formats/encode.h multiplies by its reciprocal. So does a QuantizeLinear with Cadence's mark.
#include <algorithm>
#include <array>

#include "base/input_limits.h"
#include "formats/encode.h"
#include "kernels/conv/codes.h"
#include "kernels/vector/vector.h"
#include "ops/cadence.h"
#include "ops/cast.h"
#include "ops/operands.h"
#include "ops/registry.h"

namespace bitwright {
namespace {

using Block = std::array<float, kCastBlock>;

constexpr std::size_t kScale = 1;
constexpr std::size_t kZeroPoint = 2;

/// Which entry of the scale and the zero point each element takes.
class ScaleLayout {
 public:
  ScaleLayout(const Inputs& in, Index axis, Index block_size) : count_(in.count(0)) {
    const bool is_single = in.count(kScale) == 1 && (block_size == 0 || in.rank(kScale) <= 1);
    if (is_single) {
      require_one_value(in, kZeroPoint);
      return;
    }
    axis = normalize_axis(axis, in.rank(0));
    const AxisSplit split(in.shape(0), axis);
    size_ = split.size;
    inner_ = split.inner;
    block_ = std::min(block_size, size_);
    Shape expected = {size_};
    if (block_size != 0) {
      expected = in.shape(0);
      expected[axis] = size_ == 0 ? 0 : ceil_div(size_, block_);
    }
    require_shape(in, kScale, expected);
    require_shape(in, kZeroPoint, expected);
  }

  bool is_per_tensor() const { return inner_ == 0; }

  /// Calls `body(start, n, scales, zero_points)` for each block of the elements.
  void run(const Call& call, FunctionRef<void(Index, Index, const float*, const float*)> body) const {
    call.pool.run_ranges(ceil_div(count_, kCastBlock), kGrain / kCastBlock, [&](Index begin, Index end) {
      Block scales;
      Block zero_points{};
      for (Index block = begin; block < end; ++block) {
        const Index start = block * kCastBlock;
        const Index n = std::min(kCastBlock, count_ - start);
        if (block == begin || !is_per_tensor()) {
          spread(*call.inputs[kScale], start, n, scales.data());
          if (call.in(kZeroPoint) != nullptr) spread(*call.inputs[kZeroPoint], start, n, zero_points.data());
        }
        body(start, n, scales.data(), zero_points.data());
      }
    });
  }

 private:
  /// Elements in a row that take one entry, or entries in a row.
  struct Stretch {
    Index entry;
    Index length;
    bool shares_entry;
  };

  Stretch stretch_at(Index position) const {
    if (is_per_tensor()) return {0, count_, true};
    const Index within = position % inner_;
    const Index along = position / inner_ % size_;
    if (block_ == 0) {
      return inner_ == 1 ? Stretch{along, size_ - along, false} : Stretch{along, inner_ - within, true};
    }
    const Index block = position / (inner_ * size_) * ceil_div(size_, block_) + along / block_;
    if (inner_ == 1) return {block, std::min(block_ - along % block_, size_ - along), true};
    return {block * inner_ + within, inner_ - within, false};
  }

  void spread(const Tensor& entries, Index start, Index n, float* values) const {
    for (Index done = 0; done < n;) {
      const Stretch stretch = stretch_at(start + done);
      const Index length = std::min(stretch.length, n - done);
      convert(entries.dtype(), entries.bytes(), stretch.entry, DType::f32, values, done,
              stretch.shares_entry ? 1 : length);
      if (stretch.shares_entry) std::fill_n(values + done + 1, length - 1, float{values[done]});
      done += length;
    }
  }

  Index count_;
  Index size_ = 0;
  Index inner_ = 0;
  Index block_ = 0;
};

/// The elements as float32: where they lie, or converted into `spare`.
const float* floats_of(const Tensor& tensor, Index start, Index n, Block& spare) {
  if (tensor.dtype() == DType::f32) return reinterpret_cast<const float*>(tensor.bytes()) + start;
  convert(tensor.dtype(), tensor.bytes(), start, DType::f32, spare.data(), 0, n);
  return spare.data();
}

/// Rounds values to float16 or bfloat16. Other precisions leave them as they are.
void round_to(DType precision, float* values, Index n) {
  if (dtype_bits(precision) != 16) return;
  std::array<std::uint16_t, kCastBlock> codes;
  convert(DType::f32, values, 0, precision, codes.data(), 0, n);
  convert(precision, codes.data(), 0, DType::f32, values, 0, n);
}

/// clamp(round(quotient) + zero point), with ties to even. NaN gives the lowest code.
void store_integers(const float* quotients, const float* zero_points, Tensor& y, Index start, Index n) {
  constexpr float kRounder = 0x1.8p23F;  // floats near it are 1 apart; what it spoils is clamped anyway
  const CodeRange range = code_range(y.dtype());
  const auto lowest = static_cast<float>(range.lowest);
  const auto highest = static_cast<float>(range.highest);
  Block clamped;
  for (Index i = 0; i < n; ++i) {
    const float code = quotients[i] + kRounder - kRounder + zero_points[i];
    clamped[i] = std::min(highest, std::max(lowest, code));
  }
  std::array<std::int32_t, kCastBlock> codes;
  for (Index i = 0; i < n; ++i) codes[i] = static_cast<std::int32_t>(clamped[i]);
  convert(DType::i32, codes.data(), 0, y.dtype(), y.bytes(), start, n);
}

std::optional<DType> dtype_attribute(Attributes& attributes, const std::string& key) {
  const DType dtype = dtype_from_code(attributes.get<Index>(key, 0));
  return dtype == DType::undefined ? std::nullopt : std::optional(dtype);
}

void require_float_or_narrower(DType dtype) {
  if (!is_floating(dtype) || dtype == DType::f64)
    fail("element type {} is not supported here", dtype_name(dtype));
}

class LinearQuantization : public Op {
 protected:
  explicit LinearQuantization(Attributes& attributes)
      : axis_(attributes.get<Index>("axis", 1)),
        block_size_(attributes.get<Index>("block_size", 0)),
        output_dtype_(dtype_attribute(attributes, "output_dtype")) {
    if (block_size_ < 0) fail("block_size must not be negative, found {}", block_size_);
    require_within_limit(block_size_, kMostElements, "block_size");
  }

  ScaleLayout layout(const Inputs& in) const { return {in, axis_, block_size_}; }
  DType output_dtype(DType otherwise) const { return output_dtype_.value_or(otherwise); }

 private:
  Index axis_;
  Index block_size_;
  std::optional<DType> output_dtype_;
};

class QuantizeLinear final : public LinearQuantization {
 public:
  explicit QuantizeLinear(Attributes& attributes)
      : LinearQuantization(attributes),
        saturate_(attributes.flag("saturate", true)),
        precision_(dtype_attribute(attributes, "precision")),
        by_reciprocal_(has_cadence_mark(attributes.node())) {
    if (precision_) require_float_or_narrower(*precision_);
  }

  Prepared prepare(Inputs& in) const override {
    if (in.dtype(0) != DType::i32) require_float_or_narrower(in.dtype(0));
    if (in.dtype(kScale) != DType::i32) require_float_or_narrower(in.dtype(kScale));
    const DType dtype = output_dtype(in.has(kZeroPoint) ? in.dtype(kZeroPoint) : DType::u8);
    in.require_dtype(kZeroPoint, dtype);
    if (is_integer(dtype) ? dtype_bits(dtype) > 16 : minifloat_of(dtype) == nullptr) {
      fail("quantizing to {} is not supported", dtype_name(dtype));
    }
    const DType precision = precision_.value_or(in.dtype(kScale));
    const ScaleLayout scale_layout = layout(in);
    if (scale_layout.is_per_tensor() && dtype == DType::u8 && in.has(kZeroPoint) &&
        in.dtype(0) == DType::f32 && in.dtype(kScale) == DType::f32 && precision == DType::f32) {
      return {{{dtype, in.shape(0)}}, [this](const Call& call) { quantize_to_bytes(call); }};
    }
    return {{{dtype, in.shape(0)}}, [this, precision, scale_layout](const Call& call) {
              scale_layout.run(call,
                               [&](Index start, Index n, const float* scales, const float* zero_points) {
                                 Block quotients;
                                 const float* const x = floats_of(*call.inputs[0], start, n, quotients);
                                 divide(x, scales, quotients.data(), n);
                                 round_to(precision, quotients.data(), n);
                                 store(call, quotients.data(), zero_points, start, n);
                               });
            }};
  }

 private:
  void divide(const float* x, const float* scales, float* quotients, Index n) const {
    const VectorKernels& vector = vector_kernels();
    if (!by_reciprocal_) return vector.combine(Operation::divide, x, 1, scales, 1, quotients, n);
    constexpr float kOne = 1;
    Block reciprocals;
    vector.combine(Operation::divide, &kOne, 0, scales, 1, reciprocals.data(), n);
    vector.combine(Operation::multiply, x, 1, reciprocals.data(), 1, quotients, n);
  }

  void quantize_to_bytes(const Call& call) const {
    const auto quantize = by_reciprocal_ ? vector_kernels().quantize : code_kernels().quantize;
    const Scaling scaling{*call.in<float>(kScale), *call.in<std::uint8_t>(kZeroPoint)};
    call.pool.run_ranges(call.inputs[0]->size(), 2 * kGrain, [&](Index begin, Index end) {
      quantize(call.in<float>(0) + begin, scaling, call.out<std::uint8_t>() + begin, end - begin);
    });
  }

  void store(const Call& call, float* quotients, const float* zero_points, Index start, Index n) const {
    Tensor& y = *call.outputs[0];
    if (is_integer(y.dtype())) {
      store_integers(quotients, zero_points, y, start, n);
      return;
    }
    for (Index i = 0; i < n && call.in(kZeroPoint) != nullptr; ++i) quotients[i] += zero_points[i];
    convert(DType::f32, quotients, 0, y.dtype(), y.bytes(), start, n, {.saturate = saturate_});
  }

  bool saturate_;
  std::optional<DType> precision_;
  bool by_reciprocal_;
};

class DequantizeLinear final : public LinearQuantization {
 public:
  explicit DequantizeLinear(Attributes& attributes) : LinearQuantization(attributes) {}

  Prepared prepare(Inputs& in) const override {
    require_castable(in.dtype(0));
    require_float_or_narrower(in.dtype(kScale));
    in.require_dtype(kZeroPoint, in.dtype(0));
    const DType dtype = output_dtype(in.dtype(kScale));
    require_float_or_narrower(dtype);
    if (layout(in).is_per_tensor() && in.dtype(0) == DType::u8 && in.has(kZeroPoint) &&
        in.dtype(kScale) == DType::f32 && dtype == DType::f32) {
      return {{{dtype, in.shape(0)}}, dequantize_bytes};
    }
    return {{{dtype, in.shape(0)}}, [dtype, layout = layout(in)](const Call& call) {
              layout.run(call, [&](Index start, Index n, const float* scales, const float* zero_points) {
                Block values;
                const float* const x = floats_of(*call.inputs[0], start, n, values);
                float* const y = dtype == DType::f32 ? call.out<float>() + start : values.data();
                for (Index i = 0; i < n; ++i) y[i] = (x[i] - zero_points[i]) * scales[i];
                if (dtype != DType::f32) convert(DType::f32, y, 0, dtype, call.out(), start, n);
              });
            }};
  }

 private:
  static void dequantize_bytes(const Call& call) {
    call.pool.run_ranges(call.inputs[0]->size(), 2 * kGrain, [&](Index begin, Index end) {
      const Scaling scaling{*call.in<float>(kScale), *call.in<std::uint8_t>(kZeroPoint)};
      code_kernels().dequantize(call.in<std::uint8_t>(0) + begin, scaling, call.out<float>() + begin,
                                end - begin);
    });
  }
};

Range range_of_input(const Call& call) {
  constexpr Index kMostParts = 64;
  const Index count = call.inputs[0]->size();
  const Index parts = std::min(ceil_div(count, 2 * kGrain), kMostParts);
  std::array<Range, kMostParts> ranges;
  call.pool.run(parts, [&](Index part, int /*thread*/) {
    const Index begin = count * part / parts;
    ranges[part] = vector_kernels().range(call.in<float>(0) + begin, count * (part + 1) / parts - begin);
  });
  Range all;
  for (const Range& range : ranges) all = {lesser_of(all.low, range.low), greater_of(all.high, range.high)};
  return all;
}

void quantize_dynamically(const Call& call) {
  const Range range = range_of_input(call);
  const float scale = range.high == range.low ? 1.0F : (range.high - range.low) / 255;
  const float zero_quotient = -range.low / scale;
  const float no_offset = 0;
  *call.out<float>(1) = scale;
  store_integers(&zero_quotient, &no_offset, *call.outputs[2], 0, 1);

  const Index count = call.inputs[0]->size();
  call.pool.run_ranges(count, kGrain, [&](Index begin, Index end) {
    Block zero_points;
    zero_points.fill(*call.out<std::uint8_t>(2));
    for (Index start = begin; start < end; start += kCastBlock) {
      const Index n = std::min(kCastBlock, end - start);
      Block quotients;
      vector_kernels().combine(Operation::divide, call.in<float>(0) + start, 1, &scale, 0, quotients.data(),
                               n);
      store_integers(quotients.data(), zero_points.data(), *call.outputs[0], start, n);
    }
  });
}

Prepared dynamic_quantize_linear(Inputs& in) {
  in.require_dtype(0, DType::f32);
  return {{{DType::u8, in.shape(0)}, {DType::f32, {}}, {DType::u8, {}}}, quantize_dynamically};
}

}  // namespace

std::vector<OpDef> quantization_ops() {
  return {
      {"QuantizeLinear", make<QuantizeLinear>, 2, 3},
      {"DequantizeLinear", make<DequantizeLinear>, 2, 3},
      {"DynamicQuantizeLinear", make<Plain, dynamic_quantize_linear>},
  };
}

}  // namespace bitwright
