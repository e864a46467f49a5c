#include "quantize/algorithms/inputs.h"

#include <algorithm>

#include "quantize/calibrate/calibrate.h"
#include "quantize/stream/pass.h"
#include "runtime/execute/program.h"

namespace bitwright {
namespace {

std::string summary_key(const LayerInputView& view) { return "the input " + view.key; }
std::string means_key(const LayerInputView& view) { return "the means of " + view.key; }
std::string products_key(const LayerInputView& view) { return "the products of " + view.key; }

}  // namespace

struct LayerInputs::Job {
  const LayerInputView* view;
  bool with_products = false;
  bool is_own = false;
  std::unique_ptr<InputSums> sums = nullptr;
};

LayerInputs::LayerInputs(const Graph& graph, Workspace& workspace)
    : graph_(graph), workspace_(workspace), results_(workspace) {
  std::unordered_map<std::string, const Node*> nodes;
  for_each_node(graph, [&](const Node& node) { nodes[node_id(node)] = &node; });
  for (const Annotation& annotation : annotate(graph, Plan(), false).layers) {
    const Layer& layer = annotation.layer;
    if (!has_product(layer) || layer.weights[0].constant.dtype() != DType::f32) continue;
    const LayerInputView view(layer, *nodes.at(layer.nodes[0]));
    Input& input = inputs_.try_emplace(view.key, Input{view}).first->second;
    input.readers.push_back(layer);
    by_first_node_[layer.nodes[0]] = &input;
  }
}

const LayerInputs::Input& LayerInputs::of(const Layer& layer) const {
  const auto found = by_first_node_.find(layer.nodes[0]);
  if (found == by_first_node_.end()) fail("the algorithms do not take this form of layer \"{}\"", layer.name);
  return *found->second;
}

void LayerInputs::gather(std::span<const Annotation> layers, const Samples& samples, Stacks stacks) {
  std::vector<Job> jobs = missing_jobs(layers);
  Means means = missing_means(layers);
  if (jobs.empty() && means.empty()) return;
  run(jobs, means, samples, stacks);
  merge(means);
  for (const Job& job : jobs) {
    results_.share(summary_key(*job.view), job.is_own);
    if (job.with_products) results_.share(products_key(*job.view), job.is_own);
  }
}

// They are dealt out by falling size, which evens the ranks' shares.
std::vector<LayerInputs::Job> LayerInputs::missing_jobs(std::span<const Annotation> layers) {
  std::vector<std::string> keys;
  std::vector<const Annotation*> askers;
  for (const Annotation& annotation : layers) {
    if (!annotation.algorithms.needs_statistics()) continue;
    const LayerInputView& view = of(annotation.layer).view;
    keys.push_back(annotation.algorithms.gptq ? products_key(view) : summary_key(view));
    askers.push_back(&annotation);
  }
  std::vector<Job> jobs;
  for (const std::size_t place : results_.missing(keys)) {
    const LayerInputView* const view = &of(askers[place]->layer).view;
    const auto found = std::ranges::find(jobs, view, &Job::view);
    (found != jobs.end() ? *found : jobs.emplace_back(Job{view})).with_products |=
        askers[place]->algorithms.gptq;
  }
  std::ranges::stable_sort(jobs, std::greater(),
                           [](const Job& job) { return InputSums::bytes(*job.view, job.with_products); });
  for (Index i = 0; i < std::ssize(jobs); ++i) jobs[i].is_own = workspace_.ranks.owns(i);
  return jobs;
}

LayerInputs::Means LayerInputs::missing_means(std::span<const Annotation> layers) {
  std::vector<std::string> keys;
  std::vector<const LayerInputView*> views;
  for (const Annotation& annotation : layers) {
    if (annotation.algorithms.bias_correction)
      keys.push_back(means_key(*views.emplace_back(&of(annotation.layer).view)));
  }
  Means means;
  for (const std::size_t place : results_.missing(keys))
    means.emplace(views[place]->value, std::pair(keys[place], InputMeans(*views[place])));
  return means;
}

// Only rank 0 sees every rank's sums, so the messages grow no faster than the ranks.
void LayerInputs::merge(Means& means) {
  for (auto& [value, named] : means) {
    auto& [key, sums] = named;
    const std::vector<Bytes> all = workspace_.ranks.gather(sums.bytes());
    for (std::size_t rank = 1; rank < all.size(); ++rank) sums.merge(all[rank]);
    results_.put(key, sums.result());
  }
  for (const auto& [value, named] : means) results_.share(named.first, workspace_.ranks.is_first());
}

// All inputs are watched, wanted or not, so that the same steps are fused whoever asks. Each is watched once,
// in the graph that defines it. What follows the last is not run.
Graph LayerInputs::watched_graph() const {
  std::unordered_set<std::string> unwatched;
  for (const auto& [key, input] : inputs_) unwatched.insert(input.view.value);
  Graph graph = graph_;
  edit_graphs(graph, [&](Editor& editor) {
    const auto watch_once = [&](const std::string& value) {
      if (unwatched.erase(value) > 0) editor.add(watch(value, value));
    };
    editor.for_each_node([&](const Node& node) {
      for (const std::string& value : values_read(node)) {
        if (editor.constant(value) != nullptr ||
            std::ranges::count(editor.graph().inputs, value, &ValueInfo::name) > 0)
          watch_once(value);
      }
      std::ranges::for_each(node.outputs, watch_once);
    });
  });
  // Control flow may hold watches, so its results count as wanted.
  graph.outputs.clear();
  for (const Node& node : graph.nodes) {
    if (has_subgraph(node)) graph.outputs.push_back({node_id(node)});
  }
  edit_graphs(graph, [](Editor&) {});
  return graph;
}

void LayerInputs::run(std::vector<Job>& jobs, Means& means, const Samples& samples, Stacks stacks) {
  std::unordered_map<std::string, std::vector<Job*>> own;
  for (Job& job : jobs) {
    if (job.is_own) own[job.view->value].push_back(&job);
  }
  const auto sums_of = [&](Job& job) -> InputSums& {
    if (!job.sums) job.sums = std::make_unique<InputSums>(*job.view, job.with_products, workspace_.pool);
    return *job.sums;
  };
  const bool has_work = !own.empty();
  Pass pass{.stage = "calibrating", .stacks = stacks};
  pass.takes = [&](Index number, const Batch& batch) {
    const bool is_taken = has_work || workspace_.ranks.owns(number);
    if (is_taken) check_sample(batch);
    return is_taken;
  };
  pass.watch = [&](Index number, const std::string& value, const Tensor& tensor) {
    for (Job* const job : own[value]) sums_of(*job).add(tensor);
    if (!workspace_.ranks.owns(number)) return;
    for (auto [each, end] = means.equal_range(value); each != end; ++each) each->second.second.add(tensor);
  };
  pass.watch_bytes = [&](const std::string& value) {
    std::size_t bytes = 0;
    for (const Job* const job : own[value]) bytes += InputSums::bytes(*job->view, job->with_products);
    return bytes;
  };
  const auto end_watch = [&](const std::string& value) {
    for (Job* const job : std::exchange(own[value], {})) {
      results_.put(summary_key(*job->view), sums_of(*job).summary());
      if (job->with_products) results_.put(products_key(*job->view), std::span(&job->sums->products(), 1));
      job->sums.reset();
    }
  };
  pass.end_watch = end_watch;
  run_pass(watched_graph(), samples, pass, workspace_);
  for (const Job& job : jobs) end_watch(job.view->value);  // of branches that lowering has removed
}

bool LayerInputs::has_evidence(const LayerInputView& view, const Algorithms& algorithms) const {
  return !(algorithms.needs_statistics() && results_.at(summary_key(view)).empty()) &&
         !(algorithms.bias_correction && results_.at(means_key(view)).empty());
}

Tensor LayerInputs::means(const LayerInputView& view) const { return results_.at(means_key(view))[0].load(); }

InputStatistics LayerInputs::statistics(const LayerInputView& view) const {
  return InputStatistics(results_.at(summary_key(view)));
}

Constant LayerInputs::products(const LayerInputView& view) const {
  return results_.at(products_key(view))[0];
}

}  // namespace bitwright
