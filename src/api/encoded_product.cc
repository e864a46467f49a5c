#include "api/encoded_product.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "api/float_arrays.h"
#include "api/quantized_tensor.h"
#include "api/shared_pool.h"
#include "formats/steps.h"
#include "kernels/encode/encode.h"
#include "kernels/gemm/gemm.h"
#include "kernels/gemm/nvfp4.h"

namespace bitwright {
namespace {

constexpr Index kSplitTerms = 128;

// The least and the greatest magnitude among the finite values other than zero.
struct Magnitudes {
  float least = std::numeric_limits<float>::max();
  float greatest = 0;
};

Magnitudes magnitudes_of(std::span<const float> values) {
  Magnitudes found;
  for (const float value : values) {
    if (value == 0 || !std::isfinite(value)) continue;
    found = {std::min(found.least, std::abs(value)), std::max(found.greatest, std::abs(value))};
  }
  return found;
}

float least_block_scale(const Encoded& encoded, Index row) {
  if (!encoded.format.has_blocks() || encoded.columns == 0) return 1;
  const Index blocks = encoded.block_scales.shape()[1];
  const Index first = encoded.block_scale_row(row) * blocks;
  if (encoded.format.has_byte_scales()) {
    const auto bytes = encoded.block_scales.values<std::uint8_t>().subspan(first, blocks);
    return decode_scale(encoded.format, std::ranges::min(bytes));
  }
  return magnitudes_of(encoded.block_scales.values<float>().subspan(first, blocks)).least;
}

// A sum of products of codes, times one moderate scale, neither overflows nor loses precision.
bool has_moderate_outer_scales(const Encoded& encoded) {
  if (!encoded.format.has_outer_scale()) return true;
  const Magnitudes scales = magnitudes_of(encoded.outer_scales.values<float>());
  return scales.least >= 0x1p-60F && scales.greatest <= 0x1p60F;
}

// Where the two operands' outer scales are applied.
struct OuterScaling {
  /// Before the sums, to the values. Otherwise they are applied after the sums, one after the other.
  bool is_early = false;
  /// After the sums, as this one factor.
  std::optional<float> joint = {};
};

// NVFP4's outer scale is its global amax over this: 2688.
float two_level_top(const Format& format) { return largest_finite(kE4m3) * largest_element(format); }

bool is_scaled_by_global_amax(const Encoded& encoded) {
  return is_two_level(encoded.format) && encoded.format.per == Grouping::tensor &&
         encoded.outer_scale(0) == encoded.amax.values<float>()[0] / two_level_top(encoded.format);
}

OuterScaling choose_outer_scaling(const Encoded& left, const Encoded& right) {
  if (is_scaled_by_global_amax(left) && is_scaled_by_global_amax(right)) {
    const float joint = left.amax.values<float>()[0] * right.amax.values<float>()[0] /
                        (two_level_top(left.format) * two_level_top(right.format));
    if (std::isnormal(joint)) return {.joint = joint};
  }
  return {.is_early = !has_moderate_outer_scales(left) || !has_moderate_outer_scales(right)};
}

// A kernel, and how the operands' rows are made for it.
struct Method {
  using MakeLanes = void (*)(const Encoded& encoded, Index row, float* lanes);

