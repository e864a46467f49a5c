#include "quantize/algorithms/gptq.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace bitwright {
namespace {

constexpr Index kPanelOutputs = 192;
constexpr Index kPlainFeedbackInputs = 16;

}  // namespace

// Some outputs' weights, with one row for each input so that the outputs lie side by side.
class ErrorFeedback::Panel {
 public:
  Panel(const ErrorFeedback& owner, Rows matrix, bool is_transposed, Index first, Index count,
        const Grids& grids)
      : order_(owner.order_),
        feedback_(owner.feedback_),
        matrix_(matrix),
        is_transposed_(is_transposed),
        first_(first),
        count_(count),
        grids_(grids),
        sums_(zeros({std::ssize(order_), count})),
        row_grids_(count) {}

  void round() {
    const Index inputs = std::ssize(order_);
    if (is_transposed_) {
      weights_ = matrix_.from(0, first_);
      return round_inputs(0, inputs);
    }
    Tensor copy(DType::f32, {inputs, count_});
    weights_ = Rows::of(copy);
    vector_kernels().transpose(matrix_[first_], matrix_.stride, weights_.data, count_, count_, inputs);
    round_inputs(0, inputs);
    vector_kernels().transpose(weights_.data, count_, matrix_[first_], matrix_.stride, inputs, count_);
  }

 private:
  // Row k of the sums holds the feedback from the inputs before `begin`, and is left holding k's own error.
  void round_inputs(Index begin, Index end) {
    const Rows sums = Rows::of(sums_);
    const Rows feedback = Rows::of(feedback_);
    if (end - begin <= kPlainFeedbackInputs) {
      for (Index k = begin; k < end; ++k) {
        for (Index j = begin; j < k; ++j) add_multiple(feedback[k][j], sums[j], sums[k], count_);
        round_input(order_[k], sums[k]);
      }
      return;
    }
    const Index middle = begin + round_up((end - begin) / 2, kPlainFeedbackInputs);
    round_inputs(begin, middle);
    multiplier_.add_product(feedback.from(middle, begin), sums.from(begin, 0).by_rows(), sums.from(middle, 0),
                            {end - middle, count_, middle - begin});
    round_inputs(middle, end);
  }

  void round_input(Index input, float* sums) {
    Grid* const grids = row_grids_.data();
    for (Index i = 0; i < count_; ++i)
      grids[i] = is_transposed_ ? grids_.at(input, first_ + i) : grids_.at(first_ + i, input);
    float* const weights = weights_[input];
    add_multiple(1, weights, sums, count_);
    round_to_grids(sums, grids, grids_.spacing(), sums, count_);
    std::swap_ranges(sums, sums + count_, weights);
    add_multiple(-1, weights, sums, count_);
  }

  const std::vector<Index>& order_;
  Tensor feedback_;
  Rows matrix_;
  bool is_transposed_;
  Index first_;
  Index count_;
  const Grids& grids_;
  Tensor sums_;
  Rows weights_{};  // in the matrix's order of inputs
  std::vector<Grid> row_grids_;
  ThreadPool alone_{1};
  Multiplier multiplier_{alone_};
};

ErrorFeedback::ErrorFeedback(Index inputs, FunctionRef<float(Index, Index)> hessian, double damping,
                             ThreadPool& pool)
    : order_(inputs), feedback_(zeros({inputs, inputs})) {
  std::vector<float> energies(inputs);
  for (Index i = 0; i < inputs; ++i) energies[i] = std::max(hessian(i, i), 0.0F);
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, std::greater(), [&](Index i) { return energies[i]; });
  // Rounding can leave a sum of squares indefinite. With no feedback at all, rounding is to nearest.
  constexpr int kAttempts = 6;
  for (int attempt = 0; attempt < kAttempts; ++attempt, damping *= 10) {
    if (factor(hessian, energies, damping, pool)) return;
  }
  std::ranges::fill(feedback_.values<float>(), 0.0F);
}

// In reverse order, U D U^T is a Cholesky factoring. The matrix is scaled to a diagonal of ones for it.
bool ErrorFeedback::factor(FunctionRef<float(Index, Index)> hessian, std::span<const float> energies,
                           double damping, ThreadPool& pool) {
  const Index size = std::ssize(order_);
  const std::vector<Index> reversed(order_.rbegin(), order_.rend());
  const double typical = typical_of(energies);
  std::vector<float> units;
  for (const Index input : reversed)
    units.push_back(
        static_cast<float>(1 / std::sqrt(energies[input] + damping * (energies[input] + typical))));
  const Rows matrix = Rows::of(feedback_);
  pool.run(size, [&, unit = units.data(), input = reversed.data()](Index row, int) {
    float* const values = matrix[row];
    for (Index i = 0; i < row; ++i) {
      const float entry = hessian(std::max(input[row], input[i]), std::min(input[row], input[i]));
      values[i] = entry * unit[row] * unit[i];
    }
    values[row] = 1;
  });
  Multiplier multiplier(pool);
  if (!factor_cholesky(matrix, size, multiplier)) return false;

  // L[r][c] / L[c][c], without the scaling, goes to the mirror image of its place, in the upper triangle.
  pool.run(size, [&, unit = units.data()](Index column, int) {
    const float pivot = unit[column] / matrix[column][column];
    for (Index row = column + 1; row < size; ++row)
      matrix[column][row] = matrix[row][column] * pivot / unit[row];
  });
  std::ranges::reverse(feedback_.values<float>());
  return true;
}

void ErrorFeedback::round(Tensor& matrix, bool is_transposed, Index begin, Index end, const Grids& grids,
                          ThreadPool& pool) const {
  pool.run(ceil_div(end - begin, kPanelOutputs), [&](Index panel, int) {
    const Index first = begin + panel * kPanelOutputs;
    Panel(*this, Rows::of(matrix), is_transposed, first, std::min(kPanelOutputs, end - first), grids).round();
  });
}

}  // namespace bitwright
