// Working on weights a band of rows at a time, so that a large one is never in memory twice.
#pragma once

#include "graph/constant.h"

namespace bitwright {

/// It has rows if `matrix` has columns, and columns if that has rows.
Constant transposed_matrix(const Constant& matrix);

/// `map` changes each element by itself, into one of `dtype`. The result has the parts that `source` has.
Constant map_elements(const Constant& source, DType dtype, const std::function<Tensor(const Tensor&)>& map);

/// Whether the two have one type and the same bits.
bool same_elements(const Constant& a, const Constant& b);
/// Equal wherever `same_elements` holds.
std::size_t hash_elements(const Constant& constant);
/// Adds the next band of rows to a hash that began at 0, for a caller that reads them anyway.
std::size_t hash_rows(std::size_t hash, const Tensor& rows);

}  // namespace bitwright
