#include "quantize/algorithms/tuner.h"

#include <algorithm>

#include "quantize/algorithms/edits.h"
#include "quantize/algorithms/inputs.h"
#include "quantize/algorithms/rounding.h"
#include "quantize/algorithms/smoothing.h"
#include "quantize/layers/weights.h"
#include "quantize/plan/stored_matrix.h"

namespace bitwright {
namespace {

bool wants_statistics(const Annotation& annotation) { return annotation.algorithms.needs_data(); }

bool wants_ranges(const Annotation& annotation) {
  return annotation.has_calibrated_inputs() || annotation.has_calibrated_outputs();
}

// Spells all that `choose_smoothing` depends on.
std::string smoothing_key(const Annotation& annotation, const LayerInputView& view) {
  Algorithms smoothing = annotation.algorithms;
  smoothing.clip = smoothing.weighted_scales = smoothing.gptq = false;
  return text("{} smoothed for {} by {} with {}", view.key, to_string(annotation.weights),
              to_string(annotation.activations), smoothing.toml());
}

// One weight to be rounded.
struct RoundingJob {
  const TunedLayer* layer;
  Weight* weight;
  const LayerInputView* view;  // null if the algorithms need no data
  std::string name;            // of the weight, in the float graph

  const Annotation& annotation() const { return *layer->annotation; }
  bool chooses_codes() const { return annotation().algorithms.chooses_codes(); }

  // Spells all that the result depends on.
  std::string key() const {
    Digest factors;
    factors.add(std::as_bytes(std::span(layer->input_factors)))
        .add(std::as_bytes(std::span(layer->output_factors)));
    return text("{} in {} with {} and factors {}", name, to_string(annotation().weights),
                annotation().algorithms.toml(), factors.value());
  }
};

ChosenCodes chosen_codes(const RoundingJob& job, std::span<const Constant> parts) {
  const Annotation& annotation = job.annotation();
  const Format& format = annotation.weights;
  const PackedMatrix packed = with_parts(format, stored_matrix(annotation, *job.weight), parts);
  const Shape shape = rows_first(*job.weight).shape();
  const bool has_taps = annotation.layer.kernel == Layer::Kernel::conv;
  return {packed,
          has_taps ? matrix_to_weights(format, packed.decoded(), shape) : packed.decoded().reshaped(shape)};
}

}  // namespace

class Tuner::State {
 public:
  State(Graph graph, Samples samples, Workspace& workspace)
      : graph_(std::move(graph)),
        samples_(std::move(samples)),
        workspace_(workspace),
        calibrator_(workspace),
        results_(workspace) {}

  Calibrator& calibrator() { return calibrator_; }

  Needs needs(std::span<const Annotation> layers) {
    Needs needs;
    for (const Annotation& annotation : layers) {
      const Algorithms& algorithms = annotation.algorithms;
      if (algorithms.is_empty()) continue;
      const LayerInputView* const view = algorithms.needs_statistics() ? &view_of(annotation) : nullptr;
      const bool has_products = view != nullptr && algorithms.gptq;
      // A rotation makes two more copies of the products.
      const Index copies = !has_products ? 0 : view->groups + (annotation.weights.hadamard ? 2 : 0);
      const std::size_t sums = view != nullptr ? InputSums::bytes(*view, has_products) : 0;
      const std::size_t rounding =
          rounding_bytes(annotation.layer.weight_count(), has_products ? view->depth() : 0, copies,
                         workspace_.pool.threads());
      // A message is copied several times on its way to the other ranks.
      constexpr std::size_t kCopiesOfMessage = 6;
      needs.watching = std::max(needs.watching, sums);
      if (workspace_.ranks.size() > 1) needs.rounding = std::max(needs.rounding, kCopiesOfMessage * sums);
      needs.rounding = std::max(needs.rounding,
                                rounding + (algorithms.smooths() ? 4 * InputSums::bytes(*view, false) : 0));
    }
    return needs;
  }

  void gather(std::span<const Annotation> layers) {
    if (!samples_ && passes(layers) > 0) fail("this plan needs calibration data");
    if (std::ranges::any_of(layers, wants_statistics)) {
      inputs().gather(layers, samples_, Calibrator::stacks(layers));
      choose_factors(layers);
    }
    observe_ranges(layers);
  }

