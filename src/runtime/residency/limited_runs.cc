#include "runtime/residency/limited_runs.h"

#include "base/at_scope_end.h"
#include "runtime/execute/execution.h"
#include "runtime/residency/activations.h"
#include "runtime/residency/streamed_op.h"

namespace bitwright {
namespace {

using Company = Residency::Turn::Company;

}  // namespace

LimitedRuns::LimitedRuns(Graph& graph, std::shared_ptr<MemoryAccount> account, ThreadPool& pool)
    : residency_(std::move(account)), pool_(pool) {
  stream_weights(graph, residency_);
}

void LimitedRuns::load(const Program& program, const std::vector<TensorType>& inputs, bool are_given,
                       std::uint64_t opening_bytes) {
  const Residency::Turn turn(residency_, Company::none);
  check(program, inputs, are_given, opening_bytes);
  residency_.fill(pool_);
}

RunFootprint LimitedRuns::footprint(const Program& program, const std::vector<TensorType>& inputs) {
  const Residency::Turn turn(residency_, Company::none);
  residency_.measure_steps();
  return {residency_.largest_peak(), activation_bytes(program, inputs, pool_)};
}

void LimitedRuns::run(const Program& program, std::span<const Tensor* const> inputs,
                      FunctionRef<void()> body) {
  const bool is_checked = surely_fits(inputs);
  const Residency::Turn turn(residency_, is_checked ? Company::any : Company::none);
  if (!is_checked) {
    std::vector<TensorType> types;
    for (const Tensor* input : inputs) types.push_back(type_of(*input));
    check(program, types, true, 0);
  }
  residency_.follow_process();
  const bool outer = std::exchange(run_is_short_of_memory(), !residency_.has_ample_room());
  const AtScopeEnd restore([&] { run_is_short_of_memory() = outer; });
  body();
}

// A decoder's inputs grow on every call, and checking costs as much as preparing a run. So inputs pass
// unchecked while there is ample room even for activations that grow with their square, as attention's may.
bool LimitedRuns::surely_fits(std::span<const Tensor* const> inputs) {
  const std::scoped_lock lock(mutex_);
  if (!checked_inputs_) return false;
  double growth = 1;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Shape& now = inputs[i]->shape();
    const Shape& then = (*checked_inputs_)[i].shape;
    if (now.size() != then.size()) return false;
    double product = 1;
    for (std::size_t axis = 0; axis < now.size(); ++axis)
      product *=
          std::max(static_cast<double>(now[axis]) / std::max(static_cast<double>(then[axis]), 1.0), 1.0);
    growth = std::max(growth, product);
  }
  if (growth == 1) return true;
  const double most = growth * growth * static_cast<double>(checked_activations_);
  if (4 * most > static_cast<double>(residency_.room_for_activations())) return false;
  residency_.expect_activations(static_cast<std::uint64_t>(most));
  return true;
}

void LimitedRuns::check(const Program& program, const std::vector<TensorType>& inputs, bool are_given,
                        std::uint64_t opening_bytes) {
  while (residency_.unpark()) {  // their blocks were sized for other inputs
  }
  residency_.measure_steps();
  const std::uint64_t activations = activation_bytes(program, inputs, pool_);
  residency_.require_room(activations, are_given ? "these inputs" : "the smallest inputs", opening_bytes);
  residency_.expect_activations(activations);
  const std::scoped_lock lock(mutex_);
  // Free sizes of 1 may not even run, and then say nothing of other inputs.
  if (are_given) checked_inputs_ = inputs;
  checked_activations_ = activations;
}

}  // namespace bitwright
