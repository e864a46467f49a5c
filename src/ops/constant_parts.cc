#include "ops/constant_parts.h"

#include <algorithm>
#include <cstring>

#include "ops/registry.h"

namespace bitwright {
namespace {

Tensor swap_matrix_axes(const Tensor& matrix) {
  return compute("Transpose", {matrix}, {{"perm", Shape{1, 0}}});
}

Tensor transpose_in_bands(const Constant& matrix) {
  const Index rows = matrix.shape()[0];
  const Index columns = matrix.shape()[1];
  const std::size_t width = byte_size(matrix.dtype(), 1);
  std::optional<Tensor> whole;
  matrix.for_each_band([&](Index first, const Tensor& band) {
    const Tensor turned = swap_matrix_axes(band);
    const Index count = band.shape()[0];
    if (!whole) whole = count == rows ? turned : Tensor(matrix.dtype(), {columns, rows});
    for (Index column = 0; column < columns && count < rows; ++column) {
      std::copy_n(turned.bytes() + column * count * width, count * width,
                  whole->bytes() + (column * rows + first) * width);
    }
  });
  return whole.value_or(Tensor());
}

}  // namespace

Constant transposed_matrix(const Constant& matrix) {
  const TensorType type{matrix.dtype(), {matrix.shape().at(1), matrix.shape().at(0)}};
  if (dtype_bits(matrix.dtype()) < 8) return {type, [matrix] { return swap_matrix_axes(matrix.load()); }};
  Constant::Recipe recipe{[matrix] { return transpose_in_bands(matrix); }};
  if (matrix.has_columns()) {
    recipe.rows = [matrix](Index first, Index count) {
      return swap_matrix_axes(matrix.load_columns(first, count));
    };
  }
  if (matrix.has_rows()) {
    recipe.columns = [matrix](Index first, Index count) {
      return swap_matrix_axes(matrix.load_rows(first, count));
    };
  }
  return Constant::from_recipe(type, std::move(recipe));
}

Constant map_elements(const Constant& source, DType dtype, const std::function<Tensor(const Tensor&)>& map) {
  const TensorType type{dtype, source.shape()};
  if (!source.has_rows() || dtype_bits(dtype) < 8) return {type, [=] { return map(source.load()); }};
  Constant::Recipe recipe{
      .rows = [=](Index first, Index count) { return map(source.load_rows(first, count)); }};
  if (source.has_columns())
    recipe.columns = [=](Index first, Index count) { return map(source.load_columns(first, count)); };
  return Constant::from_recipe(type, std::move(recipe));
}

bool same_elements(const Constant& a, const Constant& b) {
  if (a.identity() == b.identity()) return true;
  if (a.type() != b.type()) return false;
  if (a.has_rows() && !b.has_rows()) return same_elements(b, a);
  bool same = true;
  a.for_each_band([&](Index first, const Tensor& rows) {
    if (!same || rows.size() == 0) return;
    const Tensor others = a.has_rows() ? b.load_rows(first, rows.shape()[0]) : b.load();
    same = std::memcmp(rows.bytes(), others.bytes(), rows.byte_size()) == 0;
  });
  return same;
}

std::size_t hash_elements(const Constant& constant) {
  std::size_t hash = 0;
  constant.for_each_band([&](Index, const Tensor& rows) { hash = hash_rows(hash, rows); });
  return hash;
}

// It goes by groups of rows that no band divides, so the hash does not depend on the bands.
std::size_t hash_rows(std::size_t hash, const Tensor& rows) {
  const std::string_view bytes(reinterpret_cast<const char*>(rows.bytes()), rows.byte_size());
  const Index row_size = rows.shape().empty() ? 1 : element_count(rows.shape(), 1, rank_of(rows.shape()));
  const std::size_t group = byte_size(rows.dtype(), Constant::kBandRows * row_size);
  for (std::size_t first = 0; first < bytes.size(); first += group)
    hash = hash * 31 + std::hash<std::string_view>()(bytes.substr(first, group));
  return hash;
}

}  // namespace bitwright
