#include <algorithm>

#include "api/job_files.h"
#include "api/report_file.h"
#include "base/float_mode.h"
#include "base/memory_limit.h"
#include "bitwright/quantize.h"
#include "io/data_source.h"
#include "quantize/plan/annotate.h"
#include "quantize/plan/engine_warnings.h"
#include "quantize/stream/accuracy.h"
#include "quantize/stream/spill.h"
#include "report/regions.h"
#include "runtime/engine.h"
#include "runtime/load.h"
#include "runtime/residency/account.h"

namespace bitwright {
namespace {

struct LayerResult {
  std::string name;
  std::string value;
};

// Quantizing keeps the name of each layer's result, which is what lines two models up.
std::vector<LayerResult> layer_results(const Graph& graph) {
  std::vector<LayerResult> results;
  for (const Annotation& each : annotate(graph, {}, false).layers) {
    if (!each.layer.output.empty()) results.push_back({each.layer.name, each.layer.output});
  }
  for_each_node(graph, [&](const Node& node) {
    if (node.domain != kFileDomain) return;
    const std::string path = module_path(node);
    results.push_back({path.empty() ? node_id(node) : path, node_id(node)});
  });
  return results;
}

std::vector<LayerResult> common_layers(const Graph& reference, const Graph& other) {
  std::unordered_set<std::string> defined;
  for_each_node(other, [&](const Node& node) { defined.insert(node.outputs.begin(), node.outputs.end()); });
  std::vector<LayerResult> layers = layer_results(reference);
  std::erase_if(layers, [&](const LayerResult& layer) { return !defined.contains(layer.value); });
  return layers;
}

// One of the two models. Watching a value changes what is fused around it, so outputs come from a plain run.
class Subject {
 public:
  Subject(const std::filesystem::path& path, const Graph& graph, const std::vector<LayerResult>& layers,
          ThreadPool& pool)
      : file_(path.string()),
        plain_(with_context(file_, [&] { return Engine(graph, pool); })),
        watched_(with_context(file_, [&] { return Engine(with_watches(graph, layers), pool); })) {}

  const TensorMap& run(const Batch& batch, const Watcher& watcher) {
    with_context(file_ + ": " + batch.origin, [&] {
      watched_.run(batch.arrays, outputs_, &watcher);
      plain_.run(batch.arrays, outputs_);
    });
    return outputs_;
  }

  /// Raises each part of `most` to what the batch needs here.
  void allow_for(const Batch& batch, RunFootprint& most) const {
    for (const Engine* engine : {&plain_, &watched_}) {
      const RunFootprint needed =
          with_context(file_ + ": " + batch.origin, [&] { return engine->footprint(batch.arrays); });
      most = {std::max(most.loading, needed.loading), std::max(most.activations, needed.activations)};
    }
  }

 private:
  static Graph with_watches(const Graph& graph, const std::vector<LayerResult>& layers) {
    std::unordered_set<std::string> values;
    for (const LayerResult& layer : layers) values.insert(layer.value);
    return watching(graph, values);
  }

  std::string file_;
  Engine plain_;
  Engine watched_;
  TensorMap outputs_;
};

// One refusal answers for all four engines, so that the limit that it names will do. Activations count twice,
// since the reference's outputs and one of its layers' results are in memory while the other model runs.
void require_room_to_compare(const Subject& truth, const Subject& candidate, const Batch& batch) {
  RunFootprint most;
  truth.allow_for(batch, most);
  candidate.allow_for(batch, most);
  const std::uint64_t process = fixed_memory(/*exactly=*/true);
  const std::uint64_t needed = process + most.loading + 2 * most.activations + kMemoryHeadroom;
  if (needed <= memory_limit()) return;
  refuse_memory_limit(memory_limit(), needed,
                      text("the process holds {}, loading a layer takes {}, and activations take {}",
                           memory_size_text(process), memory_size_text(most.loading),
                           memory_size_text(2 * most.activations)));
}

Comparison compare_files(const std::filesystem::path& reference, const std::filesystem::path& other,
                         const Data& data, const CompareOptions& options, ReportFile& page) {
  const Graph first = load_model(reference).graph;
  const Graph second = load_model(other).graph;
  for (const ValueInfo& output : first.outputs) {
    if (std::ranges::count(second.outputs, output.name, &ValueInfo::name) == 0) {
      fail("{}: the model has no output \"{}\", which {} has", other.string(), output.name,
           reference.string());
    }
  }
  const std::vector<LayerResult> layers = common_layers(first, second);
  ThreadPool pool(options.threads);
  Subject truth(reference, first, layers, pool);
  Subject candidate(other, second, layers, pool);

  Comparison comparison{.warnings = engine_warnings(second)};
  for (const std::string& warning : engine_warnings(first))
    comparison.warnings.push_back("in the reference, " + warning);
  std::ranges::move(Data::Source::of(data).warnings(first.inputs), std::back_inserter(comparison.warnings));
  std::unordered_map<std::string, AccuracyMeter> output_meters;
  std::unordered_map<std::string, AccuracyMeter> layer_meters;
  const Index total = data.count(first.inputs).value_or(0);
  Index batches = 0;
  Spill spill(std::numeric_limits<std::size_t>::max());  // which uses the disk only under a limit
  data.for_each(first.inputs, [&](const Batch& batch) {
    if (batches == 0 && memory_limit() != 0) require_room_to_compare(truth, candidate, batch);
    std::unordered_map<std::string, std::deque<Constant>>
        waiting;  // a layer in a loop has a result each turn
    const TensorMap& expected = truth.run(batch, [&](const std::string& name, const Tensor& value) {
      waiting[name].push_back(spill.keep(value));
    });
    const TensorMap& found = candidate.run(batch, [&](const std::string& name, const Tensor& value) {
      std::deque<Constant>& results = waiting[name];
      if (results.empty()) return;
      layer_meters[name].add(results.front().load(), value);
      results.pop_front();
    });
    for (const auto& [name, tensor] : expected) output_meters[name].add(tensor, found.at(name));
    page.offer(batch);
    comparison.samples += sample_count(first.inputs, batch);
    ++batches;
    if (options.progress) options.progress("comparing", batches, total);
  });
  if (comparison.samples == 0) fail("the data holds no samples");

  for (const ValueInfo& output : first.outputs)
    comparison.outputs.push_back(output_meters[output.name].result(output.name));
  for (const LayerResult& layer : layers) {
    const AccuracyMeter& meter = layer_meters[layer.value];
    if (!meter.is_empty() && !meter.shapes_differed()) comparison.layers.push_back(meter.result(layer.name));
  }
  return comparison;
}

}  // namespace

Comparison compare(const std::filesystem::path& reference, const std::filesystem::path& other,
                   const Data& data, const CompareOptions& options) {
  const FloatScope standard_floats;
  const MemoryLimit limit(options.memory_limit);
  if (!options.report.empty()) {
    JobFiles outputs;
    outputs.add("the report", options.report);
    require_apart(outputs, [&](JobFiles& inputs) {
      inputs.add_model("a model to compare", reference);
      inputs.add_model("a model to compare", other);
      inputs.add_data("data to compare on", data);
    });
    require_writable(options.report);
  }
  ReportFile page(options.report, options.threads, options.progress);
  Comparison comparison = compare_files(reference, other, data, options, page);
  page.write(reference, other, comparison);
  page.commit();
  return comparison;
}

}  // namespace bitwright
