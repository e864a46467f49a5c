#include "quantize/plan/algorithm_choices.h"

#include <algorithm>

namespace bitwright {
namespace {

// Measured on GPT-2's layers, in the time that a float GEMM takes for as many multiply-adds.
constexpr double kWorkToEncode = 500;        // for each weight
constexpr double kWorkToSearchScales = 800;  // for each weight
constexpr double kWorkToSmooth = 4e6;        // for each term of a sum

AlgorithmTrial trial_of(const Annotation& annotation) {
  const Algorithms& algorithms = annotation.algorithms;
  const auto weights = static_cast<double>(annotation.layer.weight_count());
  const auto depth = static_cast<double>(
      annotation.layer.weights.empty() ? 0 : annotation.layer.weights[0].layout.row_length());
  AlgorithmTrial trial{algorithms};
  trial.fixed_work = weights * kWorkToEncode;
  if (algorithms.clip || algorithms.weighted_scales) trial.fixed_work += weights * kWorkToSearchScales;
  if (algorithms.smooths()) trial.fixed_work += depth * kWorkToSmooth;
  if (algorithms.needs_data()) trial.work_per_row = weights;
  if (algorithms.gptq) {
    trial.fixed_work += weights * depth / 2 + depth * depth * depth / 3;
    trial.work_per_row += depth * depth / 2;
  }
  trial.may_add_a_step = algorithms.smooths();
  return trial;
}

}  // namespace

void use_algorithms(Annotation& annotation, const Algorithms& algorithms) {
  const Layer& layer = annotation.layer;
  const Format& weights = annotation.weights;
  const bool is_product = has_product(layer) && layer.weights[0].constant.dtype() == DType::f32;
  const bool clips_ranges = algorithms.clip && algorithms.clips_activations &&
                            (annotation.has_calibrated_inputs() || annotation.has_calibrated_outputs());
  if (clips_ranges && annotation.observer.method == ObserverKind::Method::minmax)
    annotation.observer.method = ObserverKind::Method::mse;

  Algorithms& own = annotation.algorithms = algorithms;
  // Where nothing is known of the inputs, all errors weigh the same.
  own.clip = ((algorithms.clip || (algorithms.weighted_scales && !is_product)) && weights.is_scaled()) ||
             clips_ranges;
  own.clips_activations = algorithms.clip && algorithms.clips_activations;
  if (!own.clip) own.clips_activations = true;
  own.weighted_scales &= is_product && weights.is_scaled();
  own.smoothquant &= is_product && annotation.activations.is_scaled();
  own.awq &= is_product && weights.is_scaled();
  own.gptq &= is_product && !weights.is_f32();
  own.bias_correction &= is_product && !weights.is_f32();
  if (!own.smoothquant) own.smoothquant_alpha.reset();
  if (!own.awq) own.awq_alpha.reset();
  if (!own.gptq) own.damping.reset();
}

std::vector<AlgorithmTrial> algorithms_to_try(const Annotation& annotation) {
  const bool has_few_bits = annotation.weights.element.bits < 8;
  const bool rounds_inputs_coarsely =
      annotation.activations.is_scaled() && annotation.activations.element.bits <= 8;
  if (annotation.weights.element.bits > 8 && !rounds_inputs_coarsely) return {};
  std::vector<std::vector<std::string>> sets = {{"bias_correction"}};
  if (has_few_bits || annotation.has_calibrated_inputs()) sets.push_back({"clip", "bias_correction"});
  if (has_few_bits) {
    sets.push_back({"awq", "weighted_scales", "bias_correction"});
    sets.push_back({"weighted_scales", "gptq", "bias_correction"});
  }
  if (rounds_inputs_coarsely) sets.push_back({"smoothquant", "bias_correction"});
  if (rounds_inputs_coarsely && has_few_bits)
    sets.push_back({"smoothquant", "weighted_scales", "gptq", "bias_correction"});
  if (!has_few_bits) sets.push_back({"gptq", "bias_correction"});

  std::vector<AlgorithmTrial> trials;
  for (const std::vector<std::string>& names : sets) {
    Annotation tried = annotation;
    use_algorithms(tried, Algorithms::named(names));
    if (!tried.algorithms.is_empty() &&
        std::ranges::count(trials, tried.algorithms, &AlgorithmTrial::algorithms) == 0)
      trials.push_back(trial_of(tried));
  }
  constexpr double kUsualRows = 4096;
  std::ranges::stable_sort(trials, {}, [](const AlgorithmTrial& trial) {
    return trial.fixed_work + kUsualRows * trial.work_per_row;
  });
  return trials;
}

}  // namespace bitwright
