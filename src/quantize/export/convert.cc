#include "quantize/export/convert.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/dtype.h"
#include "ops/cadence.h"
#include "ops/constant_parts.h"
#include "quantize/export/cadence_layers.h"
#include "quantize/export/calls.h"
#include "quantize/export/layer_edits.h"
#include "quantize/export/signed_codes.h"
#include "quantize/plan/cadence_patterns.h"

namespace bitwright {
namespace {

// A bias takes at most half of int32, which leaves the other half for the sum of products.
constexpr double kLargestBiasCode = 0x1p30;
constexpr double kLeastBiasScale = 0x1p-120;

struct Job {
  const Annotation* annotation;
  std::vector<const QuantizedWeight*> weights;    // none if `Calls` has the layer
  const QuantizedWeight* rounded_bias = nullptr;  // if the bias has an 8-bit format
  std::optional<CadenceLayer> cadence;            // for one of Cadence's integer operators
};

// Cadence's files are Q/DQ throughout, even where the activations are float.
bool goes_to_calls(const Annotation& annotation) {
  return !is_cadence(annotation.arithmetic) && Calls::takes(annotation);
}

Constant code_scalar(DType type, std::int32_t code) {
  return dispatch(IntegerTypes{}, type,
                  [&]<class Code>(Code) { return Constant::scalar(static_cast<Code>(code)); });
}

Constant first_element(const Constant& vector) {
  const Tensor all = vector.load();
  return Tensor::copy_of(all.dtype(), {}, {all.bytes(), byte_size(all.dtype(), 1)});
}

bool has_int32_bias(const Job& job) { return job.annotation->layer.bias && !job.annotation->bias; }

// Decides each layer's codes before any graph is edited, since layers in different graphs may share them.
class Jobs {
 public:
  Jobs(const Scalings& scalings, std::vector<std::string>& warnings)
      : scalings_(scalings), warnings_(warnings) {}

  void add(Annotation& annotation) {
    Job job{&annotation};
    if (goes_to_calls(annotation)) {
      calls_.add(annotation);
    } else if (annotation.weights.is_scaled() && !quantize_weights(job)) {
      annotation.keep_float("its weights or its bias hold NaN, infinity or a mask");
    }
    if (is_cadence(annotation.arithmetic) && annotation.has_calibrated_inputs()) add_cadence(annotation, job);
    if (annotation.is_float()) return;
    if (annotation.has_calibrated_outputs()) rounded_outputs_.insert(RoundingKey::of_output(annotation));
    for (std::size_t i = 0; i < job.weights.size(); ++i) {
      if (annotation.layer.weights[i].layout.outer == 1) read_as_rows_.insert(job.weights[i]);
    }
    by_first_node_.emplace(annotation.layer.nodes[0], std::move(job));
  }

  const Job* find(const Node& node) const {
    const auto found = by_first_node_.find(node_id(node));
    return found == by_first_node_.end() ? nullptr : &found->second;
  }
  const Calls& calls() const { return calls_; }
  Scaling scaling(const RoundingKey& key) const { return scalings_.at(key); }
  float input_scale(const Annotation& annotation) const {
    return scaling(RoundingKey::of_input(annotation, annotation.layer.inputs[0])).scale;
  }
  bool is_rounded_at_source(const RoundingKey& key) const { return rounded_outputs_.contains(key); }
  bool is_rounded_for_cadence(const RoundingKey& key) const { return cadence_keys_.contains(key); }

  /// The codes as [row length, rows], or null if they are stored the other way for another layer's sake.
  const Constant* columns(const QuantizedWeight& weight) {
    if (read_as_rows_.contains(&weight) || calls_.reads(weight)) return nullptr;
    return &columns_.try_emplace(&weight, transposed_matrix(weight.codes)).first->second;
  }

 private:
  void add_cadence(Annotation& annotation, Job& job) {
    const CadenceLayer& layer =
        job.cadence.emplace(annotation, scalings_, job.weights.empty() ? nullptr : job.weights[0]);
    if (!layer.fault.empty()) {
      warnings_.push_back(text("layer \"{}\" stays float: {}", annotation.layer.name, layer.fault));
      return annotation.keep_float(layer.fault);
    }
    for (const Edge& input : annotation.layer.inputs)
      cadence_keys_.insert(RoundingKey::of_input(annotation, input));
    cadence_keys_.insert(RoundingKey::of_output(annotation));
  }

