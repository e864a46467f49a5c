#include "ops/layer.h"

#include <algorithm>
#include <cmath>

#include "formats/encode.h"
#include "kernels/conv/pooled.h"
#include "kernels/encode/encode.h"
#include "kernels/gemm/convert.h"
#include "kernels/gemm/engine.h"
#include "ops/operands.h"
#include "ops/strided.h"
#include "ops/work.h"

namespace bitwright {
namespace {

// Quantizes whole images before a convolution, which reads each value once for every tap.
class ImageQuantizer {
 public:
  ImageQuantizer(DType codes, Index images, Index image_size, int threads, ScratchLayout& layout)
      : images_(images),
        image_size_(image_size),
        pieces_(std::clamp<Index>(image_size / kGrain, 1, threads)),
        ranges_(layout.add<Range>(images * pieces_)),
        scalings_(layout.add<Scaling>(images)),
        codes_(layout.add<std::byte>(static_cast<Index>(byte_size(codes, images * image_size)))) {}

  void run(const Call& call, const Format& format, LeftOperand& left) const {
    const VectorKernels& vector = vector_kernels();
    const float* const x = call.in<float>(kLayerValues);
    call.pool.run(images_ * pieces_, [&](Index piece, int) {
      ranges_.in(call)[piece] = vector.range(x + start(piece), start(piece + 1) - start(piece));
    });
    for (Index image = 0; image < images_; ++image) {
      const Range* const ranges = ranges_.in(call) + image * pieces_;
      // The extremes of the pieces' extremes.
      scalings_.in(call)[image] = choose_scaling(format, vector.range(&ranges->low, 2 * pieces_));
    }
    call.pool.run(images_ * pieces_, [&](Index piece, int) {
      const Scaling scaling = scalings_.in(call)[piece / pieces_];
      const Index first = start(piece);
      const Index count = start(piece + 1) - first;
      if (format.element == DType::i16) {
        convert_kernels(active_isa())
            .quantize_words(x + first, scaling, code_range(format).lowest,
                            reinterpret_cast<std::int16_t*>(codes_.in(call)) + first, count);
      } else {
        vector.quantize(x + first, scaling, reinterpret_cast<std::uint8_t*>(codes_.in(call)) + first, count);
      }
    });
    left.data = codes_.in(call);
    left.dtype = format.element;
    left.scalings = scalings_.in(call);
  }

 private:
  Index start(Index piece) const {
    return piece / pieces_ * image_size_ + piece % pieces_ * image_size_ / pieces_;
  }

  Index images_;
  Index image_size_;
  Index pieces_;  // of each image
  ScratchLayout::Part<Range> ranges_;
  ScratchLayout::Part<Scaling> scalings_;
  ScratchLayout::Part<std::byte> codes_;
};

// A tensor that is broadcast to a larger shape in scratch memory, for the rare operand that needs it.
class Expansion {
 public:
  Expansion(const TensorType& from, const Shape& to, ScratchLayout& layout)
      : copy_(from.dtype, to, {broadcast_strides(from.shape, to)}),
        target_(layout.add<std::byte>(static_cast<Index>(byte_size(from.dtype, element_count(to))))) {}

  std::byte* run(const Call& call, const std::byte* source) const {
    copy_.run(call.pool, source, target_.in(call));
    return target_.in(call);
  }

