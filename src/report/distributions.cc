#include "report/distributions.h"

#include <algorithm>
#include <utility>

namespace bitwright {
namespace {

constexpr std::size_t kDrawnLayers = 6;
// Above this, in dB, a layer differs only by the order of its float sums.
constexpr double kFloatNoiseSqnr = 110;

std::vector<LayerDistributions> choose_worst(const ModelFigures& figures) {
  std::vector<std::pair<double, std::size_t>> ranked;
  for (std::size_t i = 0; i < figures.layers.size(); ++i) {
    const LayerFigures& layer = figures.layers[i];
    const std::optional<Accuracy>& error = layer.own ? layer.own : layer.total;
    if (!error || error->sqnr > kFloatNoiseSqnr) continue;
    ranked.emplace_back(std::isnan(error->sqnr) ? -HUGE_VAL : error->sqnr, i);
  }
  std::ranges::sort(ranked);
  std::vector<LayerDistributions> worst(std::min(ranked.size(), kDrawnLayers));
  for (std::size_t i = 0; i < worst.size(); ++i) worst[i].layer = ranked[i].second;
  return worst;
}

void count_values(const Study& study, const Graph* graph,
                  const std::vector<std::pair<std::string, ValueCounts*>>& wanted) {
  std::unordered_set<std::string> values;
  for (const auto& [value, counts] : wanted) values.insert(value);
  study.watch_values(graph, values, [&](const std::string& seen, const Tensor& tensor) {
    for (const auto& [value, counts] : wanted) {
      if (value == seen) counts->add(tensor);
    }
  });
}

}  // namespace

void ValueCounts::add(const Tensor& tensor) {
  if (tensor.dtype() != DType::f32) return;
  double per_bin = 1 / bin_width();
  for (const double value : tensor.values<float>()) {
    if (!std::isfinite(value)) {
      ++not_finite_;
      continue;
    }
    for (; std::abs(value) * per_bin >= kHalf; per_bin /= 2) double_width();
    ++bins_[static_cast<int>(std::floor(value * per_bin)) + kHalf];
    low_ = std::min(low_, value);
    high_ = std::max(high_, value);
  }
}

double ValueCounts::bin_width() const { return std::ldexp(1.0, exponent_); }

int ValueCounts::bin_of(double value) const {
  return std::isfinite(value) ? static_cast<int>(std::floor(value / bin_width())) : 0;
}

std::vector<std::uint64_t> ValueCounts::counts() const {
  if (low_ > high_) return {};
  return {bins_.begin() + kHalf + bin_of(low_), bins_.begin() + kHalf + bin_of(high_) + 1};
}

void ValueCounts::double_width() {
  const auto narrow = std::exchange(bins_, {});
  for (std::size_t i = 0; i < narrow.size(); ++i) bins_[kHalf / 2 + i / 2] += narrow[i];
  ++exponent_;
}

std::vector<LayerDistributions> worst_distributions(const Study& study, const Graph& other,
                                                    const ModelFigures& figures) {
  std::vector<LayerDistributions> worst = choose_worst(figures);
  if (worst.empty()) return worst;
  std::vector<std::pair<std::string, ValueCounts*>> of_reference;
  std::vector<std::pair<std::string, ValueCounts*>> of_other;
  for (LayerDistributions& each : worst) {
    const Layer& layer = study.layers()[each.layer];
    for (const Weight& weight : layer.weights)
      weight.constant.for_each_band([&](Index /*first*/, const Tensor& rows) { each.weights.add(rows); });
    if (!layer.inputs.empty()) of_reference.emplace_back(layer.inputs[0].value, &each.input);
    of_reference.emplace_back(layer.output, &each.result);
    of_other.emplace_back(layer.output, &each.other_result);
  }
  count_values(study, nullptr, of_reference);
  count_values(study, &other, of_other);
  return worst;
}

}  // namespace bitwright
