#include "quantize/stream/pass.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "base/memory_limit.h"
#include "ops/packed_matrix.h"
#include "rewrite/infer_types.h"
#include "runtime/engine.h"
#include "runtime/lower/lower.h"
#include "runtime/lower/passes.h"

namespace bitwright {
namespace {

// With no limit, a pass is cut only where its watchers would hold more than this.
constexpr std::size_t kMostWatchBytes = std::size_t{1} << 30;

std::size_t stored_bytes(const Constant& constant) { return byte_size(constant.dtype(), constant.size()); }

// Visits the node and those of its subgraphs, each with the graph that lists its constants.
void for_each_within(const Node& node, const Graph& graph,
                     FunctionRef<void(const Node&, const Graph&)> visit) {
  visit(node, graph);
  for (const auto& [key, attribute] : node.attributes) {
    const Subgraph* const subgraph = std::get_if<Subgraph>(&attribute);
    if (subgraph == nullptr) continue;
    for (const Node& inner : (*subgraph)->nodes) for_each_within(inner, **subgraph, visit);
  }
}

// About what a step of a lowered graph holds once it is loaded.
std::size_t step_weight_bytes(const Node& step, const Graph& lowered) {
  std::size_t bytes = 0;
  for_each_within(step, lowered, [&](const Node& node, const Graph& graph) {
    for (const std::string& input : node.inputs) {
      if (const auto found = graph.constants.find(input); found != graph.constants.end())
        bytes += stored_bytes(found->second);
    }
    if (const LayerSpec* const spec = layer_spec(node)) {
      constexpr std::size_t kWinogradGrowth = 4;
      const Constant& weights = spec->weights.values;
      const bool may_grow = weights.dtype() == DType::f32 && weights.shape().size() == 4 &&
                            weights.shape()[2] == 3 && weights.shape()[3] == 3;
      bytes += stored_bytes(weights) * (may_grow ? kWinogradGrowth : 1);
    } else if (is_runtime_step(node, "Lookup")) {
      const auto& table = std::any_cast<const PackedMatrix&>(node.find<Payload>("table")->value);
      for (const std::optional<Constant>& part : table.parts) bytes += part ? stored_bytes(*part) : 0;
    }
  });
  return bytes;
}

// While weights are packed, their source is held too. A table is read where it lies.
std::size_t step_loading_bytes(const Node& step, const Graph& lowered) {
  const std::size_t held = step_weight_bytes(step, lowered);
  if (step.is("Gather")) return held;
  const LayerSpec* const spec = layer_spec(step);
  return held + (spec != nullptr ? stored_bytes(spec->weights.values) : held);
}

std::vector<std::string> watch_labels(const Node& step, const Graph& lowered) {
  std::vector<std::string> labels;
  for_each_within(step, lowered, [&](const Node& node, const Graph&) {
    if (is_runtime_step(node, "Watch")) labels.push_back(node.get<std::string>("label", ""));
  });
  return labels;
}

struct Stretch {
  Graph graph;
  std::vector<std::string> labels;
  std::vector<std::string> spent;  // the values that no later stretch reads
};

// A stretch takes a third of what is spare, which leaves the rest for values and for packing its weights.
std::vector<Stretch> cut_nodes(const Graph& lowered, const Pass& pass) {
  const bool is_limited = memory_limit() != 0;
  const std::size_t room = is_limited ? spare_memory() / 3 : kMostWatchBytes;
  std::vector<Stretch> stretches(1);
  std::size_t held = 0;
  for (const Node& node : lowered.nodes) {
    const std::vector<std::string> labels = watch_labels(node, lowered);
    std::size_t bytes = is_limited ? step_weight_bytes(node, lowered) : 0;
    for (const std::string& label : labels) bytes += pass.watch_bytes ? pass.watch_bytes(label) : 0;
    // A cut among small steps could force out a value that was wanted only for its shape.
    const bool is_large = bytes > room / 64;
    if (is_large && held > room / 64 && held + bytes > room) {
      stretches.emplace_back();
      held = 0;
    }
    held += bytes;
    stretches.back().graph.nodes.push_back(node);
    std::ranges::copy(labels, std::back_inserter(stretches.back().labels));
  }
  return stretches;
}

// Gives each stretch its inputs, outputs and constants, from the last to the first.
void connect_stretches(const Graph& lowered, std::vector<Stretch>& stretches) {
  std::set<std::string> read_later;
  stretches.back().graph.outputs = lowered.outputs;
  for (Stretch& stretch : std::views::reverse(stretches)) {
    Graph& graph = stretch.graph;
    std::set<std::string> read;
    for (const ValueInfo& output : graph.outputs) read.insert(output.name);
    for (const Node& node : graph.nodes) {
      for (std::string& value : values_read(node)) read.insert(std::move(value));
    }
    read.erase("");
    for (const Node& node : graph.nodes) {
      for (const std::string& value : node.outputs) {
        read.erase(value);
        if (read_later.contains(value)) graph.outputs.push_back({value});
      }
    }
    for (const std::string& value : read) {
      if (const auto found = lowered.constants.find(value); found != lowered.constants.end()) {
        graph.constants.insert(*found);
        continue;
      }
      graph.inputs.push_back({value});
      if (read_later.insert(value).second) stretch.spent.push_back(value);
    }
  }
  stretches.front().graph.inputs = lowered.inputs;
}

// Runs a stretch, whose graph is lowered already and whose inputs may have any type.
class StretchEngine {
 public:
  StretchEngine(const Graph& graph, ThreadPool& pool)
      : graph_(graph), pool_(pool), program_(graph), execution_(program_) {}

