#include "report/study.h"

#include <algorithm>
#include <charconv>

#include "base/memory_limit.h"
#include "io/onnx.h"
#include "quantize/stream/accuracy.h"
#include "rewrite/infer_types.h"
#include "runtime/execute/program.h"

namespace bitwright {
namespace {

constexpr std::uint64_t kKeptResultBytes = 256 << 20;
constexpr double kTimingSeconds = 0.25;
// Fusions keep the names of nodes, and join those of merged layers, so a step's name lists its layers.
constexpr std::string_view kLayerMark = "layer#";

std::vector<std::size_t> marked_layers(std::string_view step, std::size_t count) {
  std::vector<std::size_t> layers;
  for (std::size_t at = step.find(kLayerMark); at != std::string_view::npos; at = step.find(kLayerMark)) {
    step.remove_prefix(at + kLayerMark.size());
    std::size_t layer = count;
    std::from_chars(step.data(), step.data() + step.size(), layer);
    if (layer < count) layers.push_back(layer);
  }
  return layers;
}

void rename_nodes(Graph& graph, const std::unordered_map<std::string, std::string>& names) {
  for (Node& node : graph.nodes) {
    const auto found = node.outputs.empty() ? names.end() : names.find(node_id(node));
    if (found != names.end()) node.name = found->second;
  }
}

ValueInfo declare_input(const std::string& name, const KnownType* known) {
  ValueInfo input{name, DType::f32};
  if (known == nullptr) return input;
  std::vector<Dimension>& axes = input.shape.emplace();
  for (const std::optional<Index>& size : known->shape) axes.push_back({size});
  return input;
}

// Cuts a graph after each of some values: what made the value is only watched, and what read it reads a new
// input, `kGiven` + its name. So one run shows each layer's own error.
class Isolator {
 public:
  static constexpr std::string_view kGiven = "bitwright.given.";

  explicit Isolator(Graph& graph) : graph_(graph), types_(infer_types(graph)), names_(graph) {
    for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
      for (const std::string& output : graph.nodes[i].outputs) positions_.emplace(output, i);
    }
  }

  /// Does nothing for a value inside a loop or a branch.
  void cut_after(const std::string& value) {
    const auto position = positions_.find(value);
    if (position == positions_.end()) return;
    const std::string given = std::string(kGiven) + value;
    const std::string made = names_.fresh(value + "_made");
    const auto known = types_.find(value);
    graph_.inputs.push_back(declare_input(given, known != types_.end() ? &known->second : nullptr));
    std::vector<Node> added = stand_in(graph_.nodes[position->second], given, value);
    std::ranges::replace(graph_.nodes[position->second].outputs, value, made);
    added.push_back(watch(made, value));
    std::ranges::move(added, std::back_inserter(added_after_[position->second]));
  }

  void finish() {
    std::vector<Node> nodes;
    for (std::size_t i = 0; i < graph_.nodes.size(); ++i) {
      nodes.push_back(std::move(graph_.nodes[i]));
      std::ranges::move(added_after_[i], std::back_inserter(nodes));
    }
    graph_.nodes = std::move(nodes);
    graph_.outputs.clear();
    edit_graphs(graph_, [](Editor&) {});  // drops what nothing reads now
  }

 private:
  // Readers that were given codes must still get them, or they would not run on their integer kernels.
  std::vector<Node> stand_in(const Node& producer, const std::string& given, const std::string& value) {
    const auto source =
        producer.is("DequantizeLinear") ? positions_.find(producer.inputs[0]) : positions_.end();
    if (source == positions_.end() || !graph_.nodes[source->second].is("QuantizeLinear"))
      return {{"Identity", {given}, {value}}};
    Node quantize = graph_.nodes[source->second];
    Node dequantize = producer;
    quantize.inputs[0] = given;
    quantize.outputs[0] = dequantize.inputs[0] = names_.fresh(value + "_given_codes");
    return {quantize, dequantize};
  }

  Graph& graph_;
  KnownTypes types_;
  NameSource names_;
  std::unordered_map<std::string, std::size_t> positions_;
  std::unordered_map<std::size_t, std::vector<Node>> added_after_;
};

}  // namespace

Study::Study(const std::filesystem::path& path, Graph reference, std::vector<Layer> layers,
             std::vector<Batch> batches, ThreadPool& pool, std::function<void()> on_run)
    : reference_(std::move(reference)), layers_(std::move(layers)), pool_(pool), on_run_(std::move(on_run)) {
  reference_figures_.layers.resize(layers_.size());
  add_footprints(path, reference_, reference_figures_);
  keep_results(std::move(batches));
  if (samples_.empty()) return;
  // Watching a value changes what is fused around it, so outputs come from a plain run.
  const Engine plain(named_by_layer(reference_), pool_);
  for (Sample& sample : samples_) run(plain, sample.batch.arrays, sample.outputs, nullptr);
  add_times(plain, reference_figures_);
}

Index Study::samples() const {
  Index count = 0;
  for (const Sample& sample : samples_) count += sample_count(reference_.inputs, sample.batch);
  return count;
}

std::unordered_set<std::string> Study::layer_results() const {
  std::unordered_set<std::string> values;
  for (const Layer& layer : layers_) values.insert(layer.output);
  values.erase("");
  return values;
}