  Scalings apply(Graph& graph, Annotations& annotations) {
    std::vector<TunedLayer> layers;
    std::vector<std::string> observed_as;
    layers.reserve(annotations.layers.size());
    std::vector<RoundingJob> jobs;
    for (Annotation& annotation : annotations.layers) {
      drop_without_statistics(annotation, annotations.warnings);
      const TunedLayer& layer = layers.emplace_back(TunedLayer{&annotation, factors_of(annotation)});
      observed_as.push_back(layer.input_factors.empty() ? ""
                                                        : smoothing_key(annotation, view_of(annotation)));
      add_jobs(layer, jobs);
    }
    apply_smoothing(graph, annotations, layers);
    round_weights(graph, jobs);
    Calibrator::Aliases aliases;
    for (std::size_t i = 0; i < layers.size(); ++i) {
      if (!observed_as[i].empty()) aliases[annotations.layers[i].layer.inputs[0].value] = observed_as[i];
    }
    return calibrator_.scalings(annotations, aliases);
  }

 private:
  LayerInputs& inputs() {
    if (!inputs_) inputs_ = std::make_unique<LayerInputs>(graph_, workspace_);
    return *inputs_;
  }
  const LayerInputView& view_of(const Annotation& annotation) { return inputs().of(annotation.layer).view; }

  void choose_factors(std::span<const Annotation> layers) {
    std::vector<std::string> keys;
    std::vector<const Annotation*> askers;
    for (const Annotation& annotation : layers) {
      if (!annotation.algorithms.smooths()) continue;
      keys.push_back(smoothing_key(annotation, view_of(annotation)));
      askers.push_back(&annotation);
    }
    results_.compute("smoothing", keys, [&](std::size_t place) -> std::vector<Tensor> {
      const auto& [view, readers] = inputs().of(askers[place]->layer);
      std::vector<float> factors;
      if (inputs().has_evidence(view, askers[place]->algorithms))
        factors = choose_smoothing(*askers[place], view, inputs().statistics(view), readers);
      return {Tensor::from({std::ssize(factors)}, factors)};
    });
  }

  std::vector<float> factors_of(const Annotation& annotation) {
    if (!annotation.algorithms.smooths()) return {};
    const Tensor factors = results_.at(smoothing_key(annotation, view_of(annotation)))[0].load();
    return {factors.values<float>().begin(), factors.values<float>().end()};
  }

  // A smoothed input is observed on a branch of the float graph, under the name of its smoothing.
  void observe_ranges(std::span<const Annotation> layers) {
    std::vector<Annotation> observed;
    std::ranges::copy_if(layers, std::back_inserter(observed), wants_ranges);
    if (observed.empty()) return;
    std::unordered_multimap<std::string, Annotation*> smoothed;
    for (Annotation& annotation : observed) {
      if (annotation.has_calibrated_inputs() && !factors_of(annotation).empty())
        smoothed.emplace(annotation.layer.nodes[0], &annotation);
    }
    Graph graph = graph_;
    insert_branches(graph, smoothed);
    calibrator_.observe(graph, observed, samples_);
  }

  // An editor would drop them, as nothing reads them until they are watched. `layers` are by first node.
  void insert_branches(Graph& graph, const std::unordered_multimap<std::string, Annotation*>& layers) {
    std::vector<Node> nodes;
    for (Node& node : graph.nodes) {
      edit_subgraphs(node, [&](Graph& subgraph) { insert_branches(subgraph, layers); });
      for (auto [each, end] = layers.equal_range(node_id(node)); each != end; ++each) {
        Annotation& annotation = *each->second;
        const std::string name = smoothing_key(annotation, view_of(annotation));
        const std::string factors = name + ": its factors";
        if (graph.constants.emplace(factors, input_multipliers(annotation.layer, factors_of(annotation)))
                .second)
          nodes.push_back({"Mul", {annotation.layer.inputs[0].value, factors}, {name}});
        annotation.layer.inputs[0].value = name;
      }
      nodes.push_back(std::move(node));
    }
    graph.nodes = std::move(nodes);
  }

  void drop_without_statistics(Annotation& annotation, std::vector<std::string>& warnings) {
    if (!wants_statistics(annotation) || inputs().has_evidence(view_of(annotation), annotation.algorithms))
      return;
    warnings.push_back(
        text("layer \"{}\": the samples gave its input no values, or NaN or infinity, so the "
             "algorithms that need them were left out",
             annotation.layer.name));
    annotation.algorithms = {.clip = annotation.algorithms.clip || annotation.algorithms.weighted_scales};
  }

