// The scales of a matrix in any format, chosen apart from its codes.
#pragma once

#include "base/thread_pool.h"
#include "formats/steps.h"
#include "kernels/vector/fitting.h"

namespace bitwright {

class Grids {
 public:
  /// `matrix` is float32 and finite, as it is to be encoded: after any rotation. With no `importance`, scales
  /// follow the format's rule. Otherwise each is the one of least error, where `importance` [bands, columns]
  /// weighs the squared errors of each of some equal bands of rows.
  Grids(const Format& format, const Tensor& matrix, const Tensor* importance, ThreadPool& pool);

  Spacing spacing() const { return spacing_; }
  const Grid& at(Index row, Index column) const {
    return grids_[row / group_rows_ * groups_across_ + column / group_columns_];
  }

  /// The nearest codes to `matrix` under these scales.
  Encoded encode(const Tensor& matrix, ThreadPool& pool) &&;

 private:
  struct Choice;
  class Group;

  void choose_band(Index band, const Tensor& matrix, const Tensor* importance, const GroupScale& whole);
  void store(Index band, Index across, const Choice& choice);
  GroupScale coding_of(Index row, Index column) const;

  Encoded encoded_;  // its scales, and room for its codes
  Spacing spacing_;
  // A group is the values that share the innermost scale.
  Index group_rows_;
  Index group_columns_;
  Index groups_across_;
  Tensor memory_;
  Grid* grids_;
};

}  // namespace bitwright
