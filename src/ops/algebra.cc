// Einsum and Det.
//
// Einsum multiplies its operands two at a time, left to right. For each pair it copies both into dense
// matrices, unless they are so already, and multiplies those. Axes are named by labels: a letter's own code,
// or a negative number for an axis under the ellipsis, counted from the last.
#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/gemm/gemm.h"
#include "ops/cast.h"
#include "ops/operands.h"
#include "ops/registry.h"
#include "ops/strided.h"
#include "ops/work.h"

namespace bitwright {
namespace {

using Labels = Shape;
/// The size of each label's axis.
using Sizes = std::map<Index, Index>;

constexpr char kEllipsis = '.';

/// Letters, with the ellipsis as one character.
std::string parse_term(std::string term, const std::string& equation) {
  const std::size_t dots = term.find("...");
  if (dots != std::string::npos) term.erase(dots, 3);
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  if (!std::ranges::all_of(term, is_letter)) fail(R"(equation "{}" is malformed)", equation);
  if (dots != std::string::npos) term.insert(dots, 1, kEllipsis);
  return term;
}

Labels labels_of(const std::string& term, Index ellipsis_rank) {
  Labels labels;
  for (const char c : term) {
    if (c != kEllipsis) labels.push_back(c);
    for (Index label = -ellipsis_rank; c == kEllipsis && label < 0; ++label) labels.push_back(label);
  }
  return labels;
}

Shape shape_of(const Labels& labels, const Sizes& sizes) {
  Shape shape;
  for (const Index label : labels) shape.push_back(sizes.at(label));
  return shape;
}

/// Where a tensor lies while the step runs.
struct Place {
  enum class Kind : std::uint8_t { input, scratch, output };
  Kind kind;
  std::size_t position = 0;  ///< an input's number, or an offset

  std::byte* target(const Call& call) const {
    return kind == Kind::output ? call.out() : call.scratch + position;
  }
  const std::byte* source(const Call& call) const {
    return kind == Kind::input ? call.in(position) : target(call);
  }
};

struct Operand {
  /// A label that occurs twice walks the diagonal. One of size 1 broadcasts, just as if it were absent.
  Operand(Place where, const Labels& labels, const Shape& shape) : place(where) {
    const Shape dense = dense_strides(shape);
    for (std::size_t axis = 0; axis < labels.size(); ++axis) {
      if (shape[axis] != 1) strides[labels[axis]] += dense[axis];
    }
  }

  bool has(Index label) const { return strides.contains(label); }

  StridedCopy copy_as(DType dtype, const Labels& labels, const Sizes& sizes) const {
    Shape steps;
    for (const Index label : labels) steps.push_back(has(label) ? strides.at(label) : 0);
    const Shape shape = shape_of(labels, sizes);
    element_count(shape);  // refuses a shape that is too large
    return {dtype, shape, {steps}};
  }

  Place place;
  std::map<Index, Index> strides;
};

/// y[product][row][column] = the sum over k of a[product][row][k] * b[product][column][k]
template <class T>
void multiply_plainly(ThreadPool& pool, GemmSize size, const std::byte* a, const std::byte* b, std::byte* y) {
  using Total = std::conditional_t<std::is_integral_v<T>, std::uint64_t, double>;
  pool.run_ranges(size.products * size.rows * size.columns, grain_for(size.depth),
                  [&](Index begin, Index end) {
                    for (Index i = begin; i < end; ++i) {
                      const Index row = i / size.columns;
                      const T* const left = reinterpret_cast<const T*>(a) + row * size.depth;
                      const T* const right = reinterpret_cast<const T*>(b) +
                                             (row / size.rows * size.columns + i % size.columns) * size.depth;
                      Total total = 0;
                      for (Index k = 0; k < size.depth; ++k)
                        total += static_cast<Total>(left[k]) * static_cast<Total>(right[k]);
                      reinterpret_cast<T*>(y)[i] = static_cast<T>(total);
                    }
                  });
}

/// Collects the copies and products that evaluate one equation at one set of sizes.
class Planner {
 public:
  Planner(DType dtype, Sizes sizes, Labels result, int threads)
      : dtype_(dtype), sizes_(std::move(sizes)), result_(std::move(result)), threads_(threads) {}

  Prepared plan(std::vector<Operand> operands) && {
    const auto is_summed = [&](const auto& entry) { return std::ranges::count(result_, entry.first) == 0; };
    if (operands.size() == 1 && std::ranges::any_of(operands[0].strides, is_summed))
      operands.push_back(one());
    Operand product = operands[0];
    for (std::size_t i = 1; i < operands.size(); ++i) {
      product = multiply(product, operands[i], std::span(operands).subspan(i + 1));
    }
    if (product.place.kind != Place::Kind::output) {
      add_copy(product.copy_as(dtype_, result_, sizes_), product.place, {Place::Kind::output});
    }
    return {{{dtype_, shape_of(result_, sizes_)}},
            [steps = std::move(steps_)](const Call& call) {
              for (const Evaluate& step : steps) step(call);
            },
            scratch_.bytes(),
            std::nullopt,
            work_of_products(Lane::f32, {gemm_products_})};
  }