 private:
  StridedCopy copy_;
  ScratchLayout::Part<std::byte> target_;
};

// A layer, specialized to the shapes of its inputs.
struct LayerStep {
  ConvolutionPlan plan;
  ScratchLayout::Part<std::byte> plan_scratch;
  LeftOperand left;   // without its data
  Epilogue epilogue;  // without its residual's and its output's
  Index rows;         // of the output
  std::optional<ImageQuantizer> image_quantizer;
  std::optional<Expansion> residual_expansion;
  std::optional<Expansion> factor_expansion;
  // Where the residual or the factor is the larger operand, the product is made first, and expanded in its
  // turn.
  std::optional<Expansion> product_expansion;
  ScratchLayout::Part<std::byte> product;
  Index product_columns = 0;
};

// How many neighbouring rows of `output` share each row of `operand`, which broadcasts to it. 0 if it is not
// that simple.
Index rows_sharing(const Shape& operand, const Shape& output) {
  if (operand.empty() || operand.back() != output.back()) return 0;
  const Index missing = rank_of(output) - rank_of(operand);
  Index axis = rank_of(output) - 1;
  while (axis > 0 && (axis <= missing || operand[axis - 1 - missing] == 1)) --axis;
  const bool is_whole = element_count(operand) == element_count(output, 0, axis) * output.back();
  return is_whole ? element_count(output, axis, rank_of(output) - 1) : 0;
}

// What the plan's kernel does, which for Winograd's form is fewer products and more weights than the plain
// sum.
Work work_of_layer(const LayerSpec& spec, const LayerGeometry& geometry, const ConvolutionPlan& plan) {
  if (plan.work) {
    Work work = work_on_lanes(plan.work->lane, plan.work->products);
    work.weight_bytes = static_cast<double>(plan.work->weight_bytes);
    return work;
  }
  // Every weight is used once at each place.
  const Constant& weights = spec.weights.values;
  Work work = work_of_products(is_coded(spec.left_type()) ? Lane::u8i8x4 : Lane::f32,
                               {geometry.images, geometry.window.output_pixels(), weights.size()});
  work.weight_bytes = static_cast<double>(byte_size(weights.dtype(), weights.size()));
  return work;
}

class Layer final : public Op {
 public:
  explicit Layer(const LayerSpec& spec)
      : spec_(spec), engine_{spec.arithmetic, spec.engine_output}, shape_(spec.shape()) {
    if (spec.arithmetic.is_tenstorrent()) shape_.engine = &engine_;
    filters_ = pack_layer_weights(spec.kind, spec.weights, shape_, spec.left_type());
    if (!spec.bias) return;
    bias_ = spec.bias->load();
    const bool joins_sums = bias_.dtype() == DType::i32 && is_coded(spec.left_type());
    if ((bias_.dtype() != DType::f32 && !joins_sums) || bias_.size() != shape_.outputs) {
      fail("the bias must be float32[{}], found {}", shape_.outputs, to_string(type_of(bias_)));
    }
  }

  Prepared prepare(Inputs& in) const override {
    check_types(in);
    const LayerGeometry geometry(spec_, in.shape(kLayerValues));
    ScratchLayout layout;
    Shape product = geometry.output;
    LayerStep step{spec_.max_pool ? plan_pooled(geometry, *spec_.max_pool, in.threads(), product)
                                  : filters_->plan(geometry.window, geometry.images, in.threads())};
    step.plan_scratch = layout.add<std::byte>(static_cast<Index>(step.plan.scratch_bytes));
    step.left = {.dtype = in.dtype(kLayerValues), .stride = shape_.inputs, .scalings = &spec_.input_scaling};
    step.left.has_measured_zero_points =
        spec_.input_mode == LayerInputMode::measured && spec_.input_format.scale_rule == ScaleRule::affine;
    if (spec_.input_mode == LayerInputMode::measured && spec_.kind == LayerKind::linear) {
      step.left.row_format = &spec_.input_format;
    } else if (spec_.input_mode == LayerInputMode::measured) {
      step.image_quantizer.emplace(spec_.input_format.element, geometry.images,
                                   geometry.window.input_pixels() * shape_.inputs, in.threads(), layout);
      step.left.rows_per_scaling = geometry.window.output_pixels();
    }
    const Shape output = prepare_epilogue(in, product, step, layout);
    return {.outputs = {{spec_.output_dtype, output}},
            .run = [this, step](const Call& call) { run(step, call); },
            .scratch_bytes = layout.bytes(),
            .work = work_of_layer(spec_, geometry, step.plan)};
  }

 private:
  // `shape` becomes that of the pool's result.
  ConvolutionPlan plan_pooled(const LayerGeometry& geometry, const WindowAttributes& pool, int threads,
                              Shape& shape) const {
    const Window window = pool.resolve(sub_shape(shape, 1, 3), pool.kernel_shape);
    std::ranges::copy(window_sizes(window, 2, &WindowAxis::output), shape.begin() + 1);
    return plan_with_max_pool(
        *filters_, {geometry.window, window, geometry.images, shape_.outputs, spec_.output_dtype}, threads);
  }

