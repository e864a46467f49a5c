#include "api/report_file.h"

#include <algorithm>

#include "base/memory_limit.h"
#include "quantize/export/export.h"
#include "report/page.h"
#include "runtime/load.h"

namespace bitwright {
namespace {

// Each is written, to be measured as a user would get it. That is not worth it for a very large model.
constexpr std::array kPlansToCompare = {"bf16", "int16", "int8", "int4"};
constexpr std::uint64_t kMostBytesToCompare = 1'000'000'000;

// The plan that made `other` finds its layers that have no weights, such as attentions.
Plan plan_that_made(const Model& other) {
  const auto saved = other.metadata.find(kPlanKey);
  try {
    return saved != other.metadata.end() ? parse_plan("saved", saved->second) : Plan();
  } catch (const Error&) {
    return {};  // as from a later version; the layers with weights are still found
  }
}

bool has_calibrated_scales(const Graph& graph) {
  bool found = false;
  for_each_node(graph, [&](const Node& node) { found |= node.is("QuantizeLinear"); });
  return found;
}

// A reference that is itself quantized has calls, which no pattern matches.
void add_calls(const Graph& graph, Annotations& annotations) {
  for_each_node(graph, [&](const Node& node) {
    if (node.domain != kFileDomain || node.op == "Round" || node.op == "Decode") return;
    const std::string path = module_path(node);
    const std::string& id = node_id(node);
    annotations.layers.push_back({.layer = {.name = path.empty() ? id : path,
                                            .nodes = {id},
                                            .inputs = {{id, 0, node.inputs[0]}},
                                            .output = id},
                                  .pattern = node.op == "Linear" ? "linear"
                                             : node.op == "Conv" ? "conv"
                                                                 : "attention"});
  });
}

// For each of `layers`, the entry of `known` with its name, or null. Namesakes pair up in order.
template <class Named>
std::vector<const Named*> match_by_name(const std::vector<LayerPlan>& layers,
                                        const std::vector<Named>& known) {
  std::multimap<std::string_view, const Named*> unmatched;
  for (const Named& each : known) unmatched.emplace(each.name, &each);
  std::vector<const Named*> matches;
  for (const LayerPlan& layer : layers) {
    const auto [first, end] = unmatched.equal_range(layer.name);
    matches.push_back(first != end ? first->second : nullptr);
    if (first != end) unmatched.erase(first);
  }
  return matches;
}

}  // namespace

class ReportFile::Writer {
 public:
  Writer(ReportFile& file, const std::filesystem::path& reference, const std::filesystem::path& other)
      : file_(file), reference_(reference), other_(other), pool_(file.threads_) {
    with_context(file.path_.string(), [&] { file.staging_.emplace(file.path_); });
  }

  void write(const Report& report) {
    page_.report = report;
    measure(report.calibration_samples > 0);
    const std::vector<const LayerPlan*> applied = match_by_name(page_.layers, report.layers);
    for (std::size_t i = 0; i < applied.size(); ++i) {
      if (applied[i] != nullptr) page_.layers[i] = *applied[i];
    }
    save();
  }

  void write(const Comparison& comparison) {
    page_.is_comparison = true;
    page_.report.evaluation_samples = comparison.samples;
    page_.report.outputs = comparison.outputs;
    page_.report.warnings = comparison.warnings;
    measure(std::nullopt);
    const std::vector<const Accuracy*> on_all_samples = match_by_name(page_.layers, comparison.layers);
    for (std::size_t i = 0; i < on_all_samples.size(); ++i) {
      if (on_all_samples[i] != nullptr) page_.measured.layers[i].total = *on_all_samples[i];
    }
    save();
  }

 private:
  void report_progress() {
    is_cancelled_ = true;  // unless the caller returns
    if (file_.progress_) file_.progress_("measuring for the report", 0, 0);
    is_cancelled_ = false;
  }

  // A part that fails is left out with a note: it must not cost the user a model that took hours to find.
  void attempt(std::string_view part, FunctionRef<void()> body) {
    try {
      body();
    } catch (const Error& error) {
      if (is_cancelled_) throw;
      page_.notes.push_back(text("{} could not be measured: {}", part, error.what()));
    }
  }

