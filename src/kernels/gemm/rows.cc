#include "kernels/gemm/rows.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>

#include "base/memory.h"
#include "formats/encode.h"
#include "kernels/gemm/convert.h"

namespace bitwright {
namespace {

constexpr auto kLine = static_cast<Index>(kCacheLine);

// An odd number of cache lines, so that a tile's rows fall into different sets of the cache.
Index packed_stride(const GemmKernel& kernel, Index depth) {
  return (ceil_div(ceil_div(depth, values_per_step(kernel.lane)) * kLaneBytes, kLine) | 1) * kLine;
}

// Copies what the window covers at the cursor. Padding is filled with the code that stands for zero.
class Gatherer {
 public:
  Gatherer(const LeftOperand& left, Index depth, Index first_row)
      : images_(left.data),
        has_words_(left.dtype == DType::i16),
        width_(left.window->axes[2]),
        cursor_(*left.window, first_row),
        pixel_bytes_(static_cast<Index>(byte_size(left.dtype, left.stride))),
        tap_bytes_(static_cast<Index>(byte_size(left.dtype, depth / left.window->taps()))) {}

  void copy_next(std::byte* row, int zero) {
    const Index x = width_.position(cursor_.at(2), 0);
    const bool lines_are_runs =
        tap_bytes_ == pixel_bytes_ && width_.dilation == 1 && x >= 0 && x + width_.taps <= width_.input;
    const auto copy = [&](Index pixel, Index offset, Index bytes) {
      if (pixel == WindowCursor::kPadding && has_words_) {
        std::fill_n(reinterpret_cast<std::int16_t*>(row), bytes / 2, zero);
      } else if (pixel == WindowCursor::kPadding) {
        std::memset(row, zero, bytes);
      } else {
        std::memcpy(row, images_ + (pixel + offset) * pixel_bytes_, bytes);
      }
      row += bytes;
    };
    if (lines_are_runs) {
      cursor_.for_each_line([&](Index start) { copy(start, x, width_.taps * tap_bytes_); });
    } else {
      cursor_.for_each_tap([&](Index pixel) { copy(pixel, 0, tap_bytes_); });
    }
    cursor_.advance();
  }

 private:
  const std::byte* images_;
  bool has_words_;
  const WindowAxis& width_;
  WindowCursor cursor_;
  Index pixel_bytes_;
  Index tap_bytes_;
};

}  // namespace

RowPacker::RowPacker(const GemmKernel& kernel, Index depth, Index most_rows)
    : kernel_(&kernel), depth_(depth), most_rows_(most_rows), stride_(packed_stride(kernel, depth)) {}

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
  std::optional<Gatherer> gatherer;
  if (left.window != nullptr) gatherer.emplace(left, depth_, first);

  for (Index row = 0; row < rows; ++row) {
    std::byte* const packed = scratch + row * stride_;
    std::byte* const buffer = narrows ? spare_row(scratch) : packed;
    const std::byte* values = buffer;
    if (left.make_row != nullptr) {
      row_terms(scratch)[row] = {{(*left.make_row)(first + row, reinterpret_cast<float*>(buffer))}};
    } else if (gatherer) {
      gatherer->copy_next(buffer, 0);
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
  std::optional<Gatherer> gatherer;
  if (left.window != nullptr) gatherer.emplace(left, depth_, first);
  const std::int32_t lowest = left.row_format != nullptr ? code_range(*left.row_format).lowest : INT16_MIN;

  for (Index row = 0; row < rows; ++row) {
    auto* const codes = reinterpret_cast<std::int16_t*>(scratch + row * stride_);
    Scaling scaling = left.row_format == nullptr ? left.scaling_of(first + row) : Scaling{};
    if (gatherer) {
      gatherer->copy_next(reinterpret_cast<std::byte*>(codes), scaling.zero_point);
    } else if (left.dtype == DType::f32) {
      const float* const values = reinterpret_cast<const float*>(left.data) + (first + row) * left.stride;
      if (left.row_format != nullptr)
        scaling = choose_scaling(*left.row_format, vector_kernels(kernel_->isa).range(values, depth_));
      convert_kernels(kernel_->isa).quantize_words(values, scaling, lowest, codes, depth_);
    } else {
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
  std::optional<Gatherer> gatherer;
  if (left.window != nullptr) gatherer.emplace(left, depth_, first);

  for (Index row = 0; row < rows; ++row) {
    std::byte* const packed = scratch + row * stride_;
    auto* const buffer = reinterpret_cast<std::uint8_t*>(widens ? spare_row(scratch) : packed);
    const std::uint8_t* codes = buffer;
    Scaling scaling = left.row_format == nullptr ? left.scaling_of(first + row) : Scaling{};
    if (gatherer) {
      gatherer->copy_next(reinterpret_cast<std::byte*>(buffer), scaling.zero_point);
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
