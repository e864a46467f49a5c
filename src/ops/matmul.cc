// Matrix products whose right operand is computed as the model runs. Lowering turns the others into layers.
#include <algorithm>

#include "base/memory.h"
#include "kernels/gemm/gemm.h"
#include "ops/operands.h"
#include "ops/registry.h"
#include "ops/strided.h"
#include "ops/work.h"

namespace bitwright {
namespace {

// NumPy's rules: a vector is a matrix of one row or column, and the axes before the last two broadcast.
struct ProductShape {
  ProductShape(Shape a, Shape b) {
    const bool a_is_vector = a.size() == 1;
    const bool b_is_vector = b.size() == 1;
    if (a.empty() || b.empty() || a.back() != b[b_is_vector ? 0 : b.size() - 2]) {
      fail("cannot multiply shapes {} and {}", to_string(a), to_string(b));
    }
    if (a_is_vector) a.insert(a.begin(), 1);
    if (b_is_vector) b.push_back(1);
    size = {a[a.size() - 2], b.back(), a.back()};
    a.resize(a.size() - 2);
    b.resize(b.size() - 2);
    output = batch = broadcast_shapes(a, b);
    a_strides = broadcast_strides(a, batch);
    b_strides = broadcast_strides(b, batch);
    size.products = element_count(batch);
    if (!a_is_vector) output.push_back(size.rows);
    if (!b_is_vector) output.push_back(size.columns);
    element_count(output);  // throws if it overflows
  }

  // The number of the matrix that product `i` takes from each operand.
  Index a_matrix(Index i) const { return strided_offset(i, batch, a_strides); }
  Index b_matrix(Index i) const { return strided_offset(i, batch, b_strides); }

  Work work(Lane lane) const {
    return work_of_products(lane, {size.products, size.rows, size.columns, size.depth});
  }

  GemmSize size{};
  Shape batch;
  Shape a_strides;
  Shape b_strides;
  Shape output;
};

Prepared float_matmul(const ProductShape& shape, int threads) {
  GemmSize size = shape.size;
  if (std::ranges::count(shape.b_strides, 0) ==
      rank_of(shape.batch)) {  // one right matrix: the rows all join
    size.rows *= std::exchange(size.products, 1);
  }
  const Gemm gemm(float_kernel(), size, threads);
  const auto run = [=](const Call& call) {
    const auto product = [&](Index i) {
      const float* const a = call.in<float>(0) + shape.a_matrix(i) * size.rows * size.depth;
      auto* const y = reinterpret_cast<std::byte*>(call.out<float>() + i * size.rows * size.columns);
      return Product{
          .left = {reinterpret_cast<const std::byte*>(a), DType::f32, size.depth},
          .right = {call.in<float>(1) + shape.b_matrix(i) * size.depth * size.columns, 1, size.columns},
          .epilogue = {.output = {y, size.columns}}};
    };
    gemm.run(product, call.pool, call.scratch);
  };
  return {{{DType::f32, shape.output}}, run, gemm.scratch_bytes(), std::nullopt, shape.work(Lane::f32)};
}

template <class T>
Prepared plain_matmul(const ProductShape& shape) {
  const auto run = [shape](const Call& call) {
    const Index rows = shape.size.rows;
    const Index columns = shape.size.columns;
    const Index depth = shape.size.depth;
    call.pool.run_ranges(shape.size.products * rows, grain_for(columns * depth), [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        const T* const a = call.in<T>(0) + (shape.a_matrix(row / rows) * rows + row % rows) * depth;
        const T* b = call.in<T>(1) + shape.b_matrix(row / rows) * depth * columns;
        T* const y = call.out<T>() + row * columns;
        std::fill_n(y, columns, T{0});
        for (Index k = 0; k < depth; ++k, b += columns) {
          const auto factor = static_cast<Wrapping<T>>(a[k]);
          for (Index j = 0; j < columns; ++j) y[j] = static_cast<T>(y[j] + factor * b[j]);
        }
      }
    });
  };
  return {{{dtype_of<T>(), shape.output}}, run};
}

Prepared matmul(Inputs& in) {
  require_dtypes(in, in.dtype(0));
  const ProductShape shape(in.shape(0), in.shape(1));
  if (in.dtype(0) == DType::f32) return float_matmul(shape, in.threads());
  return dispatch(TypeList<double, std::int64_t, std::int32_t, std::uint64_t, std::uint32_t>{}, in.dtype(0),
                  [&]<class T>(T) { return plain_matmul<T>(shape); });
}

// An operand of MatMulInteger. Its zero point is one value, or one for each row of A or column of B.
class CodeOperand {
 public:
  static void check(const Inputs& in, std::size_t i, Index lines) {
    in.require_dtype(i, in.dtype(i) == DType::i8 ? DType::i8 : DType::u8);
    in.require_dtype(i + 2, in.dtype(i));
    if (!in.has(i + 2)) return;
    const Index count = in.count(i + 2);
    const Index matrices = element_count(in.shape(i), 0, std::max<Index>(in.rank(i) - 2, 0));
    if (count != 1 && count != lines && count != lines * matrices) {
      fail("zero points of shape {} do not fit an operand of shape {}", to_string(in.shape(i + 2)),
           to_string(in.shape(i)));
    }
  }