 private:
  Index count(const Labels& labels) const { return element_count(shape_of(labels, sizes_)); }

  Place temporary(std::size_t bytes) {
    return {Place::Kind::scratch, scratch_.add<std::byte>(static_cast<Index>(bytes)).offset};
  }

  /// A sum over one operand is its product with 1.
  Operand one() {
    const Place place = temporary(sizeof(double));
    steps_.emplace_back([place, dtype = dtype_](const Call& call) {
      const float value = 1;
      convert(DType::f32, &value, 0, dtype, place.target(call), 0, 1);
    });
    return {place, {}, {}};
  }

  void add_copy(const StridedCopy& copy, Place from, Place to) {
    steps_.emplace_back([=](const Call& call) { copy.run(call.pool, from.source(call), to.target(call)); });
  }

  Place arranged(const Operand& operand, const Labels& labels) {
    const StridedCopy copy = operand.copy_as(dtype_, labels, sizes_);
    if (copy.moves_nothing()) return operand.place;
    const Place place = temporary(byte_size(dtype_, count(labels)));
    add_copy(copy, operand.place, place);
    return place;
  }

  Operand multiply(const Operand& a, const Operand& b, std::span<const Operand> later) {
    Labels batch;
    Labels rows;
    Labels columns;
    Labels depth;
    for (const Index label : label_order(a, b)) {
      const bool is_kept = std::ranges::count(result_, label) > 0 ||
                           std::ranges::any_of(later, [&](const Operand& other) { return other.has(label); });
      Labels& kept = !b.has(label) ? rows : a.has(label) ? batch : columns;
      (is_kept ? kept : depth).push_back(label);
    }
    const GemmSize size{count(rows), count(columns), count(depth), count(batch)};
    const Labels labels = joined({batch, rows, columns});
    const Operand dense({Place::Kind::output}, labels, shape_of(labels, sizes_));
    const bool is_result = later.empty() && dense.copy_as(dtype_, result_, sizes_).moves_nothing();
    const Place y = is_result ? dense.place : temporary(byte_size(dtype_, count(labels)));
    const Place left = arranged(a, joined({batch, rows, depth}));

    // The driver pads its tiles, which is waste for lone dot products and for products with no sum.
    if (dtype_ == DType::f32 && size.rows * size.columns > 1 && size.depth > 1 && size.products > 0) {
      const bool by_depth = b.copy_as(dtype_, joined({batch, depth, columns}), sizes_).moves_nothing();
      add_gemm(size, left, by_depth ? b.place : arranged(b, joined({batch, columns, depth})), by_depth, y);
    } else {
      const auto run = dispatch(NumberTypes{}, dtype_, []<class T>(T) { return multiply_plainly<T>; });
      steps_.emplace_back([=, right = arranged(b, joined({batch, columns, depth}))](const Call& call) {
        run(call.pool, size, left.source(call), right.source(call), y.target(call));
      });
    }
    return {y, labels, shape_of(labels, sizes_)};
  }

  /// The labels of both, each operand's in the order of its memory, so that copies are seldom needed.
  static Labels label_order(const Operand& a, const Operand& b) {
    Labels order;
    for (const Operand* const operand : {&a, &b}) {
      const auto start = std::ssize(order);
      for (const auto& [label, stride] : operand->strides) {
        if (operand == &a || !a.has(label)) order.push_back(label);
      }
      std::stable_sort(order.begin() + start, order.end(),
                       [&](Index x, Index y) { return operand->strides.at(x) > operand->strides.at(y); });
    }
    return order;
  }

  /// The right matrices are [depth][column] if `by_depth`, and otherwise [column][depth].
  void add_gemm(GemmSize size, Place left, Place right, bool by_depth, Place y) {
    const Gemm gemm(float_kernel(), size, threads_);
    gemm_products_ += size.products * size.rows * size.columns * size.depth;
    steps_.emplace_back([=, work = temporary(gemm.scratch_bytes())](const Call& call) {
      const auto product = [&](Index i) {
        const float* const b =
            reinterpret_cast<const float*>(right.source(call)) + i * size.columns * size.depth;
        return Product{.left = {.data = left.source(call) + sizeof(float) * i * size.rows * size.depth,
                                .stride = size.depth},
                       .right = {b, by_depth ? 1 : size.depth, by_depth ? size.columns : 1},
                       .epilogue = {.output = {y.target(call) + sizeof(float) * i * size.rows * size.columns,
                                               size.columns}}};
      };
      gemm.run(product, call.pool, work.target(call));
    });
  }