  const GemmKernel* kernel;
  MakeLanes make_left;
  MakeLanes make_right;
  Index depth;
  Index slice;
};

void make_decoded(const Encoded& encoded, Index row, float* values) { decode_row(encoded, row, values); }

void make_scaled(const Encoded& encoded, Index row, float* values) {
  const float scale = decode_row(encoded, row, values);
  for (Index i = 0; i < encoded.columns; ++i) values[i] *= scale;
}

template <MakeNvfp4Row Nvfp4Kernel::* kMake>
void make_nvfp4(const Encoded& encoded, Index row, float* lanes) {
  const std::uint8_t* const scales = encoded.block_scales.values<std::uint8_t>().data();
  (nvfp4_kernel()->*kMake)(encoded.codes.bytes() + row * encoded.row_bytes(),
                           scales + encoded.block_scale_row(row) * encoded.block_scales.shape()[1],
                           encoded.columns, lanes);
}

bool is_nvfp4(const Format& format) {
  return is_two_level(format) && format.element == DType::f4e2m1 && format.block == kNvfp4Block;
}

Method choose_method(const Encoded& left, const Encoded& right, bool scales_early, bool splits) {
  const Index depth = left.columns;
  const bool sums_blocks = is_two_level(left.format) && is_two_level(right.format);
  const Index slice = sums_blocks ? kNvfp4Block : splits ? kSplitTerms : 0;
  if (scales_early) return {&float_kernel(), make_scaled, make_scaled, depth, slice};
  if (nvfp4_kernel() != nullptr && is_nvfp4(left.format) && is_nvfp4(right.format)) {
    return {nvfp4_kernel()->gemm, make_nvfp4<&Nvfp4Kernel::make_left>, make_nvfp4<&Nvfp4Kernel::make_right>,
            nvfp4_lanes(depth), 0};
  }
  const bool is_bf16 =
      bf16_kernel().lane == Lane::bf16x2 && suits_bf16_kernel(right) && suits_bf16_kernel(left);
  return {is_bf16 ? &bf16_kernel() : &float_kernel(), make_decoded, make_decoded, depth, slice};
}

}  // namespace

// Values of 2^-56 and up have no bit below 2^-63, so all their products and sums are multiples of 2^-126,
// and none is denormal. Blocks of zeros have the least scale of all, so a row whose scales leave a doubt is
// decoded to settle it.
bool suits_bf16_kernel(const Encoded& encoded) {
  constexpr float kLeastValue = 0x1p-56F;
  constexpr float kLeastIntegerUnit = 0x1p-8F;  // no integer element counts in less of its block's scale
  if (!is_exact_in_bf16(encoded.format)) return false;
  const Element& element = encoded.format.element;
  const float least_element = element.is_float() ? decode_minifloat(element.minifloat, 1) : kLeastIntegerUnit;
  std::vector<float> values(encoded.columns);
  for (Index row = 0; row < encoded.rows; ++row) {
    if (least_block_scale(encoded, row) * least_element >= kLeastValue) continue;
    decode_row(encoded, row, values.data());
    int tiny = 0;
    for (const float value : values) tiny |= static_cast<int>(value != 0) & (std::abs(value) < kLeastValue);
    if (tiny != 0) return false;
  }
  return true;
}

void multiply_encoded(const Encoded& left, const Encoded& right, bool use_split_accumulator,
                      const Epilogue& epilogue) {
  if (left.rows == 0 || right.rows == 0) return;
  const OuterScaling scaling = choose_outer_scaling(left, right);
  const Method method = choose_method(left, right, scaling.is_early, use_split_accumulator);
  const auto make_left = [&](Index row, float* lanes) {
    method.make_left(left, row, lanes);
    return scaling.is_early ? 1 : scaling.joint.value_or(left.outer_scale(row));
  };
  const auto make_right = [&](Index row, float* lanes) {
    method.make_right(right, row, lanes);
    return scaling.is_early || scaling.joint ? 1 : right.outer_scale(row);
  };

  ThreadPool& pool = shared_pool();
  thread_local Recycler panels;
  const bool is_recycled = byte_size(DType::f32, right.rows * method.depth) <= kMostRecycledBytes;
  const MadeWeights made{make_right, right.rows, method.depth, method.kernel->lane == Lane::bf16x2};
  const PackedWeights weights(made, *method.kernel, pool, is_recycled ? &panels : nullptr);

  const MakeRow make_row = make_left;
  Product product{.left = {.make_row = &make_row}, .weights = &weights, .epilogue = epilogue};
  product.slice = method.slice;
  const Gemm gemm(*method.kernel, {left.rows, right.rows, method.depth}, pool.threads());
  thread_local Buffer scratch;
  gemm.run([&](Index) { return product; }, pool, scratch.reserve(gemm.scratch_bytes()));
}

}  // namespace bitwright