  CodeOperand(const Call& call, std::size_t i)
      : codes_(call.in<std::uint8_t>(i)),
        zero_points_(call.in<std::uint8_t>(i + 2)),
        zero_point_count_(zero_points_ != nullptr ? call.inputs[i + 2]->size() : 1),
        flip_(call.inputs[i]->dtype() == DType::i8 ? 0x80 : 0) {}

  // Both are given as if the type were uint8.
  int code(Index i) const { return codes_[i] ^ flip_; }
  int zero_point(Index line) const {
    return (zero_points_ != nullptr ? zero_points_[line % zero_point_count_] : 0) ^ flip_;
  }

 private:
  const std::uint8_t* codes_;
  const std::uint8_t* zero_points_;
  Index zero_point_count_;
  int flip_;
};

// Product `i`, over `length` values of the depth from `first` on. It packs, and so allocates, on every call.
void multiply_codes(const ProductShape& shape, Index i, Index first, Index length, const Call& call,
                    std::uint32_t* sums) {
  const auto [rows, columns, depth, products] = shape.size;
  const CodeOperand a(call, 0);
  const CodeOperand b(call, 1);
  const Index first_row = shape.a_matrix(i) * rows;
  const Index first_column = shape.b_matrix(i) * columns;
  std::vector<std::uint8_t> left(rows * length);
  std::vector<Scaling> row_scalings(rows);
  for (Index row = 0; row < rows; ++row) {
    row_scalings[row].zero_point = a.zero_point(first_row + row);
    for (Index k = 0; k < length; ++k) left[row * length + k] = a.code((first_row + row) * depth + first + k);
  }
  QuantizedWeights right{std::vector<std::int8_t>(columns * length), std::vector<Scaling>(columns), columns,
                         length, length};
  for (Index column = 0; column < columns; ++column) {
    right.scalings[column].zero_point = b.zero_point(first_column + column) - 128;
    for (Index k = 0; k < length; ++k) {
      right.codes[column * length + k] =
          static_cast<std::int8_t>(b.code(first_column * depth + (first + k) * columns + column) - 128);
    }
  }
  const GemmKernel& kernel = PackedWeights::choose_kernel(right, LeftType::codes);
  const PackedWeights weights(std::move(right), kernel);
  const Gemm gemm(kernel, {rows, columns, length}, call.pool.threads());
  const Product product{.left = {reinterpret_cast<const std::byte*>(left.data()), DType::u8, length, nullptr,
                                 row_scalings.data(), 1},
                        .weights = &weights,
                        .epilogue = {.output = {reinterpret_cast<std::byte*>(sums), columns, DType::i32}}};
  gemm.run([&](Index) { return product; }, call.pool, allocate(gemm.scratch_bytes()).get());
}

// The GEMM gives int32 only for sums that cannot overflow. Longer ones are added up here, and may wrap
// around.
void multiply_whole_depth(const ProductShape& shape, Index i, const Call& call) {
  const Index depth = shape.size.depth;
  const Index count = shape.size.rows * shape.size.columns;
  std::uint32_t* const sums = call.out<std::uint32_t>() + i * count;
  multiply_codes(shape, i, 0, std::min(depth, kSafeDepth), call, sums);
  for (Index first = kSafeDepth; first < depth; first += kSafeDepth) {
    std::vector<std::uint32_t> more(count);
    multiply_codes(shape, i, first, std::min(depth - first, kSafeDepth), call, more.data());
    for (Index j = 0; j < count; ++j) sums[j] += more[j];
  }
}

Prepared matmul_integer(Inputs& in) {
  const ProductShape shape(in.shape(0), in.shape(1));
  CodeOperand::check(in, 0, shape.size.rows);
  CodeOperand::check(in, 1, shape.size.columns);
  const auto run = [shape](const Call& call) {
    call.pool.run(shape.size.products, [&](Index i, int) { multiply_whole_depth(shape, i, call); });
  };
  return {.outputs = {{DType::i32, shape.output}}, .run = run, .work = shape.work(Lane::u8i8x4)};
}

class GemmOp final : public Op {
 public:
  explicit GemmOp(Attributes& attributes)
      : alpha_(attributes.get<float>("alpha", 1)),
        beta_(attributes.get<float>("beta", 1)),
        transpose_a_(attributes.flag("transA")),
        transpose_b_(attributes.flag("transB")) {}