  bool quantize_weights(Job& job) {
    const Annotation& annotation = *job.annotation;
    const Layer& layer = annotation.layer;
    std::vector<double> least_scales;
    if (has_int32_bias(job) && !is_cadence(annotation.arithmetic)) {
      const Tensor bias = layer.bias->constant.load();
      for (const float term : bias.values<float>()) {
        least_scales.push_back(std::max(std::abs(term) / kLargestBiasCode, kLeastBiasScale) /
                               input_scale(annotation));
        if (!std::isfinite(static_cast<float>(least_scales.back()))) return false;
      }
    }
    for (const Weight& weight : layer.weights)
      job.weights.push_back(store_.quantize(weight, annotation.weights, least_scales));
    if (layer.bias && annotation.bias && annotation.bias->is_scaled()) {
      job.rounded_bias = store_.quantize(*layer.bias, *annotation.bias);
      if (job.rounded_bias == nullptr) return false;
    }
    return std::ranges::count(job.weights, nullptr) == 0;
  }

  const Scalings& scalings_;
  std::vector<std::string>& warnings_;
  WeightStore store_;
  Calls calls_{store_};
  std::unordered_map<std::string, Job> by_first_node_;
  std::set<RoundingKey> rounded_outputs_;
  std::set<RoundingKey> cadence_keys_;
  std::set<const QuantizedWeight*> read_as_rows_;
  std::map<const QuantizedWeight*, Constant> columns_;
};

// Edits one graph.
class Converter {
 public:
  Converter(Editor& editor, Jobs& jobs) : editor_(editor), jobs_(jobs) {}

  void convert(const Job& job) {
    const Annotation& annotation = *job.annotation;
    if (annotation.has_calibrated_inputs()) {
      for (const Edge& input : annotation.layer.inputs)
        round_input(input, RoundingKey::of_input(annotation, input));
    }
    if (goes_to_calls(annotation)) {
      jobs_.calls().convert(editor_, annotation);
    } else if (annotation.weights.is_scaled()) {
      convert_weights(job);
    }
    if (annotation.has_calibrated_outputs()) round_output(RoundingKey::of_output(annotation));
  }

 private:
  // Defines `result` as `source`, quantized and dequantized. A constant is stored as its codes.
  void add_rounding(const RoundingKey& key, const std::string& source, const std::string& result) {
    const Scaling scaling = jobs_.scaling(key);
    const std::string scale = editor_.add_constant(key.value + "_scale", Constant::scalar(scaling.scale));
    const std::string zero_point =
        editor_.add_constant(key.value + "_zero_point", code_scalar(key.format.element, scaling.zero_point));
    std::string codes = key.value + "_codes";
    if (const Constant* const constant = editor_.constant(source)) {
      const auto make_codes = [format = key.format, values = *constant, scaling] {
        return encode(format, values.load(), std::span(&scaling, 1));
      };
      codes = editor_.add_constant(codes, {{key.format.element, constant->shape()}, make_codes});
    } else {
      codes = editor_.fresh_name(codes);
      Node quantize{"QuantizeLinear", {source, scale, zero_point}, {codes}};
      if (jobs_.is_rounded_for_cadence(key)) add_cadence_mark(quantize);
      editor_.add(std::move(quantize));
    }
    editor_.add({"DequantizeLinear", {codes, scale, zero_point}, {result}});
  }

  void round_input(const Edge& input, const RoundingKey& key) {
    if (jobs_.is_rounded_at_source(key)) return;
    std::string& rounded = rounded_inputs_[key];
    if (rounded.empty()) {
      rounded = editor_.fresh_name(key.value + "_rounded");
      add_rounding(key, key.value, rounded);
    }
    connect_edge(editor_, input, rounded);
  }

  void round_output(const RoundingKey& key) {
    add_rounding(key, rename_exact_result(editor_, key.value), key.value);
  }

  void convert_weights(const Job& job) {
    const Annotation& annotation = *job.annotation;
    const Layer& layer = annotation.layer;
    if (job.rounded_bias != nullptr) dequantize_weight(*layer.bias, *job.rounded_bias, Grouping::tensor);
    for (std::size_t i = 0; i < job.weights.size(); ++i)
      dequantize_weight(layer.weights[i], *job.weights[i], annotation.weights.per);
    if (has_int32_bias(job)) dequantize_bias(job);
  }

