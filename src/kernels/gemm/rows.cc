#include "kernels/gemm/rows.h"

#include <algorithm>
#include <numeric>

#include "formats/encode.h"
#include "kernels/gemm/convert.h"
#include "kernels/gemm/gather.h"
#include "kernels/lines.h"

namespace bitwright {

RowPacker::RowPacker(const GemmKernel& kernel, Index depth, Index most_rows)
    : kernel_(&kernel),
      depth_(depth),
      most_rows_(most_rows),
      stride_(odd_lines(ceil_div(depth, values_per_step(kernel.lane)) * kLaneBytes)) {}

// The rows, a spare one of twice the size for values on their way to being widened or narrowed, and the
// terms.
std::size_t RowPacker::scratch_bytes() const {
  return (most_rows_ + 2) * stride_ + round_up(most_rows_ * static_cast<Index>(sizeof(RowTerms)), kLine);
}

RowBlock RowPacker::pack(const LeftOperand& left, const PackedWeights* weights, Index first, Index rows,
                         std::byte* scratch) const {
  if (!has_integer_sums(kernel_->lane)) return pack_floats(left, first, rows, scratch);
  // A last, partial step of integers needs no clearing: the weights that it meets are zero.
  return weights->left_type() == LeftType::words
             ? pack_words(left, first, rows, weights->has_zero_points(), scratch)
             : pack_bytes(left, first, rows, weights->has_zero_points(), scratch);
}

RowBlock RowPacker::pack_floats(const LeftOperand& left, Index first, Index rows, std::byte* scratch) const {
  const bool narrows = kernel_->lane == Lane::bf16x2;
  const Index stride = left.stride * static_cast<Index>(sizeof(float));
  if (left.window == nullptr && left.make_row == nullptr && !narrows)
    return {left.data + first * stride, stride, nullptr};
  if (left.window != nullptr && !narrows) {
    gather_rows(left, depth_, first, rows, scratch, stride_);
    return {scratch, stride_, nullptr};
  }

  for (Index row = 0; row < rows; ++row) {
    std::byte* const packed = scratch + row * stride_;
    std::byte* const buffer = narrows ? spare_row(scratch) : packed;
    const std::byte* values = buffer;
    if (left.make_row != nullptr) {
      row_terms(scratch)[row] = {{(*left.make_row)(first + row, reinterpret_cast<float*>(buffer))}};
    } else if (left.window != nullptr) {
      gather_rows(left, depth_, first + row, 1, buffer, 0);
    } else {
      values = left.data + (first + row) * stride;
    }
    if (!narrows) continue;
    auto* const halves = reinterpret_cast<std::uint16_t*>(packed);
    convert_kernels(kernel_->isa).narrow_to_bf16(reinterpret_cast<const float*>(values), halves, depth_);
    if (depth_ % 2 != 0) halves[depth_] = 0;
  }
  return {scratch, stride_, left.make_row != nullptr ? row_terms(scratch) : nullptr};
}

RowBlock RowPacker::pack_words(const LeftOperand& left, Index first, Index rows, bool with_sums,
                               std::byte* scratch) const {
  if (left.window != nullptr) gather_rows(left, depth_, first, rows, scratch, stride_);
  const std::int32_t lowest = left.row_format != nullptr ? code_range(*left.row_format).lowest : INT16_MIN;

  for (Index row = 0; row < rows; ++row) {
    auto* const codes = reinterpret_cast<std::int16_t*>(scratch + row * stride_);
    Scaling scaling = left.row_format == nullptr ? left.scaling_of(first + row) : Scaling{};
    if (left.dtype == DType::f32) {
      const float* const values = reinterpret_cast<const float*>(left.data) + (first + row) * left.stride;
      if (left.row_format != nullptr)
        scaling = choose_scaling(*left.row_format, vector_kernels(kernel_->isa).range(values, depth_));
      convert_kernels(kernel_->isa).quantize_words(values, scaling, lowest, codes, depth_);
    } else if (left.window == nullptr) {
      std::copy_n(reinterpret_cast<const std::int16_t*>(left.data) + (first + row) * left.stride, depth_,
                  codes);
    }
    const Index centred_sum =
        with_sums ? std::accumulate(codes, codes + depth_, -depth_ * scaling.zero_point) : 0;
    row_terms(scratch)[row] = {scaling, static_cast<std::int32_t>(centred_sum)};
  }
  return {scratch, stride_, row_terms(scratch)};
}

RowBlock RowPacker::pack_bytes(const LeftOperand& left, Index first, Index rows, bool with_sums,
                               std::byte* scratch) const {
  const VectorKernels& vector = vector_kernels(kernel_->isa);
  const ConvertKernels& convert = convert_kernels(kernel_->isa);
  const bool widens = kernel_->lane == Lane::i16x2;
  const bool in_place = !widens && left.window == nullptr && left.dtype == DType::u8 &&
                        depth_ % kLaneBytes == 0 && left.stride % kLaneBytes == 0;
  RowTerms* const terms = row_terms(scratch);
  if (left.window != nullptr) gather_rows(left, depth_, first, rows, scratch, stride_);

  for (Index row = 0; row < rows; ++row) {
    std::byte* const packed = scratch + row * stride_;
    auto* const buffer = reinterpret_cast<std::uint8_t*>(widens ? spare_row(scratch) : packed);
    const std::uint8_t* codes = buffer;
    Scaling scaling = left.row_format == nullptr ? left.scaling_of(first + row) : Scaling{};
    if (left.window != nullptr) {
      if (widens) std::copy_n(reinterpret_cast<const std::uint8_t*>(packed), depth_, buffer);
    } else if (left.dtype == DType::f32) {
      const float* const values = reinterpret_cast<const float*>(left.data) + (first + row) * left.stride;
      if (left.row_format != nullptr)
        scaling = choose_scaling(*left.row_format, vector.range(values, depth_));
      vector.quantize(values, scaling, buffer, depth_);
    } else {
      codes = reinterpret_cast<const std::uint8_t*>(left.data) + (first + row) * left.stride;
      if (!widens && !in_place) std::copy_n(codes, depth_, buffer);
    }
    if (widens) convert.widen_unsigned(codes, reinterpret_cast<std::int16_t*>(packed), depth_);
    const Index centred_sum = with_sums ? convert.sum(codes, depth_) - depth_ * scaling.zero_point : 0;
    terms[row] = {scaling, static_cast<std::int32_t>(centred_sum)};
  }
  return in_place ? RowBlock{left.data + first * left.stride, left.stride, terms}
                  : RowBlock{scratch, stride_, terms};
}

}  // namespace bitwright
