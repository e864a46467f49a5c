#include "quantize/algorithms/rounding.h"

#include <algorithm>
#include <numeric>

#include "kernels/encode/encode.h"
#include "ops/registry.h"
#include "ops/rounding.h"
#include "quantize/algorithms/gptq.h"

namespace bitwright {
namespace {

constexpr Index kRotatedRun = 16;

// One for each column: what smoothing multiplies it by.
std::vector<float> column_factors(const LayerInputView& view, std::span<const float> by_channel) {
  std::vector<float> factors(view.width(), 1);
  for (Index column = 0; !by_channel.empty() && column < std::ssize(factors); ++column)
    factors[column] = 1 / by_channel[view.channel_of(column)];
  return factors;
}

// A copy whose rows are padded and rotated, if the format does that.
Tensor prepared_copy(const Format& format, const Tensor& matrix) {
  if (!format.hadamard) return matrix.clone();
  const Index columns = matrix.shape()[1];
  Tensor copy = zeros({matrix.shape()[0], encoded_columns(format, columns)});
  const Rows rows = Rows::of(copy);
  for (Index row = 0; row < matrix.shape()[0]; ++row) {
    std::copy_n(&matrix.values<float>()[row * columns], columns, rows[row]);
    rotate_row(rows[row], rows.stride);
  }
  return copy;
}

// [groups, columns]. An input that was quiet in the samples may not always be, so each gets a floor.
Tensor importance_of(const Format& format, const InputEvidence& evidence, bool without_mean) {
  constexpr float kFloor = 0.1F;
  std::vector<float> energies = evidence.statistics.energies(without_mean);
  std::ranges::transform(energies, column_factors(evidence.view, evidence.factors), energies.begin(),
                         [](float energy, float factor) { return energy * factor * factor; });
  const float typical = typical_of(energies);
  const Index depth = evidence.view.depth();
  Tensor importance = zeros({evidence.view.groups, encoded_columns(format, depth)});
  const Rows rows = Rows::of(importance);
  for (Index i = 0; i < std::ssize(energies); ++i)
    rows[i / depth][i % depth] = energies[i] / typical + kFloor;
  for (Index first = 0; format.hadamard && first < importance.size(); first += kRotatedRun) {
    float* const run = rows.data + first;
    std::fill_n(run, kRotatedRun, std::accumulate(run, run + kRotatedRun, 0.0F) / kRotatedRun);
  }
  return importance;
}

// A block that runs along the outputs has one input, so all its errors weigh the same.
Grids choose_grids(const Format& format, const Tensor& matrix, const Algorithms& algorithms,
                   const InputEvidence* evidence, ThreadPool& pool) {
  if (!algorithms.clip && !algorithms.weighted_scales) return {format, matrix, nullptr, pool};
  const Index columns = matrix.shape()[1];
  const Tensor importance = algorithms.weighted_scales && !has_blocks_along_outputs(format)
                                ? importance_of(format, *evidence, algorithms.bias_correction)
                                : Tensor::from({1, columns}, std::vector<float>(columns, 1));
  return {format, matrix, &importance, pool};
}

// The fewer rows there were for each input, the more of their correlations are chance.
double usual_damping(const InputEvidence& evidence) {
  const double inputs_per_row =
      static_cast<double>(evidence.view.depth()) / static_cast<double>(evidence.statistics.rows);
  return std::min(0.005 + 0.1 * inputs_per_row, 1.0);
}

ErrorFeedback rotated_feedback(const Format& format, Index depth, FunctionRef<float(Index, Index)> hessian,
                               double damping, ThreadPool& pool) {
  Tensor whole(DType::f32, {depth, depth});
  const Rows entries = Rows::of(whole);
  for (Index i = 0; i < depth; ++i) {
    for (Index j = 0; j <= i; ++j) entries[i][j] = entries[j][i] = hessian(i, j);
  }
  whole = prepared_copy(format, whole);
  whole = transpose_of(whole);
  whole = prepared_copy(format, whole);
  const Rows rotated = Rows::of(whole);
  return {rotated.stride, [&](Index i, Index j) { return rotated[i][j]; }, damping, pool};
}

ErrorFeedback feedback_for_group(const Format& format, const Algorithms& algorithms,
                                 const InputEvidence& evidence, std::span<const float> factors,
                                 const Tensor& products, Index group, ThreadPool& pool) {
  const Index depth = evidence.view.depth();
  const float* const sums = &products.values<float>()[group * depth * depth];
  const float* const factor = &factors[group * depth];
  const float* const mean = &evidence.statistics[InputStatistics::kMean][group * depth];
  const auto rows = static_cast<float>(evidence.statistics.rows);
  // Leaving a trace of the mean keeps the difference positive, for inputs that barely vary.
  const float centring = algorithms.bias_correction ? 0.9999F : 0;
  const auto hessian = [=](Index i, Index j) {
    return (sums[i * depth + j] / rows - centring * mean[i] * mean[j]) * factor[i] * factor[j];
  };
  const double damping = algorithms.damping.value_or(usual_damping(evidence));
  if (format.hadamard && !has_blocks_along_outputs(format))
    return rotated_feedback(format, depth, hessian, damping, pool);
  return {depth, hessian, damping, pool};
}

void round_with_feedback(const Format& format, Tensor& matrix, Index outputs, const Grids& grids,
                         const Algorithms& algorithms, const InputEvidence& evidence, ThreadPool& pool) {
  const bool is_transposed = has_blocks_along_outputs(format);
  const Index groups = evidence.view.groups;
  const std::vector<float> factors = column_factors(evidence.view, evidence.factors);
  const Tensor products = evidence.products.value().load();
  for (Index group = 0; group < groups; ++group) {
    const Index end =
        group + 1 == groups ? matrix.shape()[is_transposed ? 1 : 0] : (group + 1) * outputs / groups;
    feedback_for_group(format, algorithms, evidence, factors, products, group, pool)
        .round(matrix, is_transposed, group * outputs / groups, end, grids, pool);
  }
}

std::vector<Tensor> parts_of(const Encoded& encoded, const PackedMatrix& outline) {
  std::vector<Tensor> parts;
  const auto codes = std::make_shared<const Tensor>(encoded.codes);
  const TensorType type = outline.parts[kPackedCodes].value().type();
  parts.emplace_back(type.dtype, type.shape, codes->bytes(), codes);
  if (outline.parts[kPackedScales]) parts.push_back(encoded.block_scales);
  if (const std::optional<Constant>& zero_points = outline.parts[kPackedZeroPoints])
    parts.push_back(
        compute("Cast", {encoded.zero_points}, {{"to", static_cast<Index>(zero_points->dtype())}}));
  if (outline.parts[kPackedOuterScales]) parts.push_back(encoded.outer_scales);
  return parts;
}

}  // namespace

std::vector<Tensor> choose_codes(const Format& format, const Constant& matrix, const Algorithms& algorithms,
                                 const InputEvidence* evidence, ThreadPool& pool) {
  Tensor values = prepared_copy(format, matrix.load());
  Grids grids = choose_grids(format, values, algorithms, evidence, pool);
  if (algorithms.gptq) {
    const Index outputs = matrix.shape()[has_blocks_along_outputs(format) ? 1 : 0];
    round_with_feedback(format, values, outputs, grids, algorithms, *evidence, pool);
  }
  return parts_of(std::move(grids).encode(values, pool), PackedMatrix::of(format, matrix));
}

PackedMatrix with_parts(const Format& format, const Constant& matrix, std::span<const Constant> parts) {
  PackedMatrix packed = PackedMatrix::of(format, matrix);
  auto next = parts.begin();
  for (std::optional<Constant>& part : packed.parts) {
    if (part) part = *next++;
  }
  return packed;
}

Tensor lost_means(const Constant& matrix, const PackedMatrix& packed, const LayerInputView& view,
                  const Tensor& input_means, std::span<const float> factors) {
  const Tensor values = matrix.load();
  const Encoded encoded = packed.load();
  std::vector<float> means = column_factors(view, factors);
  std::ranges::transform(means, input_means.values<float>(), means.begin(), std::multiplies());
  const bool is_transposed = has_blocks_along_outputs(packed.format);
  const Index groups = view.groups;
  const Index depth = view.depth();
  const Index per_group = (is_transposed ? packed.columns : packed.rows) / groups;
  Tensor result = zeros({groups * per_group});
  float* const lost = result.values<float>().data();
  std::vector<float> gained(encoded.columns);
  for (Index row = 0; row < packed.rows; ++row) {
    finish_row(packed.format, decode_row(encoded, row, gained.data()), gained.data(), encoded.columns);
    add_multiple(-1, &values.values<float>()[row * packed.columns], gained.data(), packed.columns);
    if (!is_transposed) lost[row] = -sum_of_products(gained.data(), &means[row / per_group * depth], depth);
    for (Index group = 0; is_transposed && group < groups; ++group)
      add_multiple(-means[group * depth + row], &gained[group * per_group], lost + group * per_group,
                   per_group);
  }
  return result;
}

// The weight and a copy, with room for grids and codes; the sums, their factoring and each thread's panel.
std::size_t rounding_bytes(Index weights, Index depth, Index groups, int threads) {
  constexpr Index kPanelFloatsPerInput = 1024;
  const Index loading = weights * 5 / 2;
  const Index feeding = weights * 3 / 2 + depth * (depth * (groups + 1) + kPanelFloatsPerInput * threads);
  return sizeof(float) * std::max(loading, feeding);
}

}  // namespace bitwright
