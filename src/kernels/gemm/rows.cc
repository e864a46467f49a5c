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

// The rows, a spare one of twice the size for values on their way to being narrowed, and the terms.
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
  const ConvertKernels& convert = convert_kernels(kernel_->isa);
  const bool widens = kernel_->lane == Lane::i16x2;
  // Codes that are still to be widened wait in the second halves of their rows.
  const RowBlock block = find_codes(left, first, rows, scratch + (widens ? depth_ : 0), row_terms(scratch));
  const auto* const codes = reinterpret_cast<const std::uint8_t*>(block.data);
  for (Index row = 0; with_sums && row < rows; ++row) {
    RowTerms& terms = row_terms(scratch)[row];
    terms.centred_sum = static_cast<std::int32_t>(convert.sum(codes + row * block.stride, depth_) -
                                                  depth_ * terms.scaling.zero_point);
  }
  if (widens) {
    convert.widen_rows(codes, block.stride, reinterpret_cast<std::int16_t*>(scratch), stride_ / 2, rows,
                       depth_);
  } else if (block.data == scratch || (depth_ % kLaneBytes == 0 && block.stride % kLaneBytes == 0)) {
    return block;
  } else {
    for (Index row = 0; row < rows; ++row)
      std::copy_n(block.data + row * block.stride, depth_, scratch + row * stride_);
  }
  return {scratch, stride_, block.terms};
}

// The rows as bytes: where they lie, or else gathered or quantized into `target`. Their scalings go to
// `terms`.
RowBlock RowPacker::find_codes(const LeftOperand& left, Index first, Index rows, std::byte* target,
                               RowTerms* terms) const {
  for (Index row = 0; left.row_format == nullptr && row < rows; ++row)
    terms[row] = {left.scaling_of(first + row)};
  if (left.window != nullptr) {
    gather_rows(left, depth_, first, rows, target, stride_);
    return {target, stride_, terms};
  }
  if (left.dtype != DType::f32) return {left.data + first * left.stride, left.stride, terms};
  const VectorKernels& vector = vector_kernels(kernel_->isa);
  for (Index row = 0; row < rows; ++row) {
    const float* const values = reinterpret_cast<const float*>(left.data) + (first + row) * left.stride;
    if (left.row_format != nullptr)
      terms[row] = {choose_scaling(*left.row_format, vector.range(values, depth_))};
    vector.quantize(values, terms[row].scaling, reinterpret_cast<std::uint8_t*>(target + row * stride_),
                    depth_);
  }
  return {target, stride_, terms};
}

}  // namespace bitwright
