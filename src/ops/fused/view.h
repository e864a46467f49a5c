// Reading a tensor through steps that only rearrange it, without running them.
#pragma once

#include "ops/operands.h"
#include "ops/strided.h"

namespace bitwright {

/// One such step. If it `needs_shape`, that of its result comes from the graph, so it holds only what that
/// does not tell.
struct ViewStep {
  enum class Kind : std::uint8_t { reshape, transpose, expand, slice, repeat };

  Kind kind;
  Shape order = {};  ///< of a transpose
  /// A slice takes neighbours along one axis, which it drops if its result has no room for it. Negative
  /// numbers count from the end.
  Index axis = 0;
  Index start = 0;
  Index times = 1;  ///< that a repeat gives each entry along the axis, in a row

  bool needs_shape() const { return kind != Kind::transpose && kind != Kind::repeat; }
};

/// Where the elements of a value lie in one of a step's inputs. An axis may be made of several strided
/// factors: heads that are repeated for grouped queries are two, of which one has a stride of 0. What strides
/// cannot express is copied to scratch memory.
class View {
 public:
  /// All of input `input`. A cache (ops/fused/append.h) is read where it lies, which may change in any run.
  View(Inputs& in, std::size_t input, bool may_be_cache = false);

  /// The shape that a step gives, if it does not need to be told.
  Shape shape_after(const ViewStep& step) const;
  void apply(const ViewStep& step, const Shape& result, ScratchLayout& layout);
  /// Adds leading axes, and repeats those of size 1.
  void expand(const Shape& result);
  /// Gives the last two axes one stride each, and with `dense_rows` makes the last one's 1.
  void make_matrices(bool dense_rows, ScratchLayout& layout);

  const Shape& shape() const { return shape_; }
  /// Of an axis with one stride, counted from the end.
  Index stride(Index axis) const;
  /// In elements, of matrix `i` among those of the leading axes.
  Index offset_of_matrix(Index i) const;

  /// Makes the copies, if there are any, and returns what offsets count from.
  const std::byte* read(const Call& call) const;

 private:
  struct Factor {
    Index axis;
    Index size;
    Index stride;
  };
  // By axis, and outermost first; none has a size of 1. They are one list, since a decoder's attention makes
  // its views again for each token, and pays for every allocation.
  using Factors = std::vector<Factor>;
  struct Copy {
    StridedCopy copy;
    ScratchLayout::Part<std::byte> target;
  };

  void make_strided(const Shape& shape, const Shape& strides);
  void make_dense(const Shape& shape) { make_strided(shape, dense_strides(shape)); }
  void copy_to_scratch(ScratchLayout& layout);
  std::span<const Factor> factors_of(Index axis) const;
  /// As the innermost of its axis.
  void add_factor(const Factor& factor);
  Factors merged_factors() const;
  void transpose(const Shape& order);
  bool try_reshape(const Shape& result);
  void slice(const ViewStep& step, const Shape& result, ScratchLayout& layout);

  std::size_t input_;
  bool may_be_cache_;
  DType dtype_;
  Shape shape_;
  Factors factors_;
  Index start_ = 0;
  std::vector<Copy> copies_;
};

/// How a step finds one operand among its inputs.
struct ViewedOperand {
  std::size_t input;
  std::vector<ViewStep> steps = {};
  std::size_t first_shape = 0;  ///< the inputs from here on hold the shape after each step that needs it
  bool may_be_cache = false;

  View view(Inputs& in, ScratchLayout& layout) const;
};

}  // namespace bitwright
