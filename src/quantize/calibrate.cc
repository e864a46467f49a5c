#include "quantize/calibrate.h"

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "ops/registry.h"
#include "quantize/cadence_patterns.h"
#include "quantize/histogram.h"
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

bool holds_mask(Range range) { return range.low <= -kMaskMagnitude && range.high < -range.low / 1024; }

// Empty if the tensor can be quantized.
std::string fault_of(const Observer& observer) {
  if (observer.is_empty()) return "had no float values in any calibration sample";
  const Range range = observer.extremes();
  if (!is_finite(range)) return "holds infinity or NaN";
  if (holds_mask(range)) return "holds a mask";
  if (std::max(-range.low, range.high) < kLeastMagnitude) return "was zero in every calibration sample";
  return {};
}

// The keys, in groups that must end up with one scaling.
std::vector<std::vector<RoundingKey>> key_groups(const Annotations& annotations) {
  std::map<RoundingKey, RoundingKey> parents;
  const auto leader = [&](RoundingKey key) {
    while (parents.try_emplace(key, key).first->second != key) key = parents.at(key);
    return key;
  };
  for (const Annotation& annotation : annotations.layers) {
    const std::vector<RoundingKey> keys = all_keys(annotation);
    for (const RoundingKey& key : keys) {
      const RoundingKey own = leader(key);
      if (annotation.layer.shares_scaling && key.has_settings_of(keys[0])) parents.at(own) = leader(keys[0]);
    }
  }
  std::map<RoundingKey, std::vector<RoundingKey>> members;
  for (const auto& [key, parent] : parents) members[leader(key)].push_back(key);
  std::vector<std::vector<RoundingKey>> groups;
  for (auto& [key, group] : members) groups.push_back(std::move(group));
  return groups;
}

// Torchao's observers, one for each group of keys. One that several tensors share must see them in the order
// in which the graph defines them, whatever order the runtime chooses, so those wait for the end of the run.
class Histograms {
 public:
  Histograms(const Graph& graph, const Annotations& annotations) {
    for (const std::vector<RoundingKey>& group : key_groups(annotations)) {
      if (group[0].observer.method != ObserverKind::Method::histogram) continue;
      HistogramObserver& observer = observers_.emplace_back();
      for (const RoundingKey& key : group) {
        by_key_.emplace(key, &observer);
        by_value_[key.value].push_back(&observer);
        if (group.size() > 1) shared_positions_.emplace(key.value, 0);
      }
    }
    number_shared_values(graph);
  }

  bool is_empty() const { return observers_.empty(); }
  /// Null for a key with another observer.
  const HistogramObserver* find(const RoundingKey& key) const {
    const auto found = by_key_.find(key);
    return found != by_key_.end() ? found->second : nullptr;
  }

  void add(const std::string& name, const Tensor& value) {
    const auto shared = shared_positions_.find(name);
    if (shared == shared_positions_.end()) return feed(name, value);
    waiting_.emplace(shared->second, std::pair(name, value.clone()));
  }

  void end_run() {
    for (const auto& [position, named] : std::exchange(waiting_, {})) feed(named.first, named.second);
  }

 private:
  void number_shared_values(const Graph& graph) {
    Index position = 0;
    const auto number = [&](const std::string& value) {
      const auto found = shared_positions_.find(value);
      if (found != shared_positions_.end()) found->second = ++position;
    };
    for_each_graph(graph, [&](const Graph& each) {
      for (const auto& [name, constant] : each.constants) number(name);
      for (const ValueInfo& input : each.inputs) number(input.name);
      for (const Node& node : each.nodes) std::ranges::for_each(node.outputs, number);
    });
  }

  void feed(const std::string& name, const Tensor& value) {
    for (HistogramObserver* observer : by_value_[name]) observer->add(value.values<float>());
  }

  std::deque<HistogramObserver> observers_;
  std::map<RoundingKey, HistogramObserver*> by_key_;
  std::unordered_map<std::string, std::vector<HistogramObserver*>> by_value_;
  std::unordered_map<std::string, Index> shared_positions_;
  std::multimap<Index, std::pair<std::string, Tensor>> waiting_;
};

}  // namespace

RoundingKey RoundingKey::of_input(const Annotation& annotation, const Edge& input) {
  return {input.value, annotation.activations, annotation.observer};
}

