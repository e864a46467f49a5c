#include "bitwright/quantize.h"

#include <algorithm>

#include "api/evaluation.h"
#include "api/job.h"
#include "api/kept_batches.h"
#include "api/report_file.h"
#include "base/float_mode.h"
#include "base/memory_limit.h"
#include "io/data_source.h"
#include "io/onnx.h"
#include "io/staged_model.h"
#include "quantize/algorithms/least_memory.h"
#include "quantize/algorithms/tuner.h"
#include "quantize/card/card_report.h"
#include "quantize/export/convert.h"
#include "quantize/export/export.h"
#include "quantize/search/search.h"
#include "rewrite/import/import.h"
#include "runtime/load.h"

namespace bitwright {
namespace {

// Data may be readable only once, so the first few calibration batches are kept to measure accuracy on.
constexpr std::size_t kMostKeptBatches = 32;
constexpr std::size_t kMostKeptBytes = 4 << 20;

bool is_quantized_node(const Node& node) {
  const std::string& op = node.op;
  return node.domain == kFileDomain || op == "DequantizeLinear" || op.ends_with("Integer") ||
         op.starts_with("QLinear");
}

class Quantization {
 public:
  Quantization(const std::filesystem::path& source, const QuantizeOptions& options, Trials& trials)
      : options_(options),
        trials_(trials),
        file_(source.string()),
        plan_(options.budget.empty() ? load_plan(options.plan) : Plan()),
        card_(find_target(options.target)),
        pool_(options.threads),
        source_(load_model(source)),
        page_(options.report, options.threads, options.progress) {}

  Report write(const std::filesystem::path& output) && {
    search_or_divide();
    std::optional<StagingFolder> staging;
    write_and_check(output, staging);
    while (search_ && !search_->accept()) write_and_check(output, staging);
    if (search_) search_->fill(report_);
    add_data_warnings();
    report_.tenstorrent = report_for_card(prepared_, annotations_, card_, sample_, report_.warnings);

    const std::unique_ptr<const StagingFolder> plan_file = stage_plan();
    search_.reset();  // the report's measurements need the memory
    page_.write(file_, staging.value().file(), report_);
    with_context(output.string(), [&] { commit_model(staging.value()); });
    if (plan_file) with_context(options_.save_plan.string(), [&] { plan_file->commit(); });
    page_.commit();
    return std::move(report_);
  }

 private:
  void report_progress(std::string_view stage, Index done, Index total) const {
    if (options_.progress) options_.progress(stage, done, total);
  }

  void add_data_warnings() {
    for (const std::optional<Data>& data : {options_.calib, options_.eval}) {
      if (!data) continue;
      std::ranges::move(Data::Source::of(*data).warnings(source_.graph.inputs),
                        std::back_inserter(report_.warnings));
    }
  }

  void search_or_divide() {
    if (!options_.budget.empty()) {
      require_memory_to_search(source_.graph, workspace_);
      divided_ = &search_.emplace(source_, options_, workspace_, trials_).samples();
    } else if (plan_.split && options_.calib) {
      divided_ = &divided_by_plan_.emplace(*options_.calib, options_.eval, source_.graph.inputs, *plan_.split,
                                           options_.progress);
      if (divided_->batches(Split::Use::calibration).size() == 0)
        fail("the calibration data holds no samples");
    }
  }

  // A search may ask for several files in turn, so each starts with a new report and a new folder.
  void write_and_check(const std::filesystem::path& output, std::optional<StagingFolder>& staging) {
    if (search_) plan_ = search_->plan();
    report_ = {.plan = plan_.name, .source_bytes = source_.file_bytes};
    page_.forget_batches();
    if (search_) page_.offer(search_->typical_batch());  // the page times its first batch
    Model model = with_context(file_, [&] { return make_model(); });
    const Samples batches = with_context(file_, [&] { return choose_measured_samples(); });
    Answers reference = with_context(file_, [&] { return Answers(source_.graph, batches, workspace_); });
    trials_.ranks().disband();
    with_context(output.string(), [&] { staging.emplace(output); });
    report_progress("writing", 0, 0);
    report_.output_bytes =
        with_context(output.string(), [&] { return write_onnx(model, staging.value().file()); });
    if (std::filesystem::exists(external_data_path(staging.value().file())))
      check_job_files(file_, output, options_, external_data_path(output));
    model = {};
    model = load_model(staging.value().file());
    with_context(file_, [&] { evaluate(batches, reference, std::move(model.graph)); });
  }

