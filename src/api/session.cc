#include "bitwright/session.h"

#include <algorithm>
#include <condition_variable>

#include "base/at_scope_end.h"
#include "base/cpu.h"
#include "base/float_mode.h"
#include "base/fork.h"
#include "base/memory_limit.h"
#include "quantize/export/export.h"
#include "quantize/plan/engine_warnings.h"
#include "quantize/plan/plan_summary.h"
#include "runtime/engine.h"
#include "runtime/load.h"
#include "runtime/residency/residency.h"

namespace bitwright {
namespace {

// The source under a plan. Its weights are recipes, so it is small.
struct PlannedGraph {
  std::shared_ptr<const Graph> graph;
  std::vector<std::string> warnings;
  std::string summary;
  std::uint64_t opening_bytes = 0;  // the resident memory that making it took, under a limit
};

std::optional<Plan> find_session_plan(const std::string& name) {
  return name.empty() ? std::nullopt : std::optional(load_plan(name));
}

// Calls `work` under the limit, and returns the least resident memory in which it could have been done.
std::uint64_t memory_to_do(const std::shared_ptr<MemoryAccount>& account, FunctionRef<void()> work) {
  const FloatScope standard_floats;
  if (account->limit == 0) {
    work();
    return 0;
  }
  Residency no_weights(account);
  const Residency::Turn turn(no_weights, Residency::Turn::Company::none);
  std::uint64_t process = std::min(fixed_memory(), account->process_bytes.load());
  const std::uint64_t peak = [&] {
    MemoryMeter meter;
    work();
    return meter.peak();
  }();
  // The quick measure counts other sessions' idle activations, which would make way.
  if (process + peak + kMemoryHeadroom > account->limit)
    process = std::min(process, fixed_memory(/*exactly=*/true));
  return process + peak;
}

}  // namespace

// Every call delays forks, so a child finds the session between calls, with no lock held.
class Session::State {
 public:
  State(const std::filesystem::path& path, const SessionOptions& options)
      : file(path.string()),
        pool(options.threads),
        account(std::make_shared<MemoryAccount>(options.memory_limit)) {
    const ForkDelay no_fork;
    const std::optional<Plan> plan = find_session_plan(options.plan);
    const std::uint64_t reading_bytes =
        memory_to_do(account, [&] { source = std::make_shared<const Model>(load_model(path)); });
    planned_ = apply(plan);
    planned_.opening_bytes = std::max(planned_.opening_bytes, reading_bytes);
    if (options.load) load(nullptr);
  }

  /// Lends `body` the engine, loading it if need be. Any number of threads may be in it.
  void with_engine(const TensorMap* inputs, FunctionRef<void(const Engine&)> body) {
    const ForkDelay no_fork;
    std::unique_lock door(door_);
    if (!engine_) load(inputs);
    std::unique_lock lock(mutex_);
    ++users_;
    lock.unlock();
    door.unlock();
    const AtScopeEnd leave([&] {
      const std::scoped_lock relock(mutex_);
      if (--users_ == 0) unused_.notify_all();
    });
    with_context(file, [&] { body(*engine_); });
  }

  void unload() {
    const ForkDelay no_fork;
    const std::scoped_lock door(door_);
    if (!engine_) return;
    const std::unique_ptr<const Engine> old = replace_engine(nullptr);
    account->evictions += old->loaded_weights();
    was_unloaded_ = true;
  }

  void set_plan(const std::string& name) {
    const ForkDelay no_fork;
    PlannedGraph planned = apply(find_session_plan(name));
    const std::scoped_lock door(door_);
    if (engine_) replace_engine(make_engine(planned, nullptr));
    const std::scoped_lock lock(mutex_);
    planned_ = std::move(planned);
  }

  bool is_loaded() const {
    const ForkDelay no_fork;
    const std::scoped_lock lock(mutex_);
    return engine_ != nullptr;
  }

  PlannedGraph planned() const {
    const ForkDelay no_fork;
    const std::scoped_lock lock(mutex_);
    return planned_;
  }

  const std::string file;
  ThreadPool pool;
  const std::shared_ptr<MemoryAccount> account;
  std::shared_ptr<const Model> source;

 private:
  PlannedGraph apply(const std::optional<Plan>& plan) const {
    return with_context(file, [&] {
      PlannedGraph planned{{source, &source->graph}, engine_warnings(source->graph)};
      if (!plan) return planned;
      planned.opening_bytes = memory_to_do(account, [&] {
        Model model = *source;
        Annotations annotations;
        std::ranges::move(apply_plan(model, *plan, &annotations), std::back_inserter(planned.warnings));
        planned.graph = std::make_shared<const Graph>(std::move(model.graph));
        planned.summary = summarize_plan(plan->name, annotations);
      });
      return planned;
    });
  }

