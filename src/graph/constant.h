#pragma once

#include <functional>
#include <memory>

#include "base/function_ref.h"
#include "base/shape.h"

namespace bitwright {

/// A weight: its type, and a recipe that produces its elements. The recipe starts from a range of a file
/// and applies transforms (fold, transpose, quantize), so a graph holds no large weight in memory, and one
/// that was dropped comes back with the same bits. Copies are cheap and share everything.
class Constant {
 public:
  /// Holds elements that are in memory already.
  Constant(Tensor tensor);
  /// `make` must return a tensor of `type`, the same on every call. Capture the source Constants in it.
  Constant(TensorType type, std::function<Tensor()> make);

  /// Makes `count` entries along one axis, from `first` on, with the bits that they have in the whole.
  using MakePart = std::function<Tensor(Index first, Index count)>;
  /// A weight that can be made in parts, so that little but the result is in memory at once. Rows are the
  /// entries along the first axis, and must fill whole bytes.
  struct Recipe {
    std::function<Tensor()> whole;  ///< if empty, it is joined from bands of rows
    MakePart rows;
    MakePart columns;  ///< of a matrix
  };
  static Constant from_recipe(TensorType type, Recipe recipe);
  static Constant by_rows(TensorType type, MakePart rows);

  template <class T>
  static Constant scalar(T value) {
    return Tensor::copy_of(dtype_of<T>(), {}, std::as_bytes(std::span(&value, 1)));
  }
  /// A vector of int64, as shapes and axes are given to operators.
  static Constant ints(const Shape& values) { return Tensor::from({rank_of(values)}, values); }

  const TensorType& type() const;
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  Index size() const { return element_count(shape()); }

  /// The elements, which must not be written to. They are made at most once while any result is alive.
  Tensor load() const;

  /// Whether `load_rows` or `load_columns` makes only what it returns. If not, it loads the whole first.
  bool has_rows() const;
  bool has_columns() const;
  Tensor load_rows(Index first, Index count) const;
  Tensor load_columns(Index first, Index count) const;
  /// Visits all rows in order, in bands that depend on the type alone: a few if it is large and `has_rows`,
  /// and otherwise one. Every band but the last has a multiple of `kBandRows` rows.
  void for_each_band(FunctionRef<void(Index first, const Tensor& rows)> visit) const;
  static constexpr Index kBandRows = 32;

  Constant reshaped(const Shape& shape) const;

  /// Equal for copies of one constant, and for nothing else.
  const void* identity() const { return state_.get(); }

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace bitwright
