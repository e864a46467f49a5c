#include "quantize/convert.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/dtype.h"
#include "quantize/calls.h"

namespace bitwright {
namespace {

// A bias takes at most half of int32, which leaves the other half for the sum of products.
constexpr double kLargestBiasCode = 0x1p30;
constexpr double kLeastBiasScale = 0x1p-120;

struct Job {
  const Annotation* annotation;
  std::vector<const QuantizedWeight*> weights;    // none if `Calls` has the layer
  const QuantizedWeight* rounded_bias = nullptr;  // if the bias has an 8-bit format
};

bool has_int32_bias(const Job& job) { return job.annotation->layer.bias && !job.annotation->bias; }

// Decides each layer's codes before any graph is edited, since layers in different graphs may share them.
class Jobs {
 public:
  explicit Jobs(const Scalings& scalings) : scalings_(scalings) {}

  void add(Annotation& annotation) {
    Job job{&annotation};
    if (Calls::takes(annotation)) {
      calls_.add(annotation);
    } else if (annotation.weights.is_scaled() && !quantize_weights(job)) {
      annotation.keep_float("its weights or its bias hold NaN, infinity or a mask");
    }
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

  /// The codes as [row length, rows], or null if they are stored the other way for another layer's sake.
  const Constant* columns(const QuantizedWeight& weight) {
    if (read_as_rows_.contains(&weight) || calls_.reads(weight)) return nullptr;
    return &columns_.try_emplace(&weight, transposed(weight.codes)).first->second;
  }

 private:
  bool quantize_weights(Job& job) {
    const Annotation& annotation = *job.annotation;
    const Layer& layer = annotation.layer;
    std::vector<double> least_scales;
    if (has_int32_bias(job)) {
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
  WeightStore store_;
  Calls calls_{store_};
  std::unordered_map<std::string, Job> by_first_node_;
  std::set<RoundingKey> rounded_outputs_;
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
    if (Calls::takes(annotation)) {
      jobs_.calls().convert(editor_, annotation);
    } else if (annotation.weights.is_scaled()) {
      convert_weights(job);
    }
    if (annotation.has_calibrated_outputs()) round_output(RoundingKey::of_output(annotation));
  }

 private:
  void connect(const Edge& edge, const std::string& value) {
    editor_.set_input(*editor_.producer(edge.node), edge.input, value);
  }

  // Defines `result` as `source`, quantized and dequantized.
  void add_rounding(const RoundingKey& key, const std::string& source, const std::string& result) {
    const Scaling scaling = jobs_.scaling(key);
    const Constant zero = dispatch(IntegerTypes{}, key.element, [&]<class Code>(Code) {
      return Constant::scalar(static_cast<Code>(scaling.zero_point));
    });
    const std::string scale = editor_.add_constant(key.value + "_scale", Constant::scalar(scaling.scale));
    const std::string zero_point = editor_.add_constant(key.value + "_zero_point", zero);
    const std::string codes =
        editor_.add(key.value + "_codes", "QuantizeLinear", {source, scale, zero_point});
    editor_.add({"DequantizeLinear", {codes, scale, zero_point}, {result}});
  }

  void round_input(const Edge& input, const RoundingKey& key) {
    if (jobs_.is_rounded_at_source(key)) return;
    std::string& rounded = rounded_inputs_[key];
    if (rounded.empty()) {
      rounded = editor_.fresh_name(key.value + "_rounded");
      add_rounding(key, key.value, rounded);
    }
    connect(input, rounded);
  }

  // The rounded result takes over the name, so that every reader gets it.
  void round_output(const RoundingKey& key) {
    const Node& producer = *editor_.producer(key.value);
    Node renamed = producer;
    const std::string exact = editor_.fresh_name(key.value + "_exact");
    std::ranges::replace(renamed.outputs, key.value, exact);
    editor_.replace(producer, std::move(renamed));
    add_rounding(key, exact, key.value);
  }

  void convert_weights(const Job& job) {
    const Layer& layer = job.annotation->layer;
    if (job.rounded_bias != nullptr)
      connect(layer.bias->edge, decode_weight(editor_, *layer.bias, *job.rounded_bias));
    dequantize_weight(job);
  }

  void dequantize_weight(const Job& job) {
    const Weight& weight = job.annotation->layer.weights[0];
    const QuantizedWeight& quantized = *job.weights[0];
    const std::string& name = weight.edge.value;
    const Node& node = *editor_.producer(weight.edge.node);
    const bool has_columns = !node.is("Conv") && node.get<Index>("transB", 0) == 0;
    const Constant* const columns = weight.layout.outer > 1 ? jobs_.columns(quantized) : nullptr;
    std::string codes =
        editor_.add_constant(name + "_codes", columns != nullptr ? *columns : quantized.codes);
    if (weight.layout.outer > 1 && columns == nullptr) {
      codes = editor_.add(codes + "_transposed", "Transpose", {codes}, {{"perm", Shape{1, 0}}});
    }
    const std::string scales = editor_.add_constant(name + "_scale", quantized.scales);
    const std::string zero_points = editor_.add_constant(name + "_zero_point", quantized.zero_points);
    connect(weight.edge, editor_.add(name + "_decoded", "DequantizeLinear", {codes, scales, zero_points},
                                     {{"axis", Index{has_columns ? 1 : 0}}}));
    if (has_int32_bias(job)) dequantize_bias(*job.annotation, quantized.scales.load());
  }

  // Its scale is the product of the input's and the weight's, so that it adds to the integer sums.
  void dequantize_bias(const Annotation& annotation, const Tensor& weight_scales) {
    const Weight& bias = *annotation.layer.bias;
    const Tensor terms = bias.constant.load();
    std::vector<float> scales;
    std::vector<std::int32_t> codes;
    for (Index i = 0; i < terms.size(); ++i) {
      scales.push_back(jobs_.input_scale(annotation) * weight_scales.values<float>()[i]);
      codes.push_back(static_cast<std::int32_t>(
          std::nearbyint(static_cast<double>(terms.values<float>()[i]) / scales.back())));
    }
    const std::string& name = bias.edge.value;
    const std::vector<std::string> inputs = {
        editor_.add_constant(name + "_codes", Tensor::from({terms.size()}, codes)),
        editor_.add_constant(name + "_scale", Tensor::from({terms.size()}, scales))};
    connect(bias.edge, editor_.add(name + "_decoded", "DequantizeLinear", inputs, {{"axis", Index{0}}}));
  }

  Editor& editor_;
  Jobs& jobs_;
  std::map<RoundingKey, std::string> rounded_inputs_;
};

}  // namespace

void convert(Graph& graph, Annotations& annotations, const Scalings& scalings, const Progress& progress) {
  Jobs jobs(scalings);
  Index done = 0;
  for (Annotation& annotation : annotations.layers) {
    with_context(text("layer \"{}\"", annotation.layer.name), [&] { jobs.add(annotation); });
    if (progress) progress("quantizing", ++done, std::ssize(annotations.layers));
  }
  edit_graphs(graph, [&](Editor& editor) {
    Converter converter(editor, jobs);
    editor.for_each_node([&](const Node& node) {
      if (const Job* const job = jobs.find(node)) converter.convert(*job);
    });
  });
}

}  // namespace bitwright
