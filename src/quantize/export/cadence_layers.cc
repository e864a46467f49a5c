#include "quantize/export/cadence_layers.h"

#include <algorithm>
#include <cmath>

#include "ops/cadence.h"

namespace bitwright {
namespace {

constexpr double kBeyondInt32 = 0x1p31;
constexpr double kLastExactFloat = 0x1p24;
// ExecuTorch hands its kernel this, whatever the model says.
constexpr float kCadenceEpsilon = 1e-5F;

// What a code less its zero point can be.
struct CentredRange {
  CentredRange(const Format& format, Scaling scaling)
      : low(code_range(format).lowest - scaling.zero_point),
        high(code_range(format).highest - scaling.zero_point) {}

  double magnitude() const { return std::max(-low, high); }

  double low;
  double high;
};

// The greatest magnitude that any input can give a sum, or a part of one.
double worst_weighted_sum(const CadenceLayer& layer, CentredRange input) {
  const Tensor codes = layer.weight->codes.load();
  const std::int32_t zero_point = layer.factor().zero_point;
  const Index rows = layer.weight->scales.size();
  const Index length = codes.size() / rows;
  double worst = 0;
  for (Index row = 0; row < rows; ++row) {
    double positive = 0;
    double negative = 0;
    for (const std::int8_t code : codes.values<std::int8_t>().subspan(row * length, length))
      (code > zero_point ? positive : negative) += code - zero_point;
    const double bias = layer.bias.empty() ? 0 : layer.bias[row];
    worst = std::max({worst, positive * input.high + negative * input.low + std::max(bias, 0.0),
                      -(positive * input.low + negative * input.high + std::min(bias, 0.0))});
  }
  return worst;
}

// A product of activations whose length is free counts as one of this many terms.
constexpr Index kAssumedSumLength = 1024;

double worst_sum(const Annotation& annotation, const CadenceLayer& layer) {
  const CentredRange input(annotation.activations, layer.inputs[0]);
  if (layer.weight != nullptr) return worst_weighted_sum(layer, input);
  return input.magnitude() * CentredRange(annotation.activations, layer.inputs[1]).magnitude() *
         static_cast<double>(annotation.layer.sum_length.value_or(kAssumedSumLength));
}

}  // namespace

CadenceLayer::CadenceLayer(const Annotation& annotation, const Scalings& scalings,
                           const QuantizedWeight* quantized)
    : output(scalings.at(RoundingKey::of_output(annotation))), weight(quantized) {
  for (const Edge& input : annotation.layer.inputs)
    inputs.push_back(scalings.at(RoundingKey::of_input(annotation, input)));
  const auto is_usable = [](const Calibrated& each) { return std::isnormal(each.scale); };
  if (!is_usable(output) || !std::ranges::all_of(inputs, is_usable)) {
    fault = "its values span more than float32 can hold";
    return;
  }
  if (!annotation.layer.bias) return;
  const float scale = inputs[0].scale * factor().scale;
  const Tensor terms = annotation.layer.bias->constant.load();
  for (const float term : terms.values<float>()) {
    const float code = std::nearbyint(term * (1 / scale));
    if (!(code >= -kBeyondInt32 && code < kBeyondInt32)) {
      fault = text("its bias of {:g} would overflow int32 at a scale of {:g}, and ExecuTorch would clip it",
                   term, scale);
      return;
    }
    bias.push_back(static_cast<std::int32_t>(code));
  }
}

Scaling CadenceLayer::factor() const {
  if (weight == nullptr) return inputs.size() > 1 ? Scaling(inputs[1]) : Scaling{};
  return {weight->scales.load().values<float>()[0], weight->zero_points.load().values<std::int8_t>()[0]};
}

void mark_cadence_layer(Node& first, const CadenceLayer& layer) {
  add_cadence_mark(first);
  if (first.is("LayerNormalization")) first.attributes.insert_or_assign("epsilon", kCadenceEpsilon);
  if (!first.is("Gemm") && !first.is("MatMul") && !first.is("Relu")) return;
  const float ratio = requantizing_ratio(layer.inputs[0].scale, layer.factor().scale, layer.output.scale);
  if (!std::isfinite(ratio)) return;
  const MultiplierAndShift split = split_ratio(ratio);
  first.metadata["bitwright.multiplier"] = std::to_string(split.multiplier);
  first.metadata["bitwright.shift"] = std::to_string(split.shift);
}

void CadenceWarnings::check(const Annotation& annotation, const Node& first, const CadenceLayer& layer) {
  if (first.is("Conv") || first.is("Gemm") || first.is("MatMul")) {
    check_sums(annotation, first.is("Conv"), layer);
    multiplies_signed_bytes_ |= annotation.activations.element == DType::i8;
  }
  if (first.is("LayerNormalization") && first.get<float>("epsilon", kCadenceEpsilon) != kCadenceEpsilon) {
    add(annotation, text("epsilon is now {:g} and not {:g}, as Cadence's quantizer fixes it", kCadenceEpsilon,
                         first.get<float>("epsilon", 0)));
  }
  const bool has_relu = first.is("Conv") && annotation.layer.nodes.size() > 1;
  if (has_relu && layer.output.zero_point != code_range(annotation.outputs).lowest) {
    add(annotation,
        "the result's codes also cover negative values, so Cadence's fused kernel, which has no clamp, would "
        "lose the ReLU; the file keeps it");
  }
}

// A result is its sum times the operands' scales, so calibration has seen how large the sums get.
void CadenceWarnings::check_sums(const Annotation& annotation, bool sums_in_float,
                                 const CadenceLayer& layer) {
  const double limit = sums_in_float ? kLastExactFloat : kBeyondInt32;
  const double seen = std::max(-layer.output.seen.low, layer.output.seen.high) /
                      (static_cast<double>(layer.inputs[0].scale) * layer.factor().scale);
  if (seen < limit && worst_sum(annotation, layer) < limit) return;
  const char* const certain = sums_in_float ? "loses bits of its float32 sums" : "overflows its int32 sums";
  const char* const possible = sums_in_float ? "lose bits of its float32 sums" : "overflow its int32 sums";
  add(annotation, seen >= limit
                      ? text("Cadence's kernel {} on the calibration samples; bitwright's are exact", certain)
                      : text("Cadence's kernel could {} on some inputs; bitwright's are exact", possible));
}

void CadenceWarnings::add(const Annotation& annotation, const std::string& trouble) {
  layers_[trouble].push_back(text("\"{}\"", annotation.layer.name));
}

std::vector<std::string> CadenceWarnings::list() const {
  std::vector<std::string> warnings;
  for (const auto& [trouble, names] : layers_)
    warnings.push_back(text("{} {}: {}", names.size() > 1 ? "layers" : "layer", join(names), trouble));
  if (multiplies_signed_bytes_) {
    warnings.emplace_back(
        "the file keeps Cadence's signed types, whose products can saturate in ONNX Runtime on an x86 CPU "
        "without VNNI");
  }
  return warnings;
}

}  // namespace bitwright