  // Null if no plan is to be saved.
  std::unique_ptr<const StagingFolder> stage_plan() const {
    if (options_.save_plan.empty()) return nullptr;
    return with_context(options_.save_plan.string(), [&] {
      auto folder = std::make_unique<const StagingFolder>(options_.save_plan);
      OutputFile(folder->file()).write(report_.search ? report_.search->plan : plan_.toml);
      folder->flush();
      return folder;
    });
  }

  // Returns the number of samples, which is at least 1.
  Index for_each_batch(const Data& data, std::string_view stage, std::string_view role,
                       FunctionRef<void(const Batch&)> visit, Stacks stacks = Stacks::split) const {
    const std::vector<ValueInfo>& inputs = source_.graph.inputs;
    const Index total = data.count(inputs, stacks).value_or(0);
    Index batches = 0;
    Index samples = 0;
    const auto take = [&](const Batch& batch) {
      visit(batch);
      samples += sample_count(inputs, batch);
      report_progress(stage, ++batches, total);
    };
    data.for_each(inputs, take, stacks);
    if (samples == 0) fail("the {} data holds no samples", role);
    return samples;
  }

  Model make_model() {
    Model model = source_;
    report_.warnings = apply_preparation(model.graph, plan_.preparation);
    prepared_ = model.graph;
    Annotations annotations = annotate(prepared_, plan_, options_.calib.has_value());
    if (!options_.calib) require_no_calibration(annotations, plan_, "give some with --calib");
    const Scalings scalings = divided_ != nullptr ? tune_on_divided(annotations) : tune(annotations);
    model.graph = prepared_;
    convert(model.graph, annotations, scalings, options_.progress);
    prepare_for_export(model, plan_);
    narrow_exact_constants(model.graph);
    report_.layers = annotations.describe();
    std::ranges::copy(annotations.warnings, std::back_inserter(report_.warnings));
    std::ranges::copy(file_warnings(annotations), std::back_inserter(report_.warnings));
    warn_if_little_changed(annotations);
    annotations_ = annotations;
    return model;
  }

  // A generator that is wanted more than once is recorded. A memory limit wants all data, for its sizes.
  Samples readable(const Data& data, Samples read, const std::string& stage, int passes) const {
    const bool is_read_again = passes > 1 || memory_limit() != 0;
    return is_read_again && !data.count(source_.graph.inputs) ? replayable(std::move(read), workspace_, stage)
                                                              : read;
  }

  Samples calibration_samples(int passes) {
    if (!options_.calib) return nullptr;
    const auto read = [this](Stacks stacks, FunctionRef<void(const Batch&)> visit) {
      const auto take = [&](const Batch& batch) {
        visit(batch);
        if (!options_.eval && report_.calibration_samples == 0) kept_.offer(batch);
      };
      report_.calibration_samples =
          for_each_batch(*options_.calib, "calibrating", "calibration", take, stacks);
    };
    return readable(*options_.calib, read, "calibrating", passes);
  }

  Samples evaluation_samples() const {
    if (!options_.eval) return nullptr;
    const auto read = [this](Stacks /*stacks*/, FunctionRef<void(const Batch&)> visit) {
      for_each_batch(*options_.eval, "checking", "evaluation", visit);
    };
    return readable(*options_.eval, read, "checking", Answers::runs_ahead(workspace_) ? 2 : 1);
  }

  // The data is read and checked, even if nothing needs it.
  Scalings tune(Annotations& annotations) {
    const int passes = Tuner::passes(annotations.layers);
    const Samples calibration = calibration_samples(passes);
    evaluation_ = evaluation_samples();
    Tuner tuner(prepared_, calibration, workspace_);
    require_memory(prepared_, annotations.layers, tuner, calibration, evaluation_, pool_.threads());
    if (calibration && passes == 0)
      calibration(Stacks::split, [](const Batch& batch) { check_sample(batch); });
    tuner.gather(annotations.layers);
    if (passes == 0) report_.calibration_samples = 0;
    return tuner.apply(prepared_, annotations);
  }

  Scalings tune_on_divided(Annotations& annotations) {
    report_.calibration_samples = divided_->sample_count(Split::Use::calibration);
    std::optional<Tuner> own;
    Tuner& tuner = search_ ? search_->tuner()
                           : own.emplace(prepared_, divided_->stream(Split::Use::calibration), workspace_);
    if (!search_) {
      require_memory(prepared_, annotations.layers, tuner, divided_->stream(Split::Use::calibration),
                     divided_->stream(Split::Use::verdict), pool_.threads());
    }
    tuner.forget_ranges();
    tuner.gather(annotations.layers);
    return tuner.apply(prepared_, annotations);
  }