  void measure(std::optional<bool> was_calibrated) {
    report_progress();
    const Model other = load_model(other_);
    const Plan plan = plan_that_made(other);
    Graph reference = load_model(reference_).graph;
    if (!page_.is_comparison) apply_preparation(reference, plan.preparation);
    Annotations annotations =
        annotate(reference, plan, was_calibrated.value_or(has_calibrated_scales(other.graph)));
    add_calls(reference, annotations);
    std::vector<Layer> layers;
    for (Annotation& each : annotations.layers) {
      page_.layers.push_back(
          {.name = each.layer.name, .pattern = each.pattern, .weight_count = each.layer.weight_count()});
      layers.push_back(std::move(each.layer));
    }

    const auto make_study = [&](std::vector<Batch> batches) {
      study_.emplace(reference_, reference, layers, std::move(batches), pool_, [this] { report_progress(); });
    };
    attempt("The layers", [&] { make_study(file_.batches_.take()); });
    if (!study_) make_study({});
    measure_other(*study_, other.graph);
    if (!page_.report.search) measure_fixed_plans(*study_);
  }

  void measure_other(const Study& study, const Graph& graph) {
    page_.threads = pool_.threads();
    page_.studied_samples = study.samples();
    page_.reference = study.reference_figures();
    page_.reference.name = reference_.filename().string();
    ModelFigures& figures = page_.measured;
    figures.name = other_.filename().string();
    figures.layers.resize(study.layers().size());
    study.add_footprints(other_, graph, figures);
    for (std::size_t i = 0; i < figures.layers.size(); ++i) {
      const Footprint stored = figures.layers[i].footprint.value_or(Footprint());
      page_.layers[i].weights = stored.weights;
      page_.layers[i].activations = stored.activations;
    }
    attempt("Times", [&] { study.add_outputs_and_times(graph, figures); });
    attempt("Errors after each layer", [&] { study.add_total_errors(graph, figures); });
    attempt("Each layer's own error", [&] { study.add_own_errors(graph, figures); });
    attempt("Histograms", [&] { page_.distributions = worst_distributions(study, graph, figures); });
  }

  void measure_fixed_plans(const Study& study) {
    if (study.samples() == 0) return;
    if (page_.reference.bytes > kMostBytesToCompare || memory_limit() > 0) {
      page_.notes.emplace_back(
          "The built-in plans are not tried on a model over 1 GB, or under a memory limit.");
      return;
    }
    for (const char* const plan : kPlansToCompare)
      attempt(text("The plan {}", plan), [&] { page_.fixed_plans.push_back(measure_plan(study, plan)); });
  }

  ModelFigures measure_plan(const Study& study, const std::string& plan) {
    const StagingFolder scratch(file_.path_);
    QuantizeOptions options;
    options.plan = plan;
    options.threads = file_.threads_;
    options.progress = [this](std::string_view, Index, Index) { report_progress(); };
    quantize(reference_, scratch.file(), options);
    const Graph graph = load_model(scratch.file()).graph;
    ModelFigures figures{.name = plan, .layers = std::vector<LayerFigures>(study.layers().size())};
    study.add_footprints(scratch.file(), graph, figures);
    study.add_outputs_and_times(graph, figures);
    study.add_own_errors(graph, figures);
    return figures;
  }

  void save() const {
    with_context(file_.path_.string(), [&] {
      OutputFile(file_.staging_.value().file()).write(render_page(page_));
      file_.staging_.value().flush();
    });
  }

  ReportFile& file_;
  const std::filesystem::path& reference_;
  const std::filesystem::path& other_;
  ThreadPool pool_;
  std::optional<Study> study_;
  PageContents page_;
  bool is_cancelled_ = false;
};

void ReportFile::write(const std::filesystem::path& source, const std::filesystem::path& written,
                       const Report& report) {
  if (!path_.empty()) Writer(*this, source, written).write(report);
}

void ReportFile::write(const std::filesystem::path& reference, const std::filesystem::path& other,
                       const Comparison& comparison) {
  if (!path_.empty()) Writer(*this, reference, other).write(comparison);
}

void ReportFile::commit() const {
  if (staging_) with_context(path_.string(), [&] { staging_->commit(); });
}

}  // namespace bitwright
