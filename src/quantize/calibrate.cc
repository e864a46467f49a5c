#include "quantize/calibrate.h"

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "ops/registry.h"
#include "runtime/engine.h"

namespace bitwright {
namespace {

// Models mask with the lowest finite value or with -1e9 as well as with infinity.
constexpr float kMaskMagnitude = 1e9F;
// Below this, the product of an activation's scale and a weight's could underflow.
constexpr float kLeastMagnitude = 1e-20F;

bool is_finite(Range range) { return std::isfinite(range.low) && std::isfinite(range.high); }

std::vector<RoundingKey> input_keys(const Annotation& annotation) {
  std::vector<RoundingKey> keys;
  if (!annotation.has_calibrated_inputs()) return keys;
  for (const Edge& input : annotation.layer.inputs) keys.push_back(RoundingKey::of_input(annotation, input));
  return keys;
}

std::vector<RoundingKey> all_keys(const Annotation& annotation) {
  std::vector<RoundingKey> keys = input_keys(annotation);
  if (annotation.has_calibrated_outputs()) keys.push_back(RoundingKey::of_output(annotation));
  return keys;
}

// Each tensor is watched in the graphs of the layers that round it.
Graph with_watches(Graph graph, const Annotations& annotations) {
  std::unordered_map<std::string, std::vector<RoundingKey>> keys_by_node;
  for (const Annotation& annotation : annotations.layers) {
    if (annotation.needs_data()) keys_by_node[annotation.layer.nodes[0]] = all_keys(annotation);
  }
  edit_graphs(graph, [&](Editor& editor) {
    std::unordered_set<std::string> watched;
    editor.for_each_node([&](const Node& node) {
      for (const RoundingKey& key : keys_by_node[node_id(node)]) {
        if (watched.insert(key.value).second) editor.add(watch(key.value, key.value));
      }
    });
  });
  return graph;
}

// Empty if the tensor can be quantized.
std::string fault_of(const Observer& observer) {
  if (observer.is_empty()) return "had no float values in any calibration sample";
  const Range range = observer.extremes();
  if (!is_finite(range)) return "holds infinity or NaN";
  if (range.low <= -kMaskMagnitude && range.high < -range.low / 1024) return "holds a mask";
  if (std::max(-range.low, range.high) < kLeastMagnitude) return "was zero in every calibration sample";
  return {};
}

// Keys that must end up with one scaling.
class KeyGroups {
 public:
  RoundingKey leader(RoundingKey key) const {
    for (auto next = joined_.find(key); next != joined_.end(); next = joined_.find(key)) key = next->second;
    return key;
  }
  void join(const RoundingKey& first, const RoundingKey& other) {
    const RoundingKey head = leader(first);
    if (leader(other) != head) joined_.emplace(leader(other), head);
  }

 private:
  std::map<RoundingKey, RoundingKey> joined_;
};

}  // namespace

RoundingKey RoundingKey::of_input(const Annotation& annotation, const Edge& input) {
  return {input.value, annotation.activations.element, annotation.activations.scale_rule,
          annotation.observer};
}

RoundingKey RoundingKey::of_output(const Annotation& annotation) {
  return {annotation.layer.output, annotation.outputs.element, annotation.outputs.scale_rule,
          annotation.observer};
}

struct Calibrator::State {
  Annotations& annotations;
  std::unordered_map<std::string, Observer> observers;
  std::optional<Engine> engine;

  void drop_unusable(Annotation& annotation) const {
    for (const RoundingKey& key : input_keys(annotation)) {
      const std::string fault = fault_of(observers.at(key.value));
      if (!fault.empty())
        annotation.keep_activations_float(text("activations stay float: \"{}\" {}", key.value, fault));
    }
    const std::string fault =
        annotation.has_calibrated_outputs() ? fault_of(observers.at(annotation.layer.output)) : "";
    if (fault.empty()) return;
    annotation.outputs = find_format("f32");
    annotation.reason = "the result stays float: it " + fault;
  }
};

Calibrator::Calibrator(const Graph& graph, Annotations& annotations, ThreadPool& pool)
    : state_(std::make_unique<State>(annotations)) {
  for (const Annotation& annotation : annotations.layers) {
    for (const RoundingKey& key : all_keys(annotation)) {
      Observer& observer = state_->observers.try_emplace(key.value, false).first->second;
      if (key.observer.method != ObserverKind::Method::minmax) observer = Observer(true);
    }
  }
  if (!state_->observers.empty()) state_->engine.emplace(with_watches(graph, annotations), pool);
}

Calibrator::~Calibrator() = default;

void Calibrator::observe(const Batch& batch) {
  const std::optional<std::string> suspicion = check_sample(batch);
  if (!state_->engine) return;
  bool met_infinity = false;
  const Watcher watcher = [&](const std::string& name, const Tensor& value) {
    if (value.dtype() != DType::f32) return;
    Observer& observer = state_->observers.at(name);
    observer.add(value.values<float>());
    met_infinity |= !is_finite(observer.extremes());
  };
  TensorMap outputs;
  with_context(batch.origin, [&] { state_->engine->run(batch.arrays, outputs, &watcher); });
  if (suspicion && met_infinity) throw Error(*suspicion);
}

Scalings Calibrator::finish() {
  state_->engine.reset();
  KeyGroups groups;
  std::map<RoundingKey, Format> formats;
  for (Annotation& annotation : state_->annotations.layers) {
    state_->drop_unusable(annotation);
    const std::vector<RoundingKey> keys = all_keys(annotation);
    for (const RoundingKey& key : keys) {
      formats[key] = {.element = key.element, .scale_rule = key.scale_rule};
      if (annotation.layer.shares_scaling && formats[key] == formats[keys[0]]) groups.join(keys[0], key);
    }
  }
  std::map<RoundingKey, std::vector<RoundingKey>> members;
  for (const auto& [key, format] : formats) members[groups.leader(key)].push_back(key);
  Scalings scalings;
  for (const auto& [leader, keys] : members) {
    Observer together;
    for (const RoundingKey& key : keys) together.merge(state_->observers.at(key.value));
    const Format& format = formats.at(leader);
    const Scaling scaling = choose_scaling(format, together.range(leader.observer, format));
    for (const RoundingKey& key : keys) scalings[key] = scaling;
  }
  return scalings;
}

std::optional<std::string> check_sample(const Batch& batch) {
  std::optional<std::string> suspicion;
  for (const auto& [name, array] : batch.arrays) {
    if (!is_floating(array.dtype())) continue;
    const Tensor floats = array.dtype() == DType::f32
                              ? array
                              : compute("Cast", {array}, {{"to", static_cast<Index>(DType::f32)}});
    const std::span<const float> values = floats.values<float>();
    const auto first = std::ranges::find_if_not(values, [](float x) { return std::isfinite(x); });
    if (first == values.end()) continue;
    const auto nan = std::find_if(first, values.end(), [](float x) { return std::isnan(x); });
    if (nan != values.end())
      fail("{}: \"{}\" holds NaN, at element {}", batch.origin, name, nan - values.begin());
    const std::string message =
        text("{}: \"{}\" holds infinity that is not a mask, at element {}; it would give NaN", batch.origin,
             name, first - values.begin());
    if (std::ranges::max(values) == INFINITY) throw Error(message);
    if (std::ranges::any_of(values, [](float x) { return std::isfinite(x) && x != 0; })) suspicion = message;
  }
  return suspicion;
}

}  // namespace bitwright