  std::unique_ptr<const Engine> make_engine(const PlannedGraph& planned, const TensorMap* inputs) {
    return with_context(file, [&] {
      const FloatScope standard_floats;
      const ThreadMemoryLimit limit(account->limit);
      auto engine = std::make_unique<const Engine>(*planned.graph, pool, account);
      engine->load(inputs, planned.opening_bytes);
      return engine;
    });
  }

  void load(const TensorMap* inputs) {
    replace_engine(make_engine(planned_, inputs));
    if (was_unloaded_) account->reloads += engine_->loaded_weights();
  }

  // Returns the old one, once nothing runs on it.
  std::unique_ptr<const Engine> replace_engine(std::unique_ptr<const Engine> engine) {
    std::unique_lock lock(mutex_);
    unused_.wait(lock, [&] { return users_ == 0; });
    return std::exchange(engine_, std::move(engine));
  }

  // A run passes the door, and whoever changes the engine or the plan holds it shut, so a stream of runs
  // cannot keep them waiting. Changing either takes both locks, and reading takes one.
  std::mutex door_;
  mutable std::mutex mutex_;
  std::condition_variable unused_;
  int users_ = 0;
  bool was_unloaded_ = false;
  PlannedGraph planned_;
  std::unique_ptr<const Engine> engine_;
};

Session::Session(const std::filesystem::path& model, const SessionOptions& options)
    : state_(std::make_unique<State>(model, options)) {}
Session::Session(Session&& other) noexcept = default;
Session& Session::operator=(Session&& other) noexcept = default;
Session::~Session() = default;

const std::vector<ValueInfo>& Session::get_inputs() const { return state_->source->graph.inputs; }
const std::vector<ValueInfo>& Session::get_outputs() const { return state_->source->graph.outputs; }
int Session::threads() const { return state_->pool.threads(); }
std::vector<std::string> Session::warnings() const { return state_->planned().warnings; }

void Session::unload() {
  state_->unload();
  trim_heap();
}

void Session::load() {
  state_->with_engine(nullptr, [](const Engine&) {});
}

bool Session::is_loaded() const { return state_->is_loaded(); }
void Session::set_plan(const std::string& plan) { state_->set_plan(plan); }
std::string Session::plan_summary() const { return state_->planned().summary; }

MemoryStats Session::memory_stats() const {
  const MemoryAccount& account = *state_->account;
  MemoryStats stats{
      .resident_bytes = resident_bytes(), .evictions = account.evictions, .reloads = account.reloads};
  stats.peak_bytes = std::max(peak_resident_bytes(), stats.resident_bytes);
  if (account.limit == 0) return stats;
  stats.limit_bytes = account.limit;
  stats.free_bytes = account.limit - std::min(account.limit, stats.resident_bytes);
  return stats;
}

std::vector<Tensor> Session::run(const std::vector<std::string>& output_names,
                                 const TensorMap& inputs) const {
  const std::vector<ValueInfo>& declared = get_outputs();
  for (const std::string& name : output_names) {
    if (std::ranges::find(declared, name, &ValueInfo::name) != declared.end()) continue;
    std::vector<std::string> all_names;
    all_names.reserve(declared.size());
    for (const ValueInfo& output : declared) all_names.push_back(output.name);
    fail("{}: the model has no output \"{}\"; it gives {}", state_->file, name, join(all_names));
  }
  TensorMap outputs;
  run_into(inputs, outputs);
  std::vector<Tensor> results;
  results.reserve(declared.size());
  for (const std::string& name : output_names) results.push_back(outputs.at(name));
  if (!output_names.empty()) return results;
  for (const ValueInfo& output : declared) results.push_back(outputs.at(output.name));
  return results;
}

void Session::run_into(const TensorMap& inputs, TensorMap& outputs) const {
  state_->with_engine(&inputs, [&](const Engine& engine) { engine.run(inputs, outputs); });
}

std::vector<StepTime> detail::Profiler::run(const Session& session, const TensorMap& inputs, int runs) {
  std::vector<StepTime> times;
  session.state_->with_engine(&inputs, [&](const Engine& engine) { times = engine.profile(inputs, runs); });
  return times;
}

std::string instruction_set() { return std::string(isa_name(active_isa())); }

std::string version() { return BITWRIGHT_VERSION; }

}  // namespace bitwright
