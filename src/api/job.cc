#include "api/job.h"

#include <fstream>

#include "api/job_files.h"
#include "base/float_mode.h"
#include "base/memory_limit.h"
#include "bitwright/session.h"
#include "cluster/checkpoint.h"
#include "io/onnx.h"
#include "quantize/plan/plan.h"
#include "quantize/stream/spool.h"
#include "runtime/engine.h"
#include "runtime/load.h"

namespace bitwright {
namespace {

template <class... Values>
std::uint64_t digest_of(const Values&... values) {
  return Digest().add(to_bytes(values...)).value();
}

void add_tensor(Digest& digest, const Tensor& tensor) {
  digest.add(to_bytes(tensor.dtype(), tensor.shape())).add(std::span(tensor.bytes(), tensor.byte_size()));
}

// Reads a generator to its end, and gives a way to make others that yield the very same arrays.
std::function<Data()> record_generator(const Data& data, std::vector<ValueInfo> inputs) {
  for (ValueInfo& input : inputs) input.shape.reset();  // so that no array is cut to fit
  const auto items = std::make_shared<Spool>();
  const auto keep = [&](const Batch& batch) { items->add(batch); };
  data.for_each(inputs, keep, Stacks::whole);
  return [items] {
    return Data::from_function([items, next = Index{0}]() mutable -> std::optional<TensorMap> {
      if (next == items->size()) return std::nullopt;
      return items->read(next++).arrays;
    });
  };
}

// Contents are read, never paths or dates: each machine may have its own copy.
class IdentityReader {
 public:
  /// Data that can be read only once is replaced in `options` by a recording.
  IdentityReader(const std::filesystem::path& path, QuantizeOptions& options)
      : path_(path), options_(options), model_(load_model(path)) {}

  JobIdentity read() {
    JobIdentity identity = {
        {"version of bitwright", digest_of(version())},
        {"instruction set (which BITWRIGHT_ISA can lower)", digest_of(instruction_set())},
        {"model", model_digest()},
        {"calibration data", data_digest(options_.calib)},
        {"evaluation data", data_digest(options_.eval)},
        {"target", target_digest()},
    };
    if (options_.budget.empty()) {
      identity["plan"] = digest_of(load_plan(options_.plan).toml);
    } else {
      identity["budget"] = budget_digest();
      identity["cost to minimize"] = digest_of(options_.minimize);
    }
    return identity;
  }

 private:
  void report_progress() const {
    if (options_.progress) options_.progress("identifying the job", 0, 0);
  }

  void add_file(Digest& digest, const std::filesystem::path& path) const {
    std::ifstream file(path, std::ios::binary);
    std::string piece(1 << 20, '\0');
    while (file.read(piece.data(), std::ssize(piece)).gcount() > 0) {
      digest.add(std::string_view(piece).substr(0, file.gcount()));
      report_progress();
    }
    if (!file.eof()) fail("{}: cannot read", path.string());
  }

  std::uint64_t model_digest() const {
    Digest digest;
    add_file(digest, path_);
    if (model_.file_bytes == std::filesystem::file_size(path_)) return digest.value();
    // The weights are in other files.
    const auto add_constant = [&](const Constant& constant) {
      constant.for_each_band([&](Index /*first*/, const Tensor& rows) { add_tensor(digest, rows); });
      report_progress();
    };
    const auto add_graph = [&](const Graph& graph) {
      for (const auto& [name, constant] : graph.constants) add_constant(constant);
      for (const Node& node : graph.nodes) {
        for (const auto& [key, attribute] : node.attributes) {
          if (const auto* const constant = std::get_if<Constant>(&attribute)) add_constant(*constant);
        }
      }
    };
    const Model stored = read_onnx(path_);
    for_each_graph(stored.graph, add_graph);
    for (const Function& function : stored.functions) for_each_graph(function.body, add_graph);
    return digest.value();
  }

  std::uint64_t data_digest(std::optional<Data>& data) {
    if (!data) return 0;
    const std::vector<ValueInfo>& inputs = model_.graph.inputs;
    Data source = *data;
    if (!data->count(inputs)) {
      const std::function<Data()> replay = record_generator(*data, inputs);
      source = replay();
      data = replay();
    }
    Digest digest;
    source.for_each(inputs, [&](const Batch& batch) {
      // Some observers take a file in one piece, so a sample's place in its file counts.
      digest.add(batch.origin.substr(std::min(batch.origin.rfind(", sample"), batch.origin.size())));
      for (const auto& [name, array] : batch.arrays) add_tensor(digest, array);
      if (sample_.empty()) sample_ = batch.arrays;
      report_progress();
    });
    return digest.value();
  }

  std::uint64_t target_digest() const {
    std::error_code absent;
    if (!std::filesystem::is_regular_file(options_.target, absent)) return digest_of(options_.target);
    Digest digest;
    add_file(digest, options_.target);
    return digest.value();
  }

  std::uint64_t budget_digest() const {
    Digest digest;
    for (const Budget& budget : options_.budget) {
      digest.add(to_bytes(budget.metric, budget.value));
      if (budget.function && !sample_.empty()) digest.add(probe(budget));
    }
    return digest.value();
  }

