#include "quantize/algorithms/smoothing.h"

#include <algorithm>
#include <cmath>

#include "kernels/vector/fitting.h"
#include "quantize/layers/weights.h"

namespace bitwright {
namespace {

constexpr Index kTriedOutputs = 256;
constexpr int kAlphaSteps = 10;
// Smoothing may cost a step at run time, so it must take off more than this share of the error.
constexpr double kLeastSmoothingGain = 0.03;
// A channel that was quiet in the samples may not always be, so none counts as less than this of the typical.
constexpr float kQuietestChannel = 0.1F;

Tensor scaled_columns(const Tensor& matrix, FunctionRef<const float*(Index row)> factors) {
  const Index columns = matrix.shape()[1];
  Tensor result(DType::f32, matrix.shape());
  for (Index row = 0; row < matrix.shape()[0]; ++row) {
    vector_kernels().combine(Operation::multiply, &matrix.values<float>()[row * columns], 1, factors(row), 1,
                             Rows::of(result)[row], columns);
  }
  return result;
}

Tensor rounded_through(const Format& format, const Tensor& matrix) {
  return PackedMatrix::of(format, matrix).decoded().load();
}

std::vector<float> with_floor(std::vector<float> values) {
  const float floor = kQuietestChannel * typical_of(values);
  for (float& value : values) value = std::max(value, floor);
  return values;
}

// Some of a layer's outputs, which stand for all.
struct TriedWeights {
  Tensor rows;                // [outputs, depth]
  std::vector<Index> starts;  // for each, the first column of its group
  double share;
};

// Rounding errors of different channels are taken to be unrelated, so that the error at the outputs is a sum
// over the channels. The errors themselves come from rounding through the very formats.
class SmoothingTrials {
 public:
  SmoothingTrials(const Annotation& settings, const LayerInputView& view, const InputStatistics& statistics,
                  std::span<const Layer> readers)
      : settings_(settings),
        view_(view),
        statistics_(statistics),
        energies_(with_floor(statistics.energies(settings.algorithms.bias_correction))),
        weight_squares_(view.width()),
        weight_peaks_(view.width()) {
    for (Index column = 0; column < view.width(); ++column) channels_.push_back(view.channel_of(column));
    for (const Layer& layer : readers) read_weights(layer);
  }

  std::vector<float> smoothquant(double alpha) const {
    std::vector<float> peaks(view_.width());
    std::ranges::transform(statistics_[InputStatistics::kLow], statistics_[InputStatistics::kHigh],
                           peaks.begin(), [](float low, float high) { return std::max(-low, high); });
    return balance(peaks, alpha, 1 - alpha);
  }
  std::vector<float> awq(double alpha) const {
    return balance(statistics_[InputStatistics::kMeanMagnitude], alpha, 0);
  }

  /// The mean squared error of a row of the layers' results.
  double error(std::span<const float> factors) const {
    return (settings_.weights.is_f32() ? 0 : error_from_weights(factors)) +
           (settings_.activations.is_f32() ? 0 : error_from_activations(factors));
  }

 private:
  // Whole runs of outputs are tried, since neighbours may share a scale.
  void read_weights(const Layer& layer) {
    const Tensor matrix = rows_by_tap(layer).load();
    const Index outputs = matrix.shape()[0];
    const Index depth = view_.depth();
    const Index run = std::max<Index>(settings_.weights.block_rows(), 16);
    const Index period = run * ceil_div(outputs, std::max(kTriedOutputs, run));
    std::vector<float> tried;
    std::vector<Index> starts;
    for (Index row = 0; row < outputs; ++row) {
      const float* const values = &matrix.values<float>()[row * depth];
      const Index start = row * view_.groups / outputs * depth;
      add_squares_and_peaks(values, &weight_squares_[start], &weight_peaks_[start], depth);
      if (row % period >= run) continue;
      tried.insert(tried.end(), values, values + depth);
      starts.push_back(start);
    }
    const Index count = std::ssize(starts);
    tried_.push_back({Tensor::from({count, depth}, tried), starts,
                      static_cast<double>(count) / static_cast<double>(outputs)});
  }

  std::vector<float> greatest_by_channel(std::span<const float> columns) const {
    std::vector<float> greatest(view_.channels);
    for (std::size_t i = 0; i < columns.size(); ++i)
      greatest[channels_[i]] = std::max(greatest[channels_[i]], columns[i]);
    return greatest;
  }

  std::vector<float> balance(std::span<const float> sizes, double input_power, double weight_power) const {
    std::vector<float> factors = with_floor(greatest_by_channel(sizes));
    const std::vector<float> weights = with_floor(greatest_by_channel(weight_peaks_));
    const double typical_input = typical_of(factors);
    const double typical_weight = typical_of(weights);
    std::ranges::transform(factors, weights, factors.begin(), [&](float input, float weight) {
      constexpr double kMost = 0x1p20;
      const double factor =
          std::pow(input / typical_input, input_power) / std::pow(weight / typical_weight, weight_power);
      return static_cast<float>(std::clamp(factor, 1 / kMost, kMost));
    });
    return factors;
  }

