#include "kernels/attention/narrow.h"

#include <algorithm>
#include <cstring>

#include "base/memory.h"
#include "formats/encode.h"

namespace bitwright {
namespace {

constexpr Index kLineLanes = kCacheLine / kLaneBytes;
constexpr std::int32_t kLargestProbability = 16383;
static_assert(Index{kLargestProbability} * 255 * NarrowProducts::kMostKeys <= INT32_MAX);

Index pairs(Index values) { return ceil_div(values, 2); }
float* floats_at(std::byte* scratch, Index offset) { return reinterpret_cast<float*>(scratch + offset); }

}  // namespace

const GemmKernel& NarrowProducts::choose_kernel(const Format& format) {
  if (!format.is_scaled()) return bf16_kernel();
  const std::vector<const GemmKernel*> kernels = gemm_kernels();
  return **std::ranges::find(kernels, Lane::i16x2, &GemmKernel::lane);
}

NarrowProducts::NarrowProducts(const GemmKernel& kernel, const Format& format, AttentionSize size,
                               Index strip_rows)
    : kernel_(&kernel),
      halves_(&half_kernels(kernel.isa)),
      format_(format.is_scaled() ? &format : nullptr),
      size_(size),
      row_lanes_(round_up(pairs(std::max({size.key_size, size.value_size, kMostKeys})), kLineLanes) +
                 kLineLanes),
      layout_(lay_out(strip_rows)) {}

NarrowProducts::Layout NarrowProducts::lay_out(Index strip_rows) const {
  Index used = 0;
  const auto add = [&](Index lanes) {
    return std::exchange(used, used + round_up(lanes, kLineLanes) * kLaneBytes);
  };
  const Index width = kernel_->panel_width;
  return {.keys = add(round_up(size_.keys, width) * pairs(size_.key_size)),
          .values = add(round_up(size_.value_size, width) * pairs(size_.keys)),
          .key_scales = add(size_.keys),
          .value_scales = add(size_.keys),
          .row_scales = add(strip_rows),
          .rows = add(std::max(strip_rows, kLineLanes) * row_lanes_),
          .gathered = add(std::max(size_.key_size, size_.value_size)),
          .sums = add(strip_rows * width),
          .bytes = add(0)};
}

std::int16_t* NarrowProducts::row_at(Index row, std::byte* scratch) const {
  return reinterpret_cast<std::int16_t*>(scratch + layout_.rows + row * row_lanes_ * kLaneBytes);
}

float NarrowProducts::round(const float* values, Index stride, Index n, Index row, std::byte* scratch) const {
  if (stride != 1) {
    float* const gathered = floats_at(scratch, layout_.gathered);
    for (Index i = 0; i < n; ++i) gathered[i] = values[i * stride];
    values = gathered;
  }
  std::int16_t* const halves = row_at(row, scratch);
  halves[n] = 0;
  if (format_ == nullptr) {
    halves_->to_bf16(values, halves, n);
    return 1;
  }
  const Scaling scaling = choose_scaling(*format_, vector_kernels(kernel_->isa).range(values, n));
  const CodeRange codes = code_range(*format_);
  halves_->to_codes(values, scaling.scale,
                    {codes.lowest - scaling.zero_point, codes.highest - scaling.zero_point}, halves, n);
  return scaling.scale;
}

void NarrowProducts::pack_keys(RightMatrix<float> keys, std::byte* scratch) const {
  const Index width = kernel_->panel_width;
  const Index steps = pairs(size_.key_size);
  const Index group = std::min(width, kLineLanes);
  for (Index first = 0; first < size_.keys; first += group) {
    const Index count = std::min(group, size_.keys - first);
    for (Index i = 0; i < count; ++i) {
      floats_at(scratch, layout_.key_scales)[first + i] =
          round(keys.from_column(first + i).data, keys.depth_stride, size_.key_size, i, scratch);
    }
    float* const panel = floats_at(scratch, layout_.keys) + first / width * width * steps;
    if (first % width == 0 && first + width > size_.keys) std::fill_n(panel, width * steps, 0.0F);
    vector_kernels(kernel_->isa)
        .transpose(floats_at(scratch, layout_.rows), row_lanes_, panel + first % width, width, count, steps);
  }
}

void NarrowProducts::pack_values(RightMatrix<float> values, std::byte* scratch) const {
  const Index width = kernel_->panel_width;
  auto* const panels = reinterpret_cast<std::int32_t*>(scratch + layout_.values);
  for (Index key = 0; key < size_.keys; key += 2) {
    for (Index i = 0; i < 2 && key + i < size_.keys; ++i) {
      floats_at(scratch, layout_.value_scales)[key + i] = round(
          values.data + (key + i) * values.depth_stride, values.column_stride, size_.value_size, i, scratch);
    }
    if (key + 1 == size_.keys) std::fill_n(row_at(1, scratch), size_.value_size, 0);
    for (Index first = 0; first < size_.value_size; first += width) {
      halves_->interleave(row_at(0, scratch) + first, row_at(1, scratch) + first,
                          panels + first * pairs(size_.keys) + key / 2 * width,
                          std::min(width, size_.value_size - first));
    }
  }
}

void NarrowProducts::multiply(Index rows, const std::byte* panel, Index columns, Index depth,
                              RowsOf<float> sums, bool accumulate, std::byte* scratch) const {
  kernel_->multiply({scratch + layout_.rows, row_lanes_ * kLaneBytes, rows, panel,
                     std::min(kernel_->panel_width, columns), pairs(depth),
                     reinterpret_cast<std::byte*>(sums.data), sums.stride * kLaneBytes, accumulate});
}

void NarrowProducts::score(RowsOf<const float> queries, Strip strip, RowsOf<float> scores,
                           std::byte* scratch) const {
  float* const scales = floats_at(scratch, layout_.row_scales);
  for (Index i = 0; i < strip.rows; ++i) scales[i] = round(queries.row(i), 1, size_.key_size, i, scratch);
  for (Index key = 0; key < strip.keys; key += kernel_->panel_width) {
    multiply(strip.rows,
             scratch + layout_.keys + (strip.first_key + key) * pairs(size_.key_size) * kLaneBytes,
             strip.keys - key, size_.key_size, {scores.data + key, scores.stride}, false, scratch);
  }
  for (Index i = 0; format_ != nullptr && i < strip.rows; ++i) {
    halves_->scale_scores(scores.row(i), scales[i], floats_at(scratch, layout_.key_scales) + strip.first_key,
                          strip.keys);
  }
}

void NarrowProducts::add_values(RowsOf<float> probabilities, Strip strip, RowsOf<float> results,
                                std::byte* scratch) const {
  float* const scales = floats_at(scratch, layout_.row_scales);
  for (Index i = 0; i < strip.rows; ++i) {
    std::int16_t* const halves = row_at(i, scratch);
    halves[strip.keys] = 0;
    if (format_ == nullptr) {
      halves_->to_bf16(probabilities.row(i), halves, strip.keys);
      continue;
    }
    const float* const value_scales = floats_at(scratch, layout_.value_scales) + strip.first_key;
    const float largest = halves_->weigh(probabilities.row(i), value_scales, strip.keys);
    scales[i] = std::max(largest / kLargestProbability, std::numeric_limits<float>::min());  // NaN stays
    halves_->to_codes(probabilities.row(i), scales[i], {0, kLargestProbability}, halves, strip.keys);
  }
  const Index width = kernel_->panel_width;
  const RowsOf<float> sums{floats_at(scratch, layout_.sums), width};
  for (Index first = 0; first < size_.value_size; first += width) {
    const Index lane = first * pairs(size_.keys) + strip.first_key / 2 * width;
    const Index columns = std::min(width, size_.value_size - first);
    const std::byte* const panel = scratch + layout_.values + lane * kLaneBytes;
    if (format_ == nullptr) {
      multiply(strip.rows, panel, columns, strip.keys, {results.data + first, results.stride},
               strip.first_key > 0, scratch);
      continue;
    }
    multiply(strip.rows, panel, columns, strip.keys, sums, false, scratch);
    for (Index i = 0; i < strip.rows; ++i)
      halves_->add_sums(sums.row(i), scales[i], strip.first_key > 0, results.row(i) + first, columns);
  }
}

}  // namespace bitwright