  DType dtype_;
  Sizes sizes_;
  Labels result_;
  int threads_;
  Index gemm_products_ = 0;
  ScratchLayout scratch_;
  std::vector<Evaluate> steps_;
};

class Einsum final : public Op {
 public:
  explicit Einsum(Attributes& attributes) : equation_(attributes.require<std::string>("equation")) {
    std::erase(equation_, ' ');
    const std::size_t arrow = equation_.find("->");
    const std::string operands = equation_.substr(0, arrow);
    for (std::size_t start = 0; start <= operands.size();) {
      const std::size_t end = std::min(operands.find(',', start), operands.size());
      terms_.push_back(parse_term(operands.substr(start, end - start), equation_));
      start = end + 1;
    }
    if (terms_.size() != attributes.node().inputs.size()) {
      fail(R"(equation "{}" has {} operands, but there are {} inputs)", equation_, terms_.size(),
           attributes.node().inputs.size());
    }
    result_ = arrow == std::string::npos ? implied_result(operands)
                                         : parse_term(equation_.substr(arrow + 2), equation_);
    for (const char c : result_) {
      if (c != kEllipsis && (std::ranges::count(result_, c) > 1 || std::ranges::count(operands, c) == 0)) {
        fail(R"(in equation "{}", the result's {} is repeated or is in no operand)", equation_, c);
      }
    }
  }

  Prepared prepare(Inputs& in) const override {
    require_dtypes(in, in.dtype(0));
    Sizes sizes;
    std::vector<Operand> operands;
    for (std::size_t i = 0; i < terms_.size(); ++i) {
      const Labels labels = labels_of(terms_[i], in.rank(i) - std::ssize(terms_[i]) + 1);
      if (!add_sizes(sizes, labels, in.shape(i))) {
        fail(R"(input {} of shape {} does not fit equation "{}" and the inputs before it)", i,
             to_string(in.shape(i)), equation_);
      }
      operands.emplace_back(Place{Place::Kind::input, i}, labels, in.shape(i));
    }
    const Index ellipsis_rank = sizes.empty() ? 0 : std::max<Index>(-sizes.begin()->first, 0);
    return Planner(in.dtype(0), sizes, labels_of(result_, ellipsis_rank), in.threads())
        .plan(std::move(operands));
  }

 private:
  /// The ellipsis, and then the letters that occur once, in order.
  static std::string implied_result(const std::string& operands) {
    std::string result(1, kEllipsis);
    for (const char c : operands) {
      if (c != ',' && std::ranges::count(operands, c) == 1) result += c;
    }
    std::ranges::sort(result);
    return result;
  }

  /// False if the shape does not fit. Between operands, a size of 1 broadcasts.
  static bool add_sizes(Sizes& sizes, const Labels& labels, const Shape& shape) {
    if (labels.size() != shape.size()) return false;
    for (std::size_t axis = 0; axis < labels.size(); ++axis) {
      if (shape[axis] != shape[std::ranges::find(labels, labels[axis]) - labels.begin()]) return false;
      Index& size = sizes.try_emplace(labels[axis], 1).first->second;
      if (size == 1) size = shape[axis];
      if (shape[axis] != 1 && shape[axis] != size) return false;
    }
    return true;
  }

  std::string equation_;
  std::vector<std::string> terms_;
  std::string result_;
};

/// Gaussian elimination with partial pivoting, which overwrites the matrix.
double determinant_of(double* a, Index n) {
  double product = 1;
  for (Index k = 0; k < n; ++k) {
    Index pivot = k;
    for (Index row = k + 1; row < n; ++row) {
      if (std::abs(a[row * n + k]) > std::abs(a[pivot * n + k])) pivot = row;
    }
    if (pivot != k) std::swap_ranges(a + k * n, a + (k + 1) * n, a + pivot * n);
    const double diagonal = a[k * n + k];
    product *= pivot != k ? -diagonal : diagonal;
    for (Index row = k + 1; row < n && diagonal != 0; ++row) {
      const double factor = a[row * n + k] / diagonal;
      for (Index column = k; column < n; ++column) a[row * n + column] -= factor * a[k * n + column];
    }
  }
  return product;
}

Prepared determinant(Inputs& in) {
  require_least_rank(in, 0, 2);
  const DType dtype = in.dtype(0);
  if (!is_floating(dtype) || dtype_bits(dtype) < 16)
    fail("element type {} is not supported here", dtype_name(dtype));
  const Index n = in.shape(0).back();
  const Shape batch = sub_shape(in.shape(0), 0, in.rank(0) - 2);
  require_shape(in, 0, joined({batch, {n, n}}));
  return {{{dtype, batch}},
          [dtype, n](const Call& call) {
            auto* const matrix = reinterpret_cast<double*>(call.scratch);
            for (Index i = 0; i < call.outputs[0]->size(); ++i) {
              convert(dtype, call.in(0), i * n * n, DType::f64, matrix, 0, n * n);
              const double result = determinant_of(matrix, n);
              convert(DType::f64, &result, 0, dtype, call.out(), i, 1);
            }
          },
          sizeof(double) * n * n};
}

}  // namespace

std::vector<OpDef> algebra_ops() {
  return {
      {"Einsum", make<Einsum>, 1, kAnyNumber},
      {"Det", make<Plain, determinant>},
  };
}

}  // namespace bitwright
