#include "quantize/algorithms/matrices.h"

#include <algorithm>
#include <cmath>

#include "kernels/vector/fitting.h"

namespace bitwright {
namespace {

constexpr Index kPlainCholeskyColumns = 16;
constexpr float kLeastPivot = 1e-5F;

// Columns from `begin` to `end`, from which all earlier columns have been taken off.
bool factor_columns_plainly(Rows matrix, Index size, Index begin, Index end) {
  for (Index row = begin; row < size; ++row) {
    float* const values = matrix[row];
    for (Index column = begin; column < std::min(end, row + 1); ++column) {
      const float rest =
          values[column] - sum_of_products(values + begin, matrix[column] + begin, column - begin);
      if (column == row && !(rest > kLeastPivot)) return false;
      values[column] = column == row ? std::sqrt(rest) : rest / matrix[column][column];
    }
  }
  return true;
}

// Takes columns `begin` to `middle` off those from `middle` to `end`, a strip of those at a time.
void take_off_columns(Rows matrix, Index size, Index begin, Index middle, Index end, Multiplier& multiplier) {
  constexpr Index kStrip = 256;
  const Index depth = middle - begin;
  for (Index first = middle; first < end; first += kStrip) {
    const Index count = std::min(kStrip, end - first);
    Tensor negated = zeros({count, depth});
    for (Index i = 0; i < count; ++i)
      add_multiple(-1, matrix[first + i] + begin, Rows::of(negated)[i], depth);
    multiplier.add_product(matrix.from(first, begin), Rows::of(negated).by_columns(),
                           matrix.from(first, first), {size - first, count, depth});
  }
}

bool factor_columns(Rows matrix, Index size, Index begin, Index end, Multiplier& multiplier) {
  if (end - begin <= kPlainCholeskyColumns) return factor_columns_plainly(matrix, size, begin, end);
  const Index middle = begin + round_up((end - begin) / 2, kPlainCholeskyColumns);
  if (!factor_columns(matrix, size, begin, middle, multiplier)) return false;
  take_off_columns(matrix, size, begin, middle, end, multiplier);
  return factor_columns(matrix, size, middle, end, multiplier);
}

}  // namespace

void Multiplier::add_product(Rows left, RightMatrix<float> right, Rows sums, GemmSize size) {
  const Gemm gemm(float_kernel(), size, pool_.threads());
  auto* const target = reinterpret_cast<std::byte*>(sums.data);
  const Product product{.left = {reinterpret_cast<const std::byte*>(left.data), DType::f32, left.stride},
                        .right = right,
                        .epilogue = {.residual = {target, sums.stride}, .output = {target, sums.stride}}};
  gemm.run([&](Index) { return product; }, pool_, scratch_.reserve(gemm.scratch_bytes()));
}

Tensor zeros(const Shape& shape) {
  Tensor result(DType::f32, shape);
  std::fill_n(result.bytes(), result.byte_size(), std::byte{0});
  return result;
}

Tensor transpose_of(const Tensor& matrix) {
  const Index rows = matrix.shape()[0];
  const Index columns = matrix.shape()[1];
  Tensor result(DType::f32, {columns, rows});
  vector_kernels().transpose(matrix.values<float>().data(), columns, result.values<float>().data(), rows,
                             rows, columns);
  return result;
}

bool factor_cholesky(Rows matrix, Index size, Multiplier& multiplier) {
  return factor_columns(matrix, size, 0, size, multiplier);
}

float typical_of(std::span<const float> values) {
  std::vector<float> positive;
  std::ranges::copy_if(values, std::back_inserter(positive), [](float x) { return x > 0; });
  if (positive.empty()) return 1;
  const auto middle = positive.begin() + (std::ssize(positive) - 1) / 2;
  std::ranges::nth_element(positive, middle);
  return *middle;
}

}  // namespace bitwright