  Prepared prepare(Inputs& in) const override {
    require_dtypes(in, DType::f32);
    require_rank(in, 0, 2);
    require_rank(in, 1, 2);
    const Shape a_order = transpose_a_ ? Shape{1, 0} : Shape{0, 1};
    const ProductShape shape(permuted(in.shape(0), a_order),
                             transpose_b_ ? permuted(in.shape(1), {1, 0}) : in.shape(1));
    const GemmSize size = shape.size;
    const Shape c_strides = in.has(2) ? broadcast_strides(in.shape(2), shape.output) : Shape();
    const Gemm gemm(float_kernel(), size, in.threads());
    const StridedCopy a_copy = StridedCopy::transposing(DType::f32, in.shape(0), a_order);
    ScratchLayout layout;
    const auto gemm_scratch = layout.add<std::byte>(static_cast<Index>(gemm.scratch_bytes()));
    const auto a_scratch = layout.add<float>(transpose_a_ ? in.count(0) : 0);
    const auto run = [=, this](const Call& call) {
      if (transpose_a_) a_copy.run(call.pool, call.in(0), a_scratch.in(call));
      const Product product{
          .left = {transpose_a_ ? reinterpret_cast<std::byte*>(a_scratch.in(call)) : call.in(0), DType::f32,
                   size.depth},
          .right = {call.in<float>(1), transpose_b_ ? size.depth : 1, transpose_b_ ? 1 : size.columns},
          .epilogue = {.output = {call.out(), size.columns}}};
      gemm.run([&](Index) { return product; }, call.pool, gemm_scratch.in(call));
      scale_and_add(call, size, c_strides);
    };
    return {{{DType::f32, shape.output}}, run, layout.bytes(), std::nullopt, shape.work(Lane::f32)};
  }

 private:
  void scale_and_add(const Call& call, const GemmSize& size, const Shape& c_strides) const {
    const float* const c = beta_ != 0 ? call.in<float>(2) : nullptr;
    if (alpha_ == 1 && c == nullptr) return;
    float* y = call.out<float>();
    for (Index row = 0; row < size.rows; ++row) {
      for (Index column = 0; column < size.columns; ++column, ++y) {
        *y = alpha_ * *y + (c != nullptr ? beta_ * c[row * c_strides[0] + column * c_strides[1]] : 0);
      }
    }
  }

  float alpha_;
  float beta_;
  bool transpose_a_;
  bool transpose_b_;
};

}  // namespace

std::vector<OpDef> matmul_ops() {
  return {
      {"Gemm", make<GemmOp>, 2, 3},
      {"MatMul", make<Plain, matmul>, 2, 2},
      {"MatMulInteger", make<Plain, matmul_integer>, 2, 4},
  };
}

}  // namespace bitwright
