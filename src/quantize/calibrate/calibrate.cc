#include "quantize/calibrate/calibrate.h"

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "ops/registry.h"
#include "quantize/calibrate/histogram.h"
#include "quantize/calibrate/observer.h"
#include "quantize/plan/cadence_patterns.h"
#include "quantize/stream/pass.h"
#include "quantize/stream/shared_results.h"
#include "runtime/execute/program.h"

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
Graph with_watches(Graph graph, std::span<const Annotation> layers) {
  std::unordered_map<std::string, std::vector<RoundingKey>> keys_by_node;
  for (const Annotation& annotation : layers)
    std::ranges::copy(all_keys(annotation), std::back_inserter(keys_by_node[annotation.layer.nodes[0]]));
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

bool uses_histogram(const RoundingKey& key) { return key.observer.method == ObserverKind::Method::histogram; }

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

// Keys that must end up with one scaling.
using KeyGroup = std::vector<RoundingKey>;

std::vector<KeyGroup> key_groups(std::span<const Annotation> layers) {
  std::map<RoundingKey, RoundingKey> parents;
  const auto leader = [&](RoundingKey key) {
    while (parents.try_emplace(key, key).first->second != key) key = parents.at(key);
    return key;
  };
  for (const Annotation& annotation : layers) {
    const std::vector<RoundingKey> keys = all_keys(annotation);
    for (const RoundingKey& key : keys) {
      const RoundingKey own = leader(key);
      if (annotation.layer.shares_scaling && key.has_settings_of(keys[0])) parents.at(own) = leader(keys[0]);
    }
  }
  std::map<RoundingKey, KeyGroup> members;
  for (const auto& [key, parent] : parents) members[leader(key)].push_back(key);
  std::vector<KeyGroup> groups;
  for (auto& [key, group] : members) groups.push_back(std::move(group));
  return groups;
}

// Feeds torchao's observers. One that several watches serve must see each batch's tensors in the order in
// which the graph defines them, whatever order they are computed in, so those wait for the end of the batch's
// run.
class HistogramFeeder {
 public:
  explicit HistogramFeeder(const Spill& spill) : spill_(spill) {}

  /// `observer` must outlive this.
  void connect(const KeyGroup& group, HistogramObserver& observer) {
    for (const RoundingKey& key : group) {
      by_value_[key.value].push_back(&observer);
      if (group.size() > 1) shared_positions_.emplace(key.value, 0);
    }
  }

  /// Follows the last `connect`.
  void find_order(const Graph& watched) {
    std::unordered_set<std::string> seen;
    for_each_node(watched, [&](const Node& node) {
      if (node.op == "Watch" && by_value_.contains(node.inputs[0]) && !seen.insert(node.inputs[0]).second)
        shared_positions_.emplace(node.inputs[0], 0);
    });
    Index position = 0;
    const auto number = [&](const std::string& value) {
      const auto found = shared_positions_.find(value);
      if (found != shared_positions_.end()) found->second = ++position;
    };
    for_each_graph(watched, [&](const Graph& each) {
      for (const auto& [name, constant] : each.constants) number(name);
      for (const ValueInfo& input : each.inputs) number(input.name);
      for (const Node& node : each.nodes) std::ranges::for_each(node.outputs, number);
    });
  }

  bool is_empty() const { return by_value_.empty(); }

  void add(Index batch, const std::string& name, const Tensor& value) {
    const auto shared = shared_positions_.find(name);
    if (shared == shared_positions_.end()) return feed(name, value);
    waiting_[batch].emplace(shared->second, std::pair(name, spill_.keep(value)));
  }

  void end_batch(Index batch) {
    for (const auto& [position, named] : waiting_[batch]) feed(named.first, named.second.load());
    waiting_.erase(batch);
  }

 private:
  void feed(const std::string& name, const Tensor& value) {
    const auto found = by_value_.find(name);
    if (found == by_value_.end()) return;
    for (HistogramObserver* observer : found->second) observer->add(value.values<float>());
  }

  Spill spill_;
  std::unordered_map<std::string, std::vector<HistogramObserver*>> by_value_;
  std::unordered_map<std::string, Index> shared_positions_;
  std::map<Index, std::multimap<Index, std::pair<std::string, Constant>>> waiting_;  // by batch and position
};

struct Observed {
  Observer observer;
  bool is_float = true;  // a value's type may show only when the model runs
};

struct Observations {
  std::map<std::string, Observed> values;
  std::map<RoundingKey, HistogramObserver> histograms;  // each key of a group has a copy

  bool knows(const RoundingKey& key) const {
    const auto found = values.find(key.value);
    return found != values.end() && (found->second.observer.keeps_counts() || !key.observer.needs_counts()) &&
           (!uses_histogram(key) || histograms.contains(key));
  }
};

// One pass over the samples, for some groups of keys.
class Observation {
 public:
  Observation(const std::vector<KeyGroup>& groups, Workspace& workspace)
      : workspace_(workspace), feeder_(workspace.spill) {
    for (const KeyGroup& group : groups) {
      for (const RoundingKey& key : group) {
        Observed& observed = values_.try_emplace(key.value, Observed{Observer(false)}).first->second;
        if (key.observer.needs_counts()) observed.observer = Observer(true);
      }
      if (!uses_histogram(group[0])) continue;
      HistogramObserver& histogram = histograms_.emplace_back(group, HistogramObserver()).second;
      if (workspace.ranks.owns(std::ssize(histograms_) - 1)) feeder_.connect(group, histogram);
    }
  }

  void run(const Graph& graph, std::span<const Annotation> layers, const Samples& samples) {
    Graph watched = with_watches(graph, layers);
    feeder_.find_order(watched);
    const Pass pass{.stage = "calibrating",
                    .stacks = Calibrator::stacks(layers),
                    .takes = [&](Index number, const Batch& batch) { return takes(number, batch); },
                    .watch = [&](Index number, const std::string& name,
                                 const Tensor& value) { add(number, name, value); },
                    .finish = [&](Index number, const TensorMap&) { end_batch(number); }};
    run_pass(std::move(watched), samples, pass, workspace_);
  }

  /// Gives `known` what all the ranks have seen. Rank 0 merges, so messages grow no faster than the ranks.
  void merge_into(Observations& known) {
    Ranks& ranks = workspace_.ranks;
    const std::vector<Bytes> all = ranks.gather(message());
    for (std::size_t rank = 1; rank < all.size(); ++rank) take_in(all[rank]);
    const Bytes merged = ranks.broadcast(message());
    if (!ranks.is_first()) {
      for (auto& [name, observed] : values_) observed = {Observer(observed.observer.keeps_counts())};
      take_in(merged);
    }
    for (const auto& [group, histogram] : histograms_) {
      for (const RoundingKey& key : group) known.histograms[key] = histogram;
    }
    for (const auto& [name, observed] : values_) {
      Observed& kept = known.values.try_emplace(name, observed).first->second;
      if (observed.observer.keeps_counts()) kept = observed;
    }
  }

 private:
  Bytes message() const {
    ByteWriter writer;
    for (const auto& [name, observed] : values_) {
      observed.observer.write(writer);
      writer.put(observed.is_float);
    }
    for (const auto& [group, histogram] : histograms_) histogram.write(writer);
    return writer.take();
  }

  // Only one rank has fed each histogram.
  void take_in(std::string_view message) {
    ByteReader reader(message);
    for (auto& [name, observed] : values_) {
      observed.observer.merge(Observer::read(reader));
      observed.is_float &= reader.get<bool>();
    }
    for (auto& [group, own] : histograms_) {
      const HistogramObserver histogram = HistogramObserver::read(reader);
      if (!histogram.is_empty()) own = histogram;
    }
  }

  bool takes(Index number, const Batch& batch) {
    if (!workspace_.ranks.owns(number)) return !feeder_.is_empty();
    if (std::optional<std::string> suspicion = check_sample(batch))
      suspicions_[number].message = std::move(*suspicion);
    return true;
  }

  void add(Index number, const std::string& name, const Tensor& value) {
    Observed& observed = values_.at(name);
    if (value.dtype() != DType::f32) {
      observed.is_float = false;
      return;
    }
    if (workspace_.ranks.owns(number)) observed.observer.add(value.values<float>());
    feeder_.add(number, name, value);
    if (const auto suspicion = suspicions_.find(number); suspicion != suspicions_.end())
      suspicion->second.is_proved |= !is_finite(range_of(value.values<float>()));
  }

  void end_batch(Index number) {
    feeder_.end_batch(number);
    const auto suspicion = suspicions_.extract(number);
    if (suspicion && suspicion.mapped().is_proved) throw Error(suspicion.mapped().message);
  }

  struct Suspicion {
    std::string message;
    bool is_proved = false;
  };

  Workspace& workspace_;
  std::map<std::string, Observed> values_;
  std::deque<std::pair<KeyGroup, HistogramObserver>> histograms_;
  HistogramFeeder feeder_;
  std::map<Index, Suspicion> suspicions_;  // by batch
};

// Reads the observations for one set of annotations.
class RangeReader {
 public:
  RangeReader(const Observations& known, const Calibrator::Aliases& aliases)
      : known_(known), aliases_(aliases) {}

  void drop_unusable(Annotation& annotation) const {
    for (const RoundingKey& key : input_keys(annotation)) {
      const std::string fault = fault_of(observed(key).observer);
      if (!fault.empty())
        annotation.keep_activations_float(text("activations stay float: \"{}\" {}", key.value, fault));
    }
    const std::string fault = annotation.has_calibrated_outputs()
                                  ? fault_of(observed(RoundingKey::of_output(annotation)).observer)
                                  : "";
    if (fault.empty()) return;
    annotation.outputs = find_format("f32");
    annotation.reason = "the result stays float: it " + fault;
  }

  // Cadence's quantizers round whatever they match, so only what leaves no scale at all stays float.
  void drop_unusable_for_cadence(Annotation& annotation, std::vector<std::string>& warnings) const {
    std::string trouble;
    for (const RoundingKey& key : all_keys(annotation)) {
      const auto& [observer, is_float] = observed(key);
      if (!is_float) return annotation.keep_float(text("\"{}\" is not float32", key.value));
      const Range range = observer.extremes();
      const bool drops_infinity = uses_histogram(key);
      if (std::isnan(range.low) || std::isnan(range.high) || (!is_finite(range) && !drops_infinity))
        return annotation.keep_float(text("\"{}\" holds infinity or NaN", key.value));
      if (!trouble.empty()) continue;
      if (observer.is_empty()) {
        trouble = text("\"{}\" never had a value in calibration, which alone gives a scale of 1", key.value);
      } else if (holds_mask(range) || !is_finite(range)) {
        trouble = text("\"{}\" holds a mask or infinity, which is rounded like any other value", key.value);
      }
    }
    if (!trouble.empty()) warnings.push_back(text("layer \"{}\": {}", annotation.layer.name, trouble));
  }

  // With nothing observed, the scale is 1 and the zero point 0.
  Scaling scaling_of(const KeyGroup& group) const {
    const Format& format = group[0].format;
    if (uses_histogram(group[0])) {
      const HistogramObserver& histogram = known_.histograms.at(as_observed(group[0]));
      return histogram.is_empty() ? Scaling{} : choose_scaling(format, histogram.range(format.element.bits));
    }
    Observer together;
    for (const RoundingKey& key : group) together.merge(observed(key).observer);
    return together.is_empty() ? Scaling{}
                               : choose_scaling(format, together.range(group[0].observer, format));
  }

  const Observed& observed(const RoundingKey& key) const { return known_.values.at(as_observed(key).value); }

 private:
  RoundingKey as_observed(RoundingKey key) const {
    if (const auto alias = aliases_.find(key.value); alias != aliases_.end()) key.value = alias->second;
    if (!known_.knows(key)) fail("\"{}\" has not been calibrated", key.value);
    return key;
  }

  const Observations& known_;
  const Calibrator::Aliases& aliases_;
};

}  // namespace

