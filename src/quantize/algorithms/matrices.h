// The little linear algebra that the algorithms need, on the one GEMM.
#pragma once

#include "base/memory.h"
#include "base/thread_pool.h"
#include "kernels/gemm/gemm.h"

namespace bitwright {

/// A part of a row-major matrix of floats.
struct Rows {
  float* data;
  Index stride;

  /// All of a tensor whose last axis is a row.
  static Rows of(Tensor& matrix) { return {matrix.values<float>().data(), matrix.shape().back()}; }
  float* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index column) const { return {data + row * stride + column, stride}; }

  /// As a product's right operand, with the sum running down the rows, or along them.
  RightMatrix<float> by_rows() const { return {data, 1, stride}; }
  RightMatrix<float> by_columns() const { return {data, stride, 1}; }
};

class Multiplier {
 public:
  explicit Multiplier(ThreadPool& pool) : pool_(pool) {}

  /// sums += left * right. `sums` must overlap neither.
  void add_product(Rows left, RightMatrix<float> right, Rows sums, GemmSize size);

 private:
  ThreadPool& pool_;
  Buffer scratch_;
};

Tensor zeros(const Shape& shape);
Tensor transpose_of(const Tensor& matrix);

/// In place: the lower triangle of a symmetric matrix becomes the L of L L^T. False if the matrix is not
/// positive definite by a safe margin, given that its diagonal is about 1.
bool factor_cholesky(Rows matrix, Index size, Multiplier& multiplier);

/// The median of the positive values, or 1 if there are none. A few huge channels do not move it.
float typical_of(std::span<const float> values);

}  // namespace bitwright