  // `parts` are the scales and any zero points: scalars, or vectors along `axis`.
  void dequantize(const Edge& edge, const std::string& codes, const std::vector<Constant>& parts,
                  Index axis) {
    std::vector<std::string> inputs = {codes, editor_.add_constant(edge.value + "_scale", parts[0])};
    if (parts.size() > 1) inputs.push_back(editor_.add_constant(edge.value + "_zero_point", parts[1]));
    std::map<std::string, Attribute> attributes;
    if (!parts[0].shape().empty()) attributes["axis"] = axis;
    connect_edge(editor_, edge, editor_.add(edge.value + "_decoded", "DequantizeLinear", inputs, attributes));
  }

  void dequantize_weight(const Weight& weight, const QuantizedWeight& quantized, Grouping per) {
    const Node& node = *editor_.producer(weight.edge.node);
    const bool has_columns = !node.is("Conv") && node.get<Index>("transB", 0) == 0;
    const Constant* const columns = weight.layout.outer > 1 ? jobs_.columns(quantized) : nullptr;
    std::string codes =
        editor_.add_constant(weight.edge.value + "_codes", columns != nullptr ? *columns : quantized.codes);
    if (weight.layout.outer > 1 && columns == nullptr) {
      codes = editor_.add(codes + "_transposed", "Transpose", {codes}, {{"perm", Shape{1, 0}}});
    }
    std::vector<Constant> parts = {quantized.scales, quantized.zero_points};
    if (per == Grouping::tensor) std::ranges::transform(parts, parts.begin(), first_element);
    dequantize(weight.edge, codes, parts, has_columns ? 1 : 0);
  }

  // Its scale is the product of the input's and the weight's, so that it adds to the integer sums.
  void dequantize_bias(const Job& job) {
    const Weight& bias = *job.annotation->layer.bias;
    const Tensor weight_scales = job.weights[0]->scales.load();
    std::vector<float> scales;
    for (const float scale : weight_scales.values<float>())
      scales.push_back(jobs_.input_scale(*job.annotation) * scale);
    const Shape shape = {std::ssize(scales)};
    const std::vector<std::int32_t> codes = job.cadence ? job.cadence->bias : bias_codes(bias, scales);
    std::vector<Constant> parts = {Tensor::from(shape, scales)};
    if (job.annotation->weights.per == Grouping::tensor)
      parts = {Constant::scalar(scales[0]), Constant::scalar<std::int32_t>(0)};
    dequantize(bias.edge, editor_.add_constant(bias.edge.value + "_codes", Tensor::from(shape, codes)), parts,
               0);
  }

  static std::vector<std::int32_t> bias_codes(const Weight& bias, const std::vector<float>& scales) {
    const Tensor terms = bias.constant.load();
    std::vector<std::int32_t> codes(scales.size());
    std::ranges::transform(terms.values<float>(), scales, codes.begin(), [](double term, double scale) {
      return static_cast<std::int32_t>(std::nearbyint(term / scale));
    });
    return codes;
  }

  Editor& editor_;
  Jobs& jobs_;
  std::map<RoundingKey, std::string> rounded_inputs_;
};

void mark_cadence_layers(Graph& graph, const Jobs& jobs, CadenceWarnings& warnings) {
  for (Node& node : graph.nodes) {
    edit_subgraphs(node, [&](Graph& subgraph) { mark_cadence_layers(subgraph, jobs, warnings); });
    const Job* const job = jobs.find(node);
    if (job == nullptr || !job->cadence) continue;
    warnings.check(*job->annotation, node, *job->cadence);
    mark_cadence_layer(node, *job->cadence);
  }
}

}  // namespace

void convert(Graph& graph, Annotations& annotations, const Scalings& scalings, const Progress& progress) {
  Jobs jobs(scalings, annotations.warnings);
  Index done = 0;
  for (Annotation& annotation : annotations.layers) {
    with_context(text("layer \"{}\"", annotation.layer.name), [&] { jobs.add(annotation); });
    if (progress) progress("quantizing", ++done, std::ssize(annotations.layers));
  }
  CadenceWarnings warnings;
  mark_cadence_layers(graph, jobs, warnings);
  std::ranges::copy(warnings.list(), std::back_inserter(annotations.warnings));
  edit_graphs(graph, [&](Editor& editor) {
    Converter converter(editor, jobs);
    editor.for_each_node([&](const Node& node) {
      if (const Job* const job = jobs.find(node)) converter.convert(*job);
    });
  });
  const auto is_signed = [](const auto& entry) { return entry.first.format.element == DType::i8; };
  if (std::ranges::any_of(scalings, is_signed)) guard_signed_codes(graph);
}

}  // namespace bitwright
