#include "quantize/plan/setting_checks.h"

#include <algorithm>

#include "base/dtype.h"
#include "ops/rounding.h"

namespace bitwright {
namespace {

// Up to this many products of full-scale codes fit in int32 beside a bias of 2^30.
constexpr Index kLongestSum = 32768;
// Tables with shorter rows hold coordinates and the like, and their scales would take most of the saving.
constexpr Index kShortestTableRow = 8;
// Shorter sums are outer products and changes of coordinates, as in rotary position tables. They save
// nothing.
constexpr Index kShortestSum = 4;

bool is_calibrated_format(const Format& format) {
  return is_plain_integer(format) && format.per == Grouping::tensor;
}

std::optional<SettingProblem> find_arithmetic_problem(const Rule& rule) {
  if (!needs_call(rule.arithmetic)) return std::nullopt;
  const auto is_attention = [](const LayerPattern* pattern) { return pattern->name == "attention"; };
  if (rule.arithmetic.narrow && !std::ranges::all_of(rule.patterns, is_attention))
    return SettingProblem{"arithmetic", R"(only attention can be narrow: write pattern = "attention")"};
  const auto takes_it = [&](const LayerPattern* pattern) {
    return rule.arithmetic.split ? pattern->name == "linear" : pattern->has_run_time_scales;
  };
  if (std::ranges::none_of(rule.patterns, takes_it)) {
    return SettingProblem{"arithmetic", rule.arithmetic.split
                                            ? "only linear layers can be split"
                                            : "a device sums only linear layers, convolutions and attention"};
  }
  if (rule.arithmetic.split && !(rule.weights.is_f32() && rule.activations.is_f32())) {
    return SettingProblem{rule.weights.is_f32() ? "activations" : "weights",
                          "a split layer rounds its own operands, so they must be f32"};
  }
  try {
    check_narrow_format(rule.arithmetic, rule.activations);
    check_engine_formats(rule.arithmetic, rule.weights, rule.activations,
                         rule.bias.value_or(find_format("f32")), rule.outputs);
  } catch (const Error& error) {
    return SettingProblem{"arithmetic", error.what()};
  }
  return std::nullopt;
}

// Those files hold standard operators alone.
std::optional<SettingProblem> find_problem_beside_calibration(const Rule& rule) {
  if (!is_calibrated_format(rule.activations)) return std::nullopt;
  if (is_rounded_at_run_time(rule.outputs))
    return SettingProblem{"outputs", "beside calibrated activations, outputs must be calibrated or f32"};
  if (rule.bias && !rule.bias->is_f32() && !is_plain_integer(*rule.bias))
    return SettingProblem{"bias", "beside calibrated activations, a bias must be a plain integer or f32"};
  return std::nullopt;
}

void drop_arithmetic_without_call(Annotation& annotation) {
  const Layer& layer = annotation.layer;
  const bool has_call =
      layer.kernel == Layer::Kernel::linear ||
      (!annotation.arithmetic.split && (layer.kernel == Layer::Kernel::conv || layer.attention));
  if (!needs_call(annotation.arithmetic) || has_call) return;
  annotation.arithmetic = {};
  annotation.reason = "it is summed in float32: its arithmetic does not take this form of the layer";
}

void drop_activations_without_kernel(Annotation& annotation) {
  const Layer& layer = annotation.layer;
  const Format& activations = annotation.activations;
  if (activations.is_f32()) return;
  const Index row_length = layer.weights[0].layout.row_length();
  const bool sums_in_int32 = is_plain_integer(annotation.weights) && is_plain_integer(activations) &&
                             (activations.element.bits == 8 || annotation.has_calibrated_inputs());
  if (layer.kernel != Layer::Kernel::none) {
    if (!sums_in_int32 || row_length <= kLongestSum) return;
    annotation.keep_activations_float(
        text("activations stay float: sums of {} products could overflow", row_length));
  } else if (annotation.pattern == "linear" || (sums_in_int32 && annotation.has_run_time_scales())) {
    annotation.keep_activations_float(text("activations stay float: no {}kernel takes this form of the layer",
                                           sums_in_int32 ? "integer " : ""));
  }
}

}  // namespace

bool is_plain_integer(const Format& format) {
  const Element& element = format.element;
  return element.is_integer() && (element.bits == 8 || element.bits == 16) && !format.has_blocks() &&
         format.scale_fit != ScaleFit::signed_peak && format.rounding == CodeRounding::nearest &&
         !format.hadamard;
}

bool is_rounded_at_run_time(const Format& format) {
  return !format.is_f32() && !is_calibrated_format(format);
}

bool needs_call(const Arithmetic& arithmetic) {
  return arithmetic.split || arithmetic.narrow || arithmetic.is_tenstorrent();
}

void use_device_packer(const Arithmetic& arithmetic, Format& outputs) {
  const bool has_packer = outputs == find_format("bf16") || outputs.scale_type == ScaleType::shared_exponent;
  if (!arithmetic.is_tenstorrent() || !has_packer) return;
  outputs.packer = outputs.element.bits == 2 ? Packer::dev32_precise : Packer::dev32;
}

std::optional<SettingProblem> find_setting_problem(const Rule& rule) {
  for (const auto& [key, format] :
       {std::pair{"activations", &rule.activations}, {"outputs", &rule.outputs}}) {
    const std::string refusal = is_rounded_at_run_time(*format) ? run_time_refusal(*format) : "";
    if (!refusal.empty()) return SettingProblem{key, text("{} in {}: {}", key, format->name, refusal)};
  }
  if (rule.bias && !rule.bias->is_f32() && rule.weights.is_f32() && !needs_call(rule.arithmetic))
    return SettingProblem{"bias", R"(a bias is rounded only with its layer's weights; set "weights")"};
  const std::optional<SettingProblem> problem = find_problem_beside_calibration(rule);
  return problem ? problem : find_arithmetic_problem(rule);
}

void drop_what_cannot_be_honoured(Annotation& annotation) {
  drop_arithmetic_without_call(annotation);
  const Layer& layer = annotation.layer;
  const bool rounds_operands = !annotation.weights.is_f32() || is_rounded_at_run_time(annotation.activations);
  const bool has_arithmetic = needs_call(annotation.arithmetic);
  if (layer.weights.empty() ||
      !(rounds_operands || has_arithmetic || is_rounded_at_run_time(annotation.outputs))) {
    return;
  }
  for (const Weight& weight : layer.weights) {
    if (weight.constant.dtype() != DType::f32)
      return annotation.keep_float(text("its weights are {}", dtype_name(weight.constant.dtype())));
  }
  if (annotation.arithmetic.device == Arithmetic::Device::cadence) return;  // which makes no exceptions
  const Index row_length = layer.weights[0].layout.row_length();
  const bool is_short = (annotation.pattern == "embedding" && row_length < kShortestTableRow) ||
                        (annotation.pattern == "linear" && row_length < kShortestSum);
  if (is_short && rounds_operands && !has_arithmetic) {
    return annotation.keep_float(annotation.weights.is_scaled()
                                     ? "its rows are too short to gain from a scale each"
                                     : "its rows are so short that they are coordinates");
  }
  drop_activations_without_kernel(annotation);
}

}  // namespace bitwright
