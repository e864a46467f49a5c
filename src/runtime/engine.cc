#include "runtime/engine.h"

#include <algorithm>
#include <limits>

#include "base/float_mode.h"
#include "runtime/lower/lower.h"
#include "runtime/residency/limited_runs.h"
#include "runtime/residency/streamed_op.h"

namespace bitwright {
namespace {

bool fits(const Tensor& tensor, const ValueInfo& declared) {
  if (tensor.dtype() != declared.dtype && declared.dtype != DType::undefined) return false;
  const auto allows = [](const Dimension& axis, Index size) { return axis.size.value_or(size) == size; };
  return !declared.shape || std::ranges::equal(*declared.shape, tensor.shape(), allows);
}

TensorType smallest_type(const ValueInfo& declared) {
  TensorType type{declared.dtype};
  for (const Dimension& axis : declared.shape.value_or(std::vector<Dimension>()))
    type.shape.push_back(axis.size.value_or(1));
  return type;
}

std::string names_of(const std::vector<ValueInfo>& values) {
  std::vector<std::string> names;
  names.reserve(values.size());
  for (const ValueInfo& value : values) names.push_back(text("\"{}\"", value.name));
  return join(names);
}

std::string describe_given(const TensorMap& given) {
  std::vector<std::string> parts;
  for (const auto& [name, tensor] : given)
    parts.push_back(text("\"{}\" {}", name, to_string(type_of(tensor))));
  return parts.empty() ? "nothing" : join(parts);
}

void bind_inputs(const std::vector<ValueInfo>& declared, const TensorMap& given,
                 std::vector<const Tensor*>& bound) {
  bound.clear();
  for (const ValueInfo& input : declared) {
    const auto found = given.find(input.name);
    if (found == given.end()) {
      fail("input \"{}\" {} is missing; found {}", input.name, to_string(input), describe_given(given));
    }
    if (!fits(found->second, input)) {
      fail("input \"{}\" must be {}, found {}", input.name, to_string(input),
           to_string(type_of(found->second)));
    }
    bound.push_back(&found->second);
  }
  if (given.size() == declared.size()) return;
  for (const auto& [name, tensor] : given) {
    if (std::ranges::count(declared, name, &ValueInfo::name) == 0) {
      fail("the model has no input \"{}\"; it takes {}", name, names_of(declared));
    }
  }
}

bool overlap(const Tensor& a, const Tensor& b) {
  if (b.size() == 0 || detail::is_cache_view(a) || detail::is_cache_view(b)) return false;
  const std::byte* const first = detail::elements_in_place(a);
  const std::byte* const second = detail::elements_in_place(b);
  return std::less()(first, second + b.byte_size()) && std::less()(second, first + a.byte_size());
}

// A caller may pass one run's output back as an input, as with a cache. That tensor is replaced, not
// overwritten.
void bind_results(const std::vector<ValueInfo>& declared, const TensorMap& inputs, TensorMap& outputs,
                  std::vector<Tensor*>& bound) {
  bound.clear();
  for (const ValueInfo& output : declared) {
    Tensor& result = outputs[output.name];
    const auto is_overlapped = [&](const auto& input) { return overlap(input.second, result); };
    if (result.size() > 0 && std::ranges::any_of(inputs, is_overlapped)) result = {};
    bound.push_back(&result);
  }
}

}  // namespace

Engine::Engine(Graph graph, ThreadPool& pool, std::shared_ptr<MemoryAccount> account)
    : Engine(Lowered{}, lower(std::move(graph)), pool, std::move(account)) {}

Engine::Engine(Lowered /*tag*/, Graph graph, ThreadPool& pool, std::shared_ptr<MemoryAccount> account)
    : inputs_(graph.inputs),
      outputs_(graph.outputs),
      pool_(pool),
      program_(make_program(std::move(graph), std::move(account))) {}

Engine::~Engine() = default;

Program Engine::make_program(Graph graph, std::shared_ptr<MemoryAccount> account) {
  if (!account) account = std::make_shared<MemoryAccount>(memory_limit());
  if (account->limit != 0) {
    limited_ = std::make_unique<LimitedRuns>(graph, std::move(account), pool_);
    return Program(graph);
  }
  const FloatScope as_when_streamed(Denormals::kept);
  const PreloadedWeights weights(graph, pool_);
  preloaded_weights_ = weights.count;
  return Program(graph);
}

// Without `inputs`, the smallest that the model takes.
std::vector<TensorType> Engine::input_types(const TensorMap* inputs) const {
  std::vector<const Tensor*> given;
  if (inputs != nullptr) bind_inputs(inputs_, *inputs, given);
  std::vector<TensorType> types;
  types.reserve(inputs_.size());
  for (std::size_t i = 0; i < inputs_.size(); ++i)
    types.push_back(inputs != nullptr ? type_of(*given[i]) : smallest_type(inputs_[i]));
  return types;
}

void Engine::load(const TensorMap* inputs, std::uint64_t opening_bytes) const {
  if (limited_) limited_->load(program_, input_types(inputs), inputs != nullptr, opening_bytes);
}

RunFootprint Engine::footprint(const TensorMap& inputs) const {
  return limited_ ? limited_->footprint(program_, input_types(&inputs)) : RunFootprint();
}

std::int64_t Engine::loaded_weights() const {
  return limited_ ? limited_->residency().loaded_steps() : preloaded_weights_;
}

std::shared_ptr<Engine::Worker> Engine::take_worker() const {
  std::shared_ptr<Worker> worker;
  if (limited_) {
    worker = std::static_pointer_cast<Worker>(limited_->residency().unpark());
  } else if (const std::scoped_lock lock(mutex_); !idle_workers_.empty()) {
    worker = std::move(idle_workers_.back());
    idle_workers_.pop_back();
  }
  return worker ? worker : std::make_shared<Worker>(Worker{Execution(program_)});
}

void Engine::keep_worker(std::shared_ptr<Worker> worker) const {
  if (limited_) return limited_->residency().park(std::move(worker));
  const std::scoped_lock lock(mutex_);
  idle_workers_.push_back(std::move(worker));
}

void Engine::with_worker(const TensorMap& inputs, FunctionRef<void(Worker&)> body) const {
  const auto lend = [&] {
    std::shared_ptr<Worker> worker = take_worker();
    bind_inputs(inputs_, inputs, worker->inputs);
    body(*worker);  // if this throws, the worker is dropped with whatever state it was left in
    keep_worker(std::move(worker));
  };
  if (!limited_) return lend();
  thread_local std::vector<const Tensor*> given;  // which is not read once the run has begun
  bind_inputs(inputs_, inputs, given);
  limited_->run(program_, given, lend);
}

void Engine::run(const TensorMap& inputs, TensorMap& outputs, const Watcher* watcher) const {
  if (&inputs == &outputs) fail("the inputs and the outputs must be different maps");
  with_worker(inputs, [&](Worker& worker) {
    bind_results(outputs_, inputs, outputs, worker.results);
    worker.execution.run(worker.inputs, {pool_, watcher}, worker.results);
  });
}

std::vector<StepTime> Engine::profile(const TensorMap& inputs, int runs) const {
  if (runs < 1) fail("a profile needs at least one run, found {}", runs);
  std::vector<StepTime> times;
  for (const Program::Step& step : program_.steps) {
    times.push_back({step.name, step.op_name, {}, std::numeric_limits<double>::infinity()});
  }
  std::vector<double> seconds(times.size());
  with_worker(inputs, [&](Worker& worker) {
    for (int run = 0; run < runs; ++run) {
      worker.execution.run(worker.inputs, {pool_}, {}, seconds);
      for (std::size_t i = 0; i < times.size(); ++i)
        times[i].seconds = std::min(times[i].seconds, seconds[i]);
    }
    for (std::size_t i = 0; i < times.size(); ++i) worker.execution.describe_step(i, times[i]);
  });
  std::vector<StepTime> run_steps;  // the others only follow shapes, and cost a repeated run nothing
  for (std::size_t i = 0; i < times.size(); ++i) {
    if (program_.steps[i].elements_needed && !program_.steps[i].settled) run_steps.push_back(times[i]);
  }
  return run_steps;
}

}  // namespace bitwright