RoundingKey RoundingKey::of_input(const Annotation& annotation, const Edge& input) {
  return {input.value, annotation.activations, annotation.observer};
}

RoundingKey RoundingKey::of_output(const Annotation& annotation) {
  return {annotation.layer.output, annotation.outputs, annotation.observer};
}

struct Calibrator::State {
  Workspace& workspace;
  Observations known = {};
};

Calibrator::Calibrator(Workspace& workspace) : state_(std::make_unique<State>(State{workspace})) {}

Calibrator::~Calibrator() = default;

Stacks Calibrator::stacks(std::span<const Annotation> layers) {
  const auto has_histogram = [](const Annotation& layer) {
    return std::ranges::any_of(all_keys(layer), uses_histogram);
  };
  return std::ranges::any_of(layers, has_histogram) ? Stacks::whole : Stacks::split;
}

void Calibrator::observe(const Graph& graph, std::span<const Annotation> layers, const Samples& samples) {
  const std::vector<KeyGroup> groups = key_groups(layers);
  const auto is_known = [&](const KeyGroup& group) {
    return std::ranges::all_of(group, [&](const RoundingKey& key) { return state_->known.knows(key); });
  };
  if (groups.empty() || !on_any_rank(state_->workspace.ranks, {!std::ranges::all_of(groups, is_known)})[0])
    return;
  Observation observation(groups, state_->workspace);
  observation.run(graph, layers, samples);
  observation.merge_into(state_->known);
}

void Calibrator::forget() { state_->known = {}; }

Scalings Calibrator::scalings(Annotations& annotations, const Aliases& aliases) const {
  const RangeReader reader(state_->known, aliases);
  for (Annotation& annotation : annotations.layers) {
    if (is_cadence(annotation.arithmetic)) {
      reader.drop_unusable_for_cadence(annotation, annotations.warnings);
    } else {
      reader.drop_unusable(annotation);
    }
  }
  Scalings scalings;
  for (const KeyGroup& group : key_groups(annotations.layers)) {
    const Scaling scaling = reader.scaling_of(group);
    for (const RoundingKey& key : group) scalings[key] = {scaling, reader.observed(key).observer.extremes()};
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