  // A function cannot be read, so it is known by its scores for outputs with a little and a lot of error.
  Bytes probe(const Budget& budget) const {
    ThreadPool pool(options_.threads);
    TensorMap reference;
    with_context(path_.string(), [&] { Engine(model_.graph, pool).run(sample_, reference); });
    std::vector<double> scores;
    for (const float error : {0.01F, 0.5F}) {
      TensorMap disturbed;
      for (const auto& [name, output] : reference) {
        Tensor& copy = disturbed[name] = output.clone();
        if (copy.dtype() != DType::f32) continue;
        int phase = 0;
        for (float& value : copy.values<float>()) {
          value *= 1 + error * static_cast<float>(phase - 1);
          phase = (phase + 1) % 3;
        }
      }
      scores.push_back(budget.function(reference, disturbed));
    }
    return to_bytes(scores);
  }

  const std::filesystem::path& path_;
  QuantizeOptions& options_;
  Model model_;
  TensorMap sample_;
};

void require_one_job(Ranks& ranks, const JobIdentity& identity) {
  const std::vector<Bytes> all = ranks.gather(identity_bytes(identity));
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    const std::vector<std::string> parts = differing_parts(identity, all[rank]);
    if (!parts.empty())
      fail("rank {} differs from rank 0 in its {}; every rank needs the same", rank, join(parts));
  }
}

// Only rank 0 measures times, so its threads and its limit bind a checkpoint but not the other ranks.
JobIdentity with_timing(JobIdentity identity, const QuantizeOptions& options) {
  if (!options.budget.empty() && options.minimize != "size") {
    identity["number of threads"] = ThreadPool(options.threads).threads();
    identity["memory limit"] = memory_limit();
  }
  return identity;
}

// Every rank finds that a budget cannot be met. The others must not get there first and report a failure.
Report leave_refusal_to_first(Ranks& ranks, FunctionRef<Report()> work) {
  try {
    return work();
  } catch (const BudgetNotMet&) {
    if (!ranks.is_first()) ranks.disband();
    throw;
  }
}

// A rank that waits repeats its last progress, which gives the caller its chance to cancel.
class LastProgress {
 public:
  explicit LastProgress(Progress progress) : progress_(std::move(progress)) {}

  void report(std::string_view stage, Index done, Index total) {
    stage_ = stage;
    done_ = done;
    total_ = total;
    repeat();
  }
  void repeat() const {
    if (progress_) progress_(stage_, done_, total_);
  }

 private:
  Progress progress_;
  std::string stage_ = "starting";
  Index done_ = 0;
  Index total_ = 0;
};

}  // namespace

void check_job_files(const std::filesystem::path& model, const std::filesystem::path& output,
                     const QuantizeOptions& options, const std::filesystem::path& external_data) {
  JobFiles outputs;
  outputs.add("the model to write", output);
  outputs.add("the weights of the model to write", external_data);
  outputs.add("the saved plan", options.save_plan);
  outputs.add("the report", options.report);
  outputs.add("the checkpoint", options.checkpoint);
  require_apart(outputs, [&](JobFiles& inputs) {
    inputs.add_model("the model to quantize", model);
    if (options.budget.empty()) inputs.add_plan(options.plan);
    if (options.calib) inputs.add_data("calibration data", *options.calib);
    if (options.eval) inputs.add_data("evaluation data", *options.eval);
    inputs.add("the target", options.target);
  });
  for (const std::filesystem::path& path : {output, external_data, options.save_plan, options.report}) {
    if (!path.empty()) require_writable(path);
  }
}

Report run_job(detail::Cluster* cluster, const std::filesystem::path& model,
               const std::filesystem::path& output, const QuantizeOptions& options,
               FunctionRef<Report(const QuantizeOptions&, Trials&)> work) {
  const FloatScope standard_floats;
  LastProgress last(options.progress);
  Ranks ranks(cluster, [&] { last.repeat(); });
  QuantizeOptions own = options;
  own.progress = [&](std::string_view stage, Index done, Index total) {
    ranks.check();
    last.report(stage, done, total);
  };

  if (ranks.is_first()) {
    check_job_files(model, output, options);
  } else {
    own.save_plan.clear();
    own.report.clear();
  }

  std::optional<Checkpoint> checkpoint;
  if (ranks.size() > 1 || !options.checkpoint.empty()) {
    const JobIdentity identity = IdentityReader(model, own).read();
    require_one_job(ranks, identity);
    if (ranks.is_first() && !options.checkpoint.empty())
      checkpoint.emplace(options.checkpoint, with_timing(identity, options));
    ranks.broadcast({});  // no rank starts on a job that is refused
  }

  // While trials run, another thread listens to the ranks, so their progress must not.
  Trials trials(ranks, checkpoint ? &*checkpoint : nullptr,
                [&](std::string_view stage, Index done, Index total) { last.report(stage, done, total); });
  try {
    return leave_refusal_to_first(ranks, [&] { return work(own, trials); });
  } catch (const Ranks::Dismissed&) {
    return {};
  } catch (const Error&) {
    if (checkpoint) checkpoint->remove_if_new_and_empty();
    throw;
  }
}

}  // namespace bitwright