  void check_types(const Inputs& in) const {
    const bool has_token_codes = spec_.input_mode == LayerInputMode::token_codes;
    const bool takes_codes = spec_.input_mode == LayerInputMode::given || has_token_codes ||
                             (spec_.input_mode == LayerInputMode::fixed &&
                              (spec_.kind != LayerKind::linear || in.dtype(kLayerValues) != DType::f32));
    in.require_dtype(kLayerValues, takes_codes ? DType{spec_.input_format.element} : DType::f32);
    in.require_dtype(kLayerFactor, DType::f32);
    in.require_dtype(kLayerResidual, spec_.residual_scaling ? DType::u8 : DType::f32);
    if (has_token_codes) return;  // their scalings come from our own step
    in.require_dtype(kLayerZeroPoint, DType::u8);
    in.require_dtype(kLayerScale, DType::f32);
    require_one_value(in, kLayerZeroPoint);
    require_one_value(in, kLayerScale);
  }

  // Returns the output's shape.
  Shape prepare_epilogue(const Inputs& in, const Shape& product, LayerStep& step,
                         ScratchLayout& layout) const {
    Shape output = product;
    for (const LayerInput i : {kLayerFactor, kLayerResidual}) {
      if (in.has(i)) output = broadcast_shapes(output, in.shape(i));
    }
    step.rows = element_count(output, 0, rank_of(output) - 1);
    step.epilogue = {.gating = spec_.gating,
                     .rounding = spec_.rounding,
                     .activation = spec_.activation,
                     .output = {nullptr, output.back(), spec_.output_dtype, spec_.output_scaling}};
    if (bias_.dtype() == DType::i32) step.epilogue.integer_bias = bias_.values<std::int32_t>().data();
    if (bias_.dtype() == DType::f32) step.epilogue.bias = bias_.values<float>().data();
    if (in.has(kLayerFactor)) prepare_factor(in, output, step, layout);
    if (in.has(kLayerResidual)) prepare_residual(in, output, step, layout);
    if (element_count(product) != element_count(output)) {
      step.product = layout.add<std::byte>(static_cast<Index>(byte_size(DType::f32, element_count(product))));
      step.product_expansion.emplace(TensorType{DType::f32, product}, output, layout);
      step.product_columns = product.back();
    }
    return output;
  }

  static void prepare_factor(const Inputs& in, const Shape& output, LayerStep& step, ScratchLayout& layout) {
    const Index sharing = rows_sharing(in.shape(kLayerFactor), output);
    step.epilogue.factor.stride = output.back();
    step.epilogue.rows_per_factor = std::max<Index>(sharing, 1);
    if (sharing == 0) step.factor_expansion.emplace(in.type(kLayerFactor), output, layout);
  }

  void prepare_residual(const Inputs& in, const Shape& output, LayerStep& step, ScratchLayout& layout) const {
    const Index columns = output.back();
    const TensorType residual = in.type(kLayerResidual);
    const bool is_one_row =
        in.count(kLayerResidual) == columns && !residual.shape.empty() && residual.shape.back() == columns;
    step.epilogue.residual = {nullptr, is_one_row ? 0 : columns, residual.dtype,
                              spec_.residual_scaling.value_or(Scaling{})};
    if (!is_one_row && in.count(kLayerResidual) != element_count(output)) {
      step.residual_expansion.emplace(residual, output, layout);
    }
  }

  void run(const LayerStep& step, const Call& call) const {
    LeftOperand left = step.left;
    left.data = call.in(kLayerValues);
    Scaling given;
    if (spec_.input_mode == LayerInputMode::given) {
      if (const auto* const zero_point = call.in<std::uint8_t>(kLayerZeroPoint))
        given.zero_point = *zero_point;
      if (const auto* const scale = call.in<float>(kLayerScale)) given.scale = *scale;
      left.scalings = &given;
    }
    if (spec_.input_mode == LayerInputMode::token_codes) {
      left.scalings = call.in<Scaling>(kLayerScale);
      left.rows_per_scaling = 1;
    }
    if (step.image_quantizer) step.image_quantizer->run(call, spec_.input_format, left);
    const auto round_token = [&](Index row, float* values) {
      const float* const token = call.in<float>(kLayerValues) + row * shape_.inputs;
      return round_row(spec_.input_format, token, values, shape_.inputs);
    };
    const MakeRow make_row = round_token;
    if (spec_.input_mode == LayerInputMode::rounded) left.make_row = &make_row;
    multiply(step, call, left);
  }

