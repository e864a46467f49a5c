#include "runtime/engine.h"

#include <algorithm>
#include <limits>

#include "runtime/lower.h"

namespace bitwright {
namespace {

bool fits(const Tensor& tensor, const ValueInfo& declared) {
  if (tensor.dtype() != declared.dtype) return false;
  const auto allows = [](const Dimension& axis, Index size) { return axis.size.value_or(size) == size; };
  return !declared.shape || std::ranges::equal(*declared.shape, tensor.shape(), allows);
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
  return std::less()(a.bytes(), b.bytes() + b.byte_size()) &&
         std::less()(b.bytes(), a.bytes() + a.byte_size());
}

// A caller may pass one run's output back as an input, as with a cache. That tensor is replaced, not
// overwritten.
void bind_results(const std::vector<ValueInfo>& declared, const TensorMap& inputs, TensorMap& outputs,
                  std::vector<Tensor*>& bound) {
  bound.clear();
  for (const ValueInfo& output : declared) {
    Tensor& result = outputs[output.name];
    if (std::ranges::any_of(inputs, [&](const auto& input) { return overlap(input.second, result); }))
      result = {};
    bound.push_back(&result);
  }
}

}  // namespace

Engine::Engine(Graph graph, ThreadPool& pool)
    : inputs_(graph.inputs), outputs_(graph.outputs), program_(lower(std::move(graph))), pool_(pool) {}

void Engine::with_worker(const TensorMap& inputs, FunctionRef<void(Worker&)> body) const {
  std::unique_lock lock(mutex_);
  if (idle_workers_.empty()) idle_workers_.push_back(std::make_unique<Worker>(Worker{Execution(program_)}));
  std::unique_ptr<Worker> worker = std::move(idle_workers_.back());
  idle_workers_.pop_back();
  lock.unlock();
  bind_inputs(inputs_, inputs, worker->inputs);
  body(*worker);  // if this throws, the worker is dropped with whatever state it was left in
  lock.lock();
  idle_workers_.push_back(std::move(worker));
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
