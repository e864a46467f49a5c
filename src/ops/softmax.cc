// Softmax and the other operators that rescale each lane along one axis.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/vector/vector.h"
#include "ops/operands.h"
#include "ops/registry.h"
#include "ops/strided.h"

namespace bitwright {
namespace {

// Each function maps a row of at least one element to another row, which does not overlap it.

/// y = exp(x - the greatest x), and returns the sum of y.
float shifted_exp(const float* x, float* y, Index n) { return vector_kernels().shifted_exp(x, y, n); }

double shifted_exp(const double* x, double* y, Index n) {
  const double shift = *std::max_element(x, x + n);
  double sum = 0;
  for (Index i = 0; i < n; ++i) sum += y[i] = std::exp(x[i] - shift);
  return sum;
}

struct Softmax {
  void operator()(const float* x, float* y, Index n) const {
    const float scale = 1 / shifted_exp(x, y, n);
    vector_kernels().combine(Operation::multiply, y, 1, &scale, 0, y, n);
  }
  void operator()(const double* x, double* y, Index n) const {
    const double sum = shifted_exp(x, y, n);
    for (Index i = 0; i < n; ++i) y[i] /= sum;
  }
};

struct LogSoftmax {
  template <class T>
  void operator()(const T* x, T* y, Index n) const {
    const T sum = shifted_exp(x, y, n);
    const Index top = std::max_element(x, x + n) - x;
    const T shift = x[top];
    // If one value dominates, the others' share is lost beside its 1, so they are summed again without it.
    y[top] = 0;
    const auto log_sum = static_cast<T>(sum < 1.125 ? std::log1p(std::reduce(y, y + n, 0.0)) : std::log(sum));
    for (Index i = 0; i < n; ++i) y[i] = x[i] - shift - log_sum;
  }
};

struct Hardmax {
  template <class T>
  void operator()(const T* x, T* y, Index n) const {
    std::fill_n(y, n, 0);
    y[std::max_element(x, x + n) - x] = 1;
  }
};

template <int kOrder>
struct UnitNorm {
  template <class T>
  void operator()(const T* x, T* y, Index n) const {
    double total = 0;
    for (Index i = 0; i < n; ++i) total += kOrder == 1 ? std::abs(x[i]) : static_cast<double>(x[i]) * x[i];
    const auto norm = static_cast<T>(kOrder == 1 ? total : std::sqrt(total));
    const T divisor = norm == 0 ? 1 : norm;
    for (Index i = 0; i < n; ++i) y[i] = x[i] / divisor;
  }
};

using RowMapper = void (*)(const std::byte* x, std::byte* y, Index start, Index n);

template <class F, class T>
void map_row(const std::byte* x, std::byte* y, Index start, Index n) {
  F{}(reinterpret_cast<const T*>(x) + start, reinterpret_cast<T*>(y) + start, n);
}

template <class F>
RowMapper pick(DType dtype) {
  return dispatch(FloatTypes{}, dtype, []<class T>(T) -> RowMapper { return map_row<F, T>; });
}

/// Lanes along any axis but the last are transposed into rows and back, so that all give the same bits.
class MapLanes final : public Op {
 public:
  MapLanes(Attributes& attributes, RowMapper (*picker)(DType))
      : picker_(picker), axis_(attributes.get<Index>("axis", -1)) {}

  Prepared prepare(Inputs& in) const override {
    const AxisSplit split(in.shape(0), normalize_axis(axis_, in.rank(0)));
    const auto map_rows = [split, map = picker_(in.dtype(0))](ThreadPool& pool, const std::byte* x,
                                                              std::byte* y) {
      pool.run_ranges(split.lanes(), grain_for(2 * split.size), [&](Index begin, Index end) {
        for (Index row = begin; row < end; ++row) map(x, y, row * split.size, split.size);
      });
    };
    if (split.inner == 1) {
      return {{in.type(0)}, [map_rows](const Call& call) { map_rows(call.pool, call.in(0), call.out()); }};
    }
    const auto to_rows =
        StridedCopy::transposing(in.dtype(0), {split.outer, split.size, split.inner}, {0, 2, 1});
    const auto to_lanes =
        StridedCopy::transposing(in.dtype(0), {split.outer, split.inner, split.size}, {0, 2, 1});
    return {{in.type(0)},
            [=](const Call& call) {
              to_rows.run(call.pool, call.in(0), call.out());
              map_rows(call.pool, call.out(), call.scratch);
              to_lanes.run(call.pool, call.scratch, call.out());
            },
            byte_size(in.dtype(0), in.count(0))};
  }

 private:
  RowMapper (*picker_)(DType);
  Index axis_;
};

std::unique_ptr<Op> make_lp_normalization(Attributes& attributes) {
  const auto order = attributes.get<Index>("p", 2);
  if (order != 1 && order != 2) fail("p must be 1 or 2, found {}", order);
  return std::make_unique<MapLanes>(attributes, order == 1 ? pick<UnitNorm<1>> : pick<UnitNorm<2>>);
}

}  // namespace

std::vector<OpDef> softmax_ops() {
  return {
      {"Softmax", make<MapLanes, pick<Softmax>>},
      {"LogSoftmax", make<MapLanes, pick<LogSoftmax>>},
      {"Hardmax", make<MapLanes, pick<Hardmax>>},
      {"LpNormalization", make_lp_normalization},
  };
}

}  // namespace bitwright
