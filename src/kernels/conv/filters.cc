#include "kernels/conv/filters.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/conv/byte_depthwise.h"
#include "kernels/conv/depthwise.h"
#include "kernels/conv/direct.h"
#include "kernels/conv/winograd.h"
#include "kernels/gemm/zero_points.h"
#include "kernels/lines.h"

namespace bitwright {
namespace {

// The sums of a run of pixels stay in the first-level cache until the epilogue has taken them.
constexpr Index kRunBytes = 8192;

// The same epilogue, for a product that holds the columns from `first` on.
Epilogue from_column(Epilogue epilogue, Index first) {
  if (epilogue.integer_bias != nullptr) epilogue.integer_bias += first;
  if (epilogue.bias != nullptr) epilogue.bias += first;
  if (epilogue.factor.data != nullptr) epilogue.factor.data += first * kFloatBytes;
  if (epilogue.residual.data != nullptr) epilogue.residual.data += byte_size(epilogue.residual.dtype, first);
  epilogue.output.data += byte_size(epilogue.output.dtype, first);
  return epilogue;
}

// One matrix product for each group.
class GemmFilters final : public Filters {
 public:
  GemmFilters(std::vector<PackedWeights> groups, const FilterShape& shape)
      : groups_(std::move(groups)), shape_(shape) {}

  ConvolutionPlan plan(const Window& window, Index images, int threads) const override {
    return shape_.transposed ? plan_transposed(window, images, threads)
                             : plan_product(window, images, threads);
  }

 private:
  ConvolutionPlan plan_product(const Window& window, Index images, int threads) const {
    const Index columns = groups_[0].columns();
    const Gemm gemm(groups_[0].kernel(),
                    {images * window.output_pixels(), columns, shape_.depth(), shape_.groups}, threads,
                    shape_.engine);
    const auto run = [=, this](const LeftOperand& input, const Epilogue& epilogue, ThreadPool& pool,
                               std::byte* scratch) {
      const auto product = [&](Index group) {
        LeftOperand left = input;
        left.data += byte_size(left.dtype, group * (shape_.inputs / shape_.groups));
        if (!window.is_pointwise()) left.window = &window;
        return Product{
            .left = left, .weights = &groups_[group], .epilogue = from_column(epilogue, group * columns)};
      };
      gemm.run(product, pool, scratch);
    };
    return {run, gemm.scratch_bytes(), work_at(images * window.output_pixels())};
  }

  KernelWork work_at(Index pixels) const {
    const double products =
        static_cast<double>(pixels) * static_cast<double>(shape_.columns() * shape_.depth());
    return {groups_[0].kernel().lane, products, shape_.groups * groups_[0].bytes()};
  }

  // Each input pixel's share of every tap comes from one product. Each output pixel then adds the shares that
  // land on it, so no two threads write one place.
  ConvolutionPlan plan_transposed(const Window& window, Index images, int threads) const {
    const Index input_pixels = images * window.output_pixels();
    const Index output_pixels = images * window.input_pixels();
    const ConvolutionPlan shares = plan_product(Window{}, input_pixels, threads);
    const Index shares_bytes =
        round_up(element_count(Shape{input_pixels, shape_.columns()}) * kFloatBytes, kLine);
    const Index run_pixels = ceil_div(kRunBytes, std::max<Index>(shape_.outputs, 1) * kFloatBytes);
    const Index sums_bytes = round_up(run_pixels * shape_.outputs * kFloatBytes, kLine);
    const auto run = [=, this](const LeftOperand& input, const Epilogue& epilogue, ThreadPool& pool,
                               std::byte* scratch) {
      shares.run(input, {.output = {scratch, shape_.columns()}}, pool, scratch + shares_bytes);
      pool.run(ceil_div(output_pixels, run_pixels), [&](Index task, int thread) {
        std::byte* const sums = scratch + shares_bytes + thread * sums_bytes;
        const Index pixels = std::min(run_pixels, output_pixels - task * run_pixels);
        std::memset(sums, 0, sums_bytes);
        for (Index i = 0; i < pixels; ++i) {
          add_shares(window, task * run_pixels + i, reinterpret_cast<const float*>(scratch),
                     reinterpret_cast<float*>(sums) + i * shape_.outputs);
        }
        finish_kernel()(epilogue, {sums, shape_.outputs, task * run_pixels, pixels, 0, shape_.outputs});
      });
    };
    return {run, shares_bytes + std::max<std::size_t>(shares.scratch_bytes, threads * sums_bytes),
            shares.work};
  }