  void run(const TensorMap& inputs, TensorMap& outputs, const Watcher* watcher) {
    std::vector<const Tensor*> bound;
    for (const ValueInfo& input : graph_.inputs) bound.push_back(&inputs.at(input.name));
    std::vector<Tensor*> results;
    for (const ValueInfo& output : graph_.outputs) results.push_back(&outputs[output.name]);
    execution_.run(bound, {pool_, watcher}, results);
  }

 private:
  const Graph& graph_;
  ThreadPool& pool_;
  Program program_;
  Execution execution_;
};

class PassRunner {
 public:
  PassRunner(const Pass& pass, Workspace& workspace) : pass_(pass), workspace_(workspace), spill_(0) {}

  void run(const std::vector<Stretch>& stretches, const Samples& samples) {
    for (const Stretch& stretch : stretches) {
      is_last_ = &stretch == &stretches.back();
      if (&stretch == &stretches.front()) {
        run_first(stretch, samples);
      } else {
        run_later(stretch, &stretch - stretches.data(), std::ssize(stretches));
      }
      if (pass_.end_watch) std::ranges::for_each(stretch.labels, pass_.end_watch);
    }
  }

 private:
  struct Traveller {
    Index number;
    std::string origin;
    KeptTensors values;
  };

  void run_first(const Stretch& stretch, const Samples& samples) {
    StretchEngine engine(stretch.graph, workspace_.pool);
    const Engine input_check(Graph{.inputs = stretch.graph.inputs}, workspace_.pool);
    TensorMap outputs;
    Index count = 0;
    samples(pass_.stacks, [&](const Batch& batch) {
      Traveller traveller{count++, batch.origin};
      workspace_.ranks.check();
      if (pass_.takes && !pass_.takes(traveller.number, batch)) return;
      with_context(batch.origin, [&] { input_check.run(batch.arrays, outputs); });
      if (!is_last_) traveller.values = spill_.keep(batch.arrays);
      advance(traveller, stretch, engine, batch.arrays, outputs);
      if (!is_last_) travellers_.push_back(std::move(traveller));
    });
  }

  void run_later(const Stretch& stretch, Index number, Index stretches) {
    if (travellers_.empty()) return;
    StretchEngine engine(stretch.graph, workspace_.pool);
    TensorMap outputs;
    Index done = number * std::ssize(travellers_);
    for (Traveller& traveller : travellers_) {
      TensorMap inputs;
      for (const ValueInfo& input : stretch.graph.inputs)
        inputs[input.name] = traveller.values.at(input.name).load();
      advance(traveller, stretch, engine, inputs, outputs);
      workspace_.report(pass_.stage, ++done, stretches * std::ssize(travellers_));
    }
  }

  void advance(Traveller& traveller, const Stretch& stretch, StretchEngine& engine, const TensorMap& inputs,
               TensorMap& outputs) {
    const Watcher watcher = [&](const std::string& label, const Tensor& value) {
      pass_.watch(traveller.number, label, value);
    };
    with_context(traveller.origin, [&] { engine.run(inputs, outputs, pass_.watch ? &watcher : nullptr); });
    for (const std::string& value : stretch.spent) traveller.values.erase(value);
    if (!is_last_) {
      traveller.values.merge(spill_.keep(outputs));
    } else if (pass_.finish) {
      pass_.finish(traveller.number, outputs);
    }
  }

  const Pass& pass_;
  Workspace& workspace_;
  Spill spill_;
  std::vector<Traveller> travellers_;
  bool is_last_ = false;
};

// The most that the values of a lowered graph hold at once. One of unknown size counts as its largest source.
std::size_t peak_value_bytes(const Graph& lowered, const KnownTypes& types) {
  std::unordered_map<std::string, std::size_t> sizes;
  const auto add = [&](const std::string& value, std::size_t otherwise) {
    const auto type = types.find(value);
    const std::optional<Shape> shape = type != types.end() ? type->second.fixed_shape() : std::nullopt;
    return sizes[value] = shape ? byte_size(type->second.dtype, element_count(*shape)) : otherwise;
  };
  std::unordered_map<std::string, const Node*> last_readers;
  for (const Node& node : lowered.nodes) {
    for (const std::string& value : values_read(node)) last_readers[value] = &node;
  }
  std::size_t held = 0;
  for (const ValueInfo& input : lowered.inputs) held += add(input.name, 0);
  std::size_t peak = held;
  for (const Node& node : lowered.nodes) {
    const std::vector<std::string> read = values_read(node);
    std::size_t largest = 0;
    for (const std::string& value : read) largest = std::max(largest, sizes[value]);
    for (const std::string& value : node.outputs) held += value.empty() ? 0 : add(value, largest);
    peak = std::max(peak, held);
    for (const std::string& value : read)
      held -= last_readers[value] == &node ? std::exchange(sizes[value], 0) : 0;
  }
  return peak;
}

}  // namespace

void run_pass(Graph graph, const Samples& samples, const Pass& pass, Workspace& workspace) {
  const Graph lowered = lower(std::move(graph));
  std::vector<Stretch> stretches = cut_nodes(lowered, pass);
  connect_stretches(lowered, stretches);
  PassRunner(pass, workspace).run(stretches, samples);
}

std::size_t least_pass_bytes(Graph graph, const TensorMap& batch) {
  Graph sized = graph;
  for (ValueInfo& input : sized.inputs) {
    const auto given = batch.find(input.name);
    if (given == batch.end()) continue;
    input.shape.emplace();
    for (const Index size : given->second.shape()) input.shape->push_back({size});
  }
  const Graph lowered = lower(std::move(graph));
  std::size_t largest = 0;
  for (const Node& node : lowered.nodes) largest = std::max(largest, step_loading_bytes(node, lowered));
  // Values have copies and scratch memory beside them.
  return largest + 3 * peak_value_bytes(lowered, infer_types(sized));
}

}  // namespace bitwright