// The first batch keeps what fits under the memory limit. The others are taken only while there is room.
void Study::keep_results(std::vector<Batch> batches) {
  if (batches.empty()) return;
  const Engine engine(watching(reference_, layer_results()), pool_);
  const std::uint64_t most = spare_memory() / 2;
  std::uint64_t wanted = 0;
  for (Batch& batch : batches) {
    if (!samples_.empty() && wanted + wanted / samples_.size() > std::min(most, kKeptResultBytes)) break;
    Sample& sample = samples_.emplace_back(std::move(batch));
    const Watcher keep = [&](const std::string& value, const Tensor& result) {
      wanted += result.byte_size();
      if (wanted <= most) sample.results[value].push_back(result.clone());
    };
    run(engine, sample.batch.arrays, sample.outputs, &keep);
  }
}

void Study::run(const Engine& engine, const TensorMap& inputs, TensorMap& outputs,
                const Watcher* watcher) const {
  on_run_();
  engine.run(inputs, outputs, watcher);
}

void Study::add_footprints(const std::filesystem::path& path, const Graph& graph,
                           ModelFigures& figures) const {
  const Model stored = read_onnx(path);
  const LayerRegions as_stored(reference_, stored.graph);
  const LayerRegions as_loaded(reference_, graph);
  figures.bytes = stored.file_bytes;
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    std::optional<Footprint>& footprint = figures.layers[i].footprint = as_stored.footprint(layers_[i]);
    if (!footprint) footprint = as_loaded.footprint(layers_[i]);  // importing named its result
  }
}

Graph Study::named_by_layer(const Graph& graph) const {
  const LayerRegions regions(reference_, graph);
  std::unordered_map<std::string, std::string> names;
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    for (const Node* node : regions.nodes(layers_[i]))
      names.emplace(node_id(*node), text("{}{}", kLayerMark, i));
  }
  Graph named = graph;
  rename_nodes(named, names);
  return named;
}

void Study::add_outputs_and_times(const Graph& graph, ModelFigures& figures) const {
  if (samples_.empty()) return;
  const Engine engine(named_by_layer(graph), pool_);
  std::map<std::string, AccuracyMeter> meters;
  TensorMap found;
  for (const Sample& sample : samples_) {
    run(engine, sample.batch.arrays, found, nullptr);
    for (const auto& [name, expected] : sample.outputs) meters[name].add(expected, found.at(name));
  }
  for (const ValueInfo& output : reference_.outputs)
    figures.outputs.push_back(meters[output.name].result(output.name));
  add_times(engine, figures);
}

// Merged layers share their step's time by their numbers of weights.
void Study::add_times(const Engine& engine, ModelFigures& figures) const {
  const TensorMap& inputs = samples_[0].batch.arrays;
  double once = 0;
  for (const StepTime& step : engine.profile(inputs, 1)) once += step.seconds;
  on_run_();
  const auto runs = static_cast<int>(std::clamp(kTimingSeconds / once, 2.0, 50.0));
  const auto size_of = [&](std::size_t layer) {
    return static_cast<double>(layers_[layer].weight_count() + 1);
  };
  for (const StepTime& step : engine.profile(inputs, runs)) {
    figures.seconds += step.seconds;
    const std::vector<std::size_t> sharers = marked_layers(step.name, layers_.size());
    double whole = 0;
    for (const std::size_t layer : sharers) whole += size_of(layer);
    for (const std::size_t layer : sharers) {
      std::optional<double>& seconds = figures.layers[layer].seconds;
      seconds = seconds.value_or(0) + step.seconds * size_of(layer) / whole;
    }
  }
}

void Study::add_own_errors(const Graph& graph, ModelFigures& figures) const {
  Graph cut = graph;
  Isolator isolator(cut);
  std::unordered_set<std::string> uncut = layer_results();
  for (const Layer& layer : layers_) {
    const auto has_result = [&](const Sample& sample) {
      const auto found = sample.results.find(layer.output);
      return found != sample.results.end() && found->second[0].dtype() == DType::f32;
    };
    if (uncut.erase(layer.output) > 0 && std::ranges::all_of(samples_, has_result))
      isolator.cut_after(layer.output);
  }
  isolator.finish();
  add_errors(std::move(cut), &LayerFigures::own, figures);
}

void Study::add_total_errors(const Graph& graph, ModelFigures& figures) const {
  add_errors(watching(graph, layer_results()), &LayerFigures::total, figures);
}

void Study::add_errors(Graph graph, std::optional<Accuracy> LayerFigures::* field,
                       ModelFigures& figures) const {
  if (samples_.empty()) return;
  const Engine engine(std::move(graph), pool_);
  std::unordered_map<std::string, AccuracyMeter> meters;
  TensorMap outputs;
  for (const Sample& sample : samples_) {
    TensorMap inputs = sample.batch.arrays;
    for (const ValueInfo& input : engine.inputs()) {
      if (input.name.starts_with(Isolator::kGiven))
        inputs[input.name] = sample.results.at(input.name.substr(Isolator::kGiven.size()))[0];
    }
    std::unordered_map<std::string, std::size_t> turns;
    const Watcher measure = [&](const std::string& value, const Tensor& result) {
      const auto expected = sample.results.find(value);
      const std::size_t turn = turns[value]++;
      if (expected != sample.results.end() && turn < expected->second.size())
        meters[value].add(expected->second[turn], result);
    };
    run(engine, inputs, outputs, &measure);
  }
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const AccuracyMeter& meter = meters[layers_[i].output];
    if (!meter.is_empty() && !meter.shapes_differed())
      figures.layers[i].*field = meter.result(layers_[i].name);
  }
}

void Study::watch_values(const Graph* graph, const std::unordered_set<std::string>& values,
                         const Watcher& watcher) const {
  Graph watched = watching(graph != nullptr ? *graph : reference_, values);
  const Engine engine(std::move(watched), pool_);
  TensorMap outputs;
  for (const Sample& sample : samples_) run(engine, sample.batch.arrays, outputs, &watcher);
}

}  // namespace bitwright