  void add_jobs(const TunedLayer& layer, std::vector<RoundingJob>& jobs) {
    Annotation& annotation = *layer.annotation;
    const Algorithms& algorithms = annotation.algorithms;
    if (annotation.weights.is_f32() || !(algorithms.chooses_codes() || algorithms.bias_correction)) return;
    for (Weight& weight : annotation.layer.weights) {
      jobs.push_back({&layer, &weight, algorithms.needs_data() ? &view_of(annotation) : nullptr,
                      text("input {} of {}", weight.edge.input, weight.edge.node)});
    }
  }

  // The parts of the codes if they are chosen, then the bias's correction if it has one. Nothing for weights
  // that cannot be quantized, which `convert` leaves float.
  std::vector<Tensor> run_job(const RoundingJob& job) {
    const Annotation& annotation = job.annotation();
    const Format& format = annotation.weights;
    const Constant matrix = stored_matrix(annotation, *job.weight);
    if (!can_be_packed(job.weight->constant, format)) return {};
    std::optional<InputEvidence> evidence;
    if (annotation.algorithms.needs_statistics()) {
      evidence.emplace(
          InputEvidence{*job.view, inputs().statistics(*job.view), {}, job.layer->input_factors});
      if (annotation.algorithms.gptq) evidence->products = inputs().products(*job.view);
    }
    std::vector<Tensor> result;
    if (job.chooses_codes())
      result = choose_codes(format, matrix, annotation.algorithms, evidence ? &*evidence : nullptr,
                            workspace_.pool);
    if (annotation.algorithms.bias_correction) {
      const std::vector<Constant> parts(result.begin(), result.end());
      result.push_back(lost_means(
          matrix, parts.empty() ? PackedMatrix::of(format, matrix) : with_parts(format, matrix, parts),
          *job.view, inputs().means(*job.view), job.layer->input_factors));
    }
    return result;
  }

  void round_weights(Graph& graph, const std::vector<RoundingJob>& jobs) {
    std::vector<std::string> keys;
    for (const RoundingJob& job : jobs) keys.push_back(job.key());
    results_.compute("rounding", keys, [&](std::size_t place) {
      return with_context(text("layer \"{}\"", jobs[place].annotation().layer.name),
                          [&] { return run_job(jobs[place]); });
    });
    std::unordered_map<std::string, std::pair<Layer*, Constant>> corrections;
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      const std::vector<Constant>& result = results_.at(keys[i]);
      if (result.empty()) continue;
      Annotation& annotation = *jobs[i].layer->annotation;
      if (jobs[i].chooses_codes())
        jobs[i].weight->chosen = std::make_shared<const ChosenCodes>(chosen_codes(jobs[i], result));
      if (annotation.algorithms.bias_correction)
        corrections.emplace(annotation.layer.nodes[0], std::pair(&annotation.layer, result.back()));
    }
    if (corrections.empty()) return;
    edit_nodes(graph, [&](Editor& editor, const Node& node) {
      const auto found = corrections.find(node_id(node));
      if (found != corrections.end()) add_to_bias(editor, *found->second.first, found->second.second.load());
    });
  }

  Graph graph_;
  Samples samples_;
  Workspace& workspace_;
  Calibrator calibrator_;
  std::unique_ptr<LayerInputs> inputs_;
  SharedResults results_;  // smoothing factors and roundings
};

Tuner::Tuner(Graph graph, Samples samples, Workspace& workspace)
    : state_(std::make_unique<State>(std::move(graph), std::move(samples), workspace)) {}

Tuner::~Tuner() = default;

int Tuner::passes(std::span<const Annotation> layers) {
  return (std::ranges::any_of(layers, wants_statistics) ? 1 : 0) +
         (std::ranges::any_of(layers, wants_ranges) ? 1 : 0);
}

Tuner::Needs Tuner::needs(std::span<const Annotation> layers) const { return state_->needs(layers); }

void Tuner::gather(std::span<const Annotation> layers) { state_->gather(layers); }

void Tuner::forget_ranges() { state_->calibrator().forget(); }

Scalings Tuner::apply(Graph& graph, Annotations& annotations) { return state_->apply(graph, annotations); }

void tune_without_data(Graph& graph, Annotations& annotations) {
  if (std::ranges::all_of(annotations.layers, &Algorithms::is_empty, &Annotation::algorithms)) return;
  ThreadPool pool(1);
  Ranks ranks;
  Workspace workspace{pool, ranks};
  Tuner({}, nullptr, workspace).apply(graph, annotations);
}

}  // namespace bitwright