RoundingKey RoundingKey::of_output(const Annotation& annotation) {
  return {annotation.layer.output, annotation.outputs, annotation.observer};
}

struct Calibrator::State {
  State(const Graph& graph, Annotations& all) : annotations(all), histograms(graph, all) {}

  Annotations& annotations;
  Histograms histograms;
  std::unordered_map<std::string, Observer> observers;
  std::unordered_set<std::string> not_float;  // values whose type showed only when the model ran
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

  // Cadence's quantizers round whatever they match, so only what leaves no scale at all stays float.
  void drop_unusable_for_cadence(Annotation& annotation) const {
    std::string trouble;
    for (const RoundingKey& key : all_keys(annotation)) {
      if (not_float.contains(key.value))
        return annotation.keep_float(text("\"{}\" is not float32", key.value));
      const Observer& observer = observers.at(key.value);
      const Range range = observer.extremes();
      const bool drops_infinity = histograms.find(key) != nullptr;
      if (std::isnan(range.low) || std::isnan(range.high) || (!is_finite(range) && !drops_infinity))
        return annotation.keep_float(text("\"{}\" holds infinity or NaN", key.value));
      if (!trouble.empty()) continue;
      if (observer.is_empty()) {
        trouble = text("\"{}\" never had a value in calibration, which alone gives a scale of 1", key.value);
      } else if (holds_mask(range) || !is_finite(range)) {
        trouble = text("\"{}\" holds a mask or infinity, which is rounded like any other value", key.value);
      }
    }
    if (!trouble.empty())
      annotations.warnings.push_back(text("layer \"{}\": {}", annotation.layer.name, trouble));
  }

  // With nothing observed, the scale is 1 and the zero point 0.
  Scaling scaling_of(const std::vector<RoundingKey>& group) const {
    const Format& format = group[0].format;
    if (const HistogramObserver* const histogram = histograms.find(group[0]))
      return histogram->is_empty() ? Scaling{}
                                   : choose_scaling(format, histogram->range(format.element.bits));
    Observer together;
    for (const RoundingKey& key : group) together.merge(observers.at(key.value));
    return together.is_empty() ? Scaling{}
                               : choose_scaling(format, together.range(group[0].observer, format));
  }
};

Calibrator::Calibrator(const Graph& graph, Annotations& annotations, ThreadPool& pool)
    : state_(std::make_unique<State>(graph, annotations)) {
  for (const Annotation& annotation : annotations.layers) {
    for (const RoundingKey& key : all_keys(annotation)) {
      Observer& observer = state_->observers.try_emplace(key.value, false).first->second;
      if (key.observer.needs_counts()) observer = Observer(true);
    }
  }
  if (!state_->observers.empty()) state_->engine.emplace(with_watches(graph, annotations), pool);
}

Calibrator::~Calibrator() = default;

Stacks Calibrator::stacks() const { return state_->histograms.is_empty() ? Stacks::split : Stacks::whole; }

void Calibrator::observe(const Batch& batch) {
  const std::optional<std::string> suspicion = check_sample(batch);
  if (!state_->engine) return;
  bool met_infinity = false;
  const Watcher watcher = [&](const std::string& name, const Tensor& value) {
    if (value.dtype() != DType::f32) {
      state_->not_float.insert(name);
      return;
    }
    Observer& observer = state_->observers.at(name);
    observer.add(value.values<float>());
    state_->histograms.add(name, value);
    met_infinity |= !is_finite(observer.extremes());
  };
  TensorMap outputs;
  with_context(batch.origin, [&] { state_->engine->run(batch.arrays, outputs, &watcher); });
  state_->histograms.end_run();
  if (suspicion && met_infinity) throw Error(*suspicion);
}

Scalings Calibrator::finish() {
  state_->engine.reset();
  for (Annotation& annotation : state_->annotations.layers) {
    if (is_cadence(annotation.arithmetic)) {
      state_->drop_unusable_for_cadence(annotation);
    } else {
      state_->drop_unusable(annotation);
    }
  }
  Scalings scalings;
  for (const std::vector<RoundingKey>& group : key_groups(state_->annotations)) {
    const Scaling scaling = state_->scaling_of(group);
    for (const RoundingKey& key : group)
      scalings[key] = {scaling, state_->observers.at(key.value).extremes()};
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
