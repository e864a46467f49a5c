// Looking up embeddings in a table that is not in memory, by making only the rows that are asked for.
#pragma once

#include "ops/packed_matrix.h"

namespace bitwright {

/// A Gather along the first axis, whose indices are its input `indices`. Null if the table cannot be made by
/// rows.
std::unique_ptr<Op> gather_by_rows(const Constant& table, std::size_t indices);
/// The same for the step of `make_lookup`.
std::unique_ptr<Op> gather_by_rows(const PackedMatrix& table);

}  // namespace bitwright