  void warn_if_little_changed(const Annotations& annotations) {
    bool was_quantized = false;
    for_each_node(source_.graph, [&](const Node& node) { was_quantized |= is_quantized_node(node); });
    if (was_quantized) {
      report_.warnings.emplace_back(
          "the model is already quantized; those layers are kept as they are, and accuracy is measured "
          "against it");
    } else if (!search_ && !plan_.rules.empty() &&
               std::ranges::all_of(annotations.layers, &Annotation::is_float)) {
      report_.warnings.emplace_back("the plan quantizes no layer of this model");
    }
  }

  void evaluate(const Samples& batches, Answers& reference, Graph written) {
    report_progress("checking", 0, 0);
    Answers answers(std::move(written), batches, workspace_);
    Evaluation evaluation(source_.graph, reference, answers);
    if (batches) {
      batches(Stacks::split, [&](const Batch& batch) {
        if (sample_.empty()) sample_ = batch.arrays;
        evaluation.run_reference(batch);
        evaluation.run_written(batch);
        if (search_) search_->judge(evaluation.expected(), evaluation.found());
        page_.offer(batch);
      });
    } else if (const std::optional<Batch> batch = made_up_batch(evaluation)) {
      evaluation.run_written(*batch);
      page_.offer(*batch);
    }
    evaluation.fill(report_);
  }

  // Names them in the report. Empty stands for made-up inputs.
  Samples choose_measured_samples() {
    report_.measured_on = options_.eval    ? "evaluation samples"
                          : options_.calib ? "calibration samples"
                                           : "made-up inputs";
    if (divided_ != nullptr) return choose_divided_samples();
    if (options_.eval || !options_.calib) return evaluation_;
    return [this](Stacks /*stacks*/, FunctionRef<void(const Batch&)> visit) {
      std::ranges::for_each(kept_.batches(), visit);
    };
  }

  Samples choose_divided_samples() {
    const bool has_unseen = divided_->batches(Split::Use::verdict).size() > 0;
    if (options_.eval && !has_unseen) fail("the evaluation data holds no samples");
    if (!options_.eval && has_unseen) report_.measured_on = "held-out samples";
    const Spool& batches = divided_->batches(has_unseen ? Split::Use::verdict : Split::Use::calibration);
    return [this, &batches](Stacks /*stacks*/, FunctionRef<void(const Batch&)> visit) {
      for (Index i = 0; i < batches.size(); ++i) {
        visit(batches.read(i));
        report_progress("checking", i + 1, batches.size());
      }
    };
  }

  // A model may need its inputs to agree in ways that its file does not declare.
  std::optional<Batch> made_up_batch(Evaluation& evaluation) {
    try {
      Batch batch = Data::made_up().first(source_.graph.inputs);
      evaluation.run_reference(batch);
      return batch;
    } catch (const Error& error) {
      report_.warnings.push_back(
          text("the written file loads, but was not run, as the float model does not run on made-up inputs; "
               "give --eval ({})",
               error.what()));
      return std::nullopt;
    }
  }

  const QuantizeOptions& options_;
  Trials& trials_;
  std::string file_;
  Plan plan_;
  std::optional<Card> card_;
  ThreadPool pool_;
  Workspace workspace_{pool_, trials_.ranks(), Spill(), options_.progress};
  Model source_;
  ReportFile page_;
  std::optional<Search> search_;
  std::optional<DividedSamples> divided_by_plan_;
  const DividedSamples* divided_ = nullptr;  // by the search or by the plan; null if all samples calibrate
  Graph prepared_;                           // the float graph that the rules see
  Annotations annotations_;
  KeptBatches kept_{kMostKeptBatches, kMostKeptBytes};
  Samples evaluation_;  // of `options_.eval`, unless the samples are divided
  TensorMap sample_;    // the first batch that was measured; only its shapes stay valid
  Report report_;
};

}  // namespace

Report detail::quantize_as_rank(Cluster* cluster, const std::filesystem::path& model,
                                const std::filesystem::path& output, const QuantizeOptions& options) {
  const FloatScope standard_floats;
  const MemoryLimit limit(options.memory_limit);
  check_search_options(options);
  QuantizeOptions resolved = options;
  if (options.plan.empty() && options.budget.empty()) resolved.plan = "int8";
  return run_job(cluster, model, output, resolved, [&](const QuantizeOptions& own, Trials& trials) {
    return Quantization(model, own, trials).write(output);
  });
}

Report quantize(const std::filesystem::path& model, const std::filesystem::path& output,
                const QuantizeOptions& options) {
  return detail::quantize_as_rank(nullptr, model, output, options);
}

}  // namespace bitwright