  void add_shares(const Window& window, Index pixel, const float* shares, float* sums) const {
    const Index width = shape_.outputs / shape_.groups;
    const VectorKernels& vector = vector_kernels();
    for_each_reader(window, pixel, [&](Index source, Index tap) {
      for (Index group = 0; group < shape_.groups; ++group) {
        const float* const share = shares + source * shape_.columns() + (group * shape_.taps + tap) * width;
        vector.combine(Operation::add, sums + group * width, 1, share, 1, sums + group * width, width);
      }
    });
  }

  std::vector<PackedWeights> groups_;
  FilterShape shape_;
};

// Denormals do not count, since the bf16 instruction would take them for zero.
bool holds_only_bf16(const float* values, Index count) {
  return std::all_of(values, values + count, [](float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return (bits & 0xffff) == 0 && ((bits & 0x7f800000) != 0 || value == 0);
  });
}

QuantizedWeights group_of(const QuantizedWeights& weights, Index group, Index groups) {
  const auto part = [&](const auto& values) {
    const Index size = std::ssize(values) / groups;
    return std::decay_t<decltype(values)>(values.begin() + group * size, values.begin() + (group + 1) * size);
  };
  return {part(weights.codes), part(weights.scalings), weights.columns / groups, weights.depth,
          weights.block};
}

}  // namespace

std::unique_ptr<Filters> pack_filters(RightMatrix<float> weights, const FilterShape& shape) {
  if (shape.engine == nullptr) {
    if (std::unique_ptr<Filters> filters = pack_winograd_filters(weights, shape)) return filters;
    if (suits_depthwise(shape)) return pack_depthwise_filters(weights, shape);
  }
  const Index columns = shape.columns() / shape.groups;
  std::vector<PackedWeights> groups;
  for (Index group = 0; group < shape.groups; ++group, weights.data += columns * weights.column_stride) {
    groups.emplace_back(weights, columns, shape.depth());
  }
  return std::make_unique<GemmFilters>(std::move(groups), shape);
}

std::unique_ptr<Filters> pack_linear_filters(RightMatrix<float> weights, const float* scales,
                                             const FilterShape& shape, LeftType left) {
  const Index count = shape.outputs * shape.inputs;
  const GemmKernel& wanted =
      left == LeftType::bf16 && shape.engine == nullptr ? bf16_kernel() : float_kernel();
  // Halved weights must be widened again for a float kernel, which pays only if they come from beyond the
  // cache.
  const bool halving_pays =
      wanted.lane == Lane::bf16x2 || count * kFloatBytes > static_cast<Index>(cache_sizes().l2);
  const bool is_bf16 = halving_pays && holds_only_bf16(weights.data, count);
  if (!is_bf16 && scales == nullptr) return pack_filters(weights, shape);
  const auto make_column = [&](Index column, float* values) {
    const float* const source = weights.from_column(column).data;
    for (Index k = 0; k < shape.inputs; ++k) values[k] = source[k * weights.depth_stride];
    return scales != nullptr ? scales[column] : 1.0F;
  };
  ThreadPool pool(1);
  std::vector<PackedWeights> groups;
  groups.emplace_back(MadeWeights{make_column, shape.outputs, shape.inputs, is_bf16},
                      is_bf16 ? wanted : float_kernel(), pool);
  return std::make_unique<GemmFilters>(std::move(groups), shape);
}

std::unique_ptr<Filters> linear_filters(PackedWeights weights, const FilterShape& shape) {
  std::vector<PackedWeights> groups;
  groups.push_back(std::move(weights));
  return std::make_unique<GemmFilters>(std::move(groups), shape);
}

std::unique_ptr<Filters> pack_filters(QuantizedWeights weights, const FilterShape& shape, LeftType left) {
  // These ways take one scale for each output.
  if (left == LeftType::codes && weights.block >= weights.depth && shape.line_taps > 0) {
    if (std::unique_ptr<Filters> filters = pack_winograd_filters(weights, shape)) return filters;
    const ByteKernels* const bytes = byte_kernels();
    const bool takes_bytes = bytes != nullptr && !weights.codes.empty() && weights.depth <= kSafeDepth &&
                             fold_zero_points(weights);
    if (takes_bytes && suits_byte_depthwise(shape))
      return pack_byte_depthwise_filters(weights, shape, *bytes);
    if (suits_depthwise(shape)) return pack_depthwise_filters(weights, shape);
    if (takes_bytes && suits_direct(shape, *bytes))
      return pack_direct_filters(std::move(weights), shape, *bytes);
  }
  const GemmKernel& kernel = PackedWeights::choose_kernel(weights, left);
  std::vector<PackedWeights> groups;
  if (shape.groups == 1) {
    groups.emplace_back(std::move(weights), kernel, left);
  } else {
    for (Index group = 0; group < shape.groups; ++group)
      groups.emplace_back(group_of(weights, group, shape.groups), kernel, left);
  }
  return std::make_unique<GemmFilters>(std::move(groups), shape);
}

}  // namespace bitwright