  double error_from_weights(std::span<const float> factors) const {
    const Format& format = settings_.weights;
    const Index depth = view_.depth();
    std::vector<float> by_column;
    for (const Index channel : channels_) by_column.push_back(factors[channel]);
    double sum = 0;
    for (const TriedWeights& tried : tried_) {
      Tensor scaled = scaled_columns(tried.rows, [&](Index row) { return &by_column[tried.starts[row]]; });
      Tensor rounded = has_blocks_along_outputs(format)
                           ? transpose_of(rounded_through(format, transpose_of(scaled)))
                           : rounded_through(format, scaled);
      std::vector<float> squares(view_.width());
      for (Index row = 0; row < std::ssize(tried.starts); ++row)
        add_squared_differences(Rows::of(scaled)[row], Rows::of(rounded)[row], &squares[tried.starts[row]],
                                depth);
      for (std::size_t i = 0; i < squares.size(); ++i)
        sum += static_cast<double>(squares[i]) * energies_[i] / (by_column[i] * by_column[i] * tried.share);
    }
    return sum;
  }

  // The examples and, where one scale serves a whole tensor or image, two rows that stretch it to its range.
  Tensor examples_for(const Format& format) const {
    const Tensor& examples = statistics_.examples;
    if (format.per == Grouping::row) return examples;
    const Index count = examples.shape()[0];
    Tensor extended = zeros({count + 2, view_.channels});
    const Rows rows = Rows::of(extended);
    std::copy_n(examples.values<float>().data(), examples.size(), rows.data);
    for (std::size_t i = 0; i < channels_.size(); ++i) {
      float& low = rows[count][channels_[i]];
      float& high = rows[count + 1][channels_[i]];
      low = std::min(low, statistics_[InputStatistics::kLow][i]);
      high = std::max(high, statistics_[InputStatistics::kHigh][i]);
    }
    return extended;
  }

  double error_from_activations(std::span<const float> factors) const {
    Format format = settings_.activations;
    if (view_.is_conv() && format.has_outer_scale()) format.per = Grouping::tensor;
    std::vector<float> inverses;
    for (const float factor : factors) inverses.push_back(1 / factor);
    Tensor scaled = scaled_columns(examples_for(format), [&](Index) { return inverses.data(); });
    Tensor rounded = rounded_through(format, scaled);
    const Index count = statistics_.examples.shape()[0];
    std::vector<float> squares(view_.channels);
    for (Index row = 0; row < count; ++row)
      add_squared_differences(Rows::of(scaled)[row], Rows::of(rounded)[row], squares.data(), view_.channels);
    double sum = 0;
    for (std::size_t i = 0; i < channels_.size(); ++i) {
      const double factor = factors[channels_[i]];
      sum += squares[channels_[i]] * factor * factor * weight_squares_[i];
    }
    return sum / static_cast<double>(count);
  }

  const Annotation& settings_;
  const LayerInputView& view_;
  const InputStatistics& statistics_;
  std::vector<TriedWeights> tried_;
  // For each column.
  std::vector<Index> channels_;
  std::vector<float> energies_;
  std::vector<float> weight_squares_;
  std::vector<float> weight_peaks_;
};

std::vector<double> alphas_to_try(const std::optional<double>& given) {
  if (given) return {*given};
  std::vector<double> alphas;
  for (int step = 0; step <= kAlphaSteps; ++step) alphas.push_back(static_cast<double>(step) / kAlphaSteps);
  return alphas;
}

}  // namespace

std::vector<float> choose_smoothing(const Annotation& settings, const LayerInputView& view,
                                    const InputStatistics& statistics, std::span<const Layer> readers) {
  const Algorithms& algorithms = settings.algorithms;
  const SmoothingTrials trials(settings, view, statistics, readers);
  const bool is_demanded = algorithms.smoothquant_alpha || algorithms.awq_alpha;
  double least =
      is_demanded ? INFINITY : trials.error(std::vector<float>(view.channels, 1)) * (1 - kLeastSmoothingGain);
  std::vector<float> best;
  const auto consider = [&](std::vector<float> factors) {
    const double error = trials.error(factors);
    if (!(error < least)) return;
    least = error;
    best = std::move(factors);
  };
  if (algorithms.smoothquant) {
    for (const double alpha : alphas_to_try(algorithms.smoothquant_alpha))
      consider(trials.smoothquant(alpha));
  }
  if (algorithms.awq) {
    for (const double alpha : alphas_to_try(algorithms.awq_alpha)) consider(trials.awq(alpha));
  }
  return best;
}

}  // namespace bitwright