  static void multiply(const LayerStep& step, const Call& call, const LeftOperand& left) {
    const auto operand = [&](LayerInput i, const std::optional<Expansion>& expansion) {
      return expansion ? expansion->run(call, call.in(i)) : call.in(i);
    };
    Epilogue epilogue = step.epilogue;
    epilogue.output.data = call.out();
    epilogue.factor.data = operand(kLayerFactor, step.factor_expansion);
    epilogue.residual.data = operand(kLayerResidual, step.residual_expansion);
    if (!step.product_expansion) return step.plan.run(left, epilogue, call.pool, step.plan_scratch.in(call));

    const Epilogue first_stages{.integer_bias = std::exchange(epilogue.integer_bias, nullptr),
                                .bias = std::exchange(epilogue.bias, nullptr),
                                .gating = std::exchange(epilogue.gating, std::nullopt),
                                .output = {step.product.in(call), step.product_columns}};
    step.plan.run(left, first_stages, call.pool, step.plan_scratch.in(call));
    const Index columns = epilogue.output.stride;
    finish_kernel()(epilogue, {step.product_expansion->run(call, step.product.in(call)), columns, 0,
                               step.rows, 0, columns});
  }

  LayerSpec spec_;
  MatrixEngine engine_;
  FilterShape shape_;
  std::unique_ptr<Filters> filters_;
  Tensor bias_;
};

}  // namespace

FilterShape LayerSpec::shape() const {
  const Shape& sizes = weights.values.shape();
  FilterShape result = filter_shape(kind, sizes, weights.output_axis, groups);
  const auto all_ones = [](const Shape& values) {
    return std::ranges::count(values, 1) == std::ssize(values);
  };
  result.is_dense_3x3 = kind == LayerKind::conv && sub_shape(sizes, 2, rank_of(sizes)) == Shape{3, 3} &&
                        all_ones(window.strides) && all_ones(window.dilations);
  if (result_sizes.size() == 2) {
    result.height = result_sizes[0];
    result.width = result_sizes[1];
  }
  return result;
}

LeftType LayerSpec::left_type() const {
  switch (input_mode) {
    case LayerInputMode::floats:
      return LeftType::floats;
    case LayerInputMode::bf16:
      return LeftType::bf16;
    case LayerInputMode::rounded:
      if (kind != LayerKind::linear || input_format.hadamard) fail("this layer cannot round its own input");
      return is_exact_in_bf16(input_format) ? LeftType::bf16 : LeftType::floats;
    default:
      return input_format.element == DType::i16 ? LeftType::words : LeftType::codes;
  }
}

LayerGeometry::LayerGeometry(const LayerSpec& spec, const Shape& input) : output(input) {
  const FilterShape shape = spec.shape();
  const Shape& weights = spec.weights.values.shape();
  const Index rank = rank_of(input);
  const bool is_linear = spec.kind == LayerKind::linear;
  const bool rank_fits =
      is_linear ? rank >= 1 && (rank == 2 || !spec.needs_matrix) : rank == rank_of(weights);
  if (!rank_fits || input.back() != shape.inputs) {
    fail("an input of shape {} does not fit weights of shape {}",
         to_string(is_linear ? input : permuted(input, to_channels_first(rank))), to_string(weights));
  }
  output.back() = spec.gating ? shape.outputs / 2 : shape.outputs;
  images = is_linear ? element_count(input, 0, rank - 1) : input[0];
  if (is_linear) return;
  const Shape sizes = sub_shape(input, 1, rank - 1);
  const Shape kernel = sub_shape(weights, 2, rank);
  window =
      shape.transposed ? spec.window.resolve_transposed(sizes, kernel) : spec.window.resolve(sizes, kernel);
  std::ranges::copy(
      window_sizes(window, rank - 2, shape.transposed ? &WindowAxis::input : &WindowAxis::output),
      output.begin() + 1);
  element_count(output);  // throws if it overflows
}

std::unique_ptr<Op> make_layer(const LayerSpec& spec) { return std::make_unique<Layer>(spec); }

}  // namespace bitwright
