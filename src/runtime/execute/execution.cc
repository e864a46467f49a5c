#include "runtime/execute/execution.h"

#include <algorithm>
#include <chrono>

#include "runtime/execute/row_chain.h"
#include "runtime/execute/step_work.h"

namespace bitwright {

bool& run_is_short_of_memory() {
  thread_local bool is_short = false;
  return is_short;
}

Execution::Execution(const Program& program)
    : program_(program),
      slots_(program.value_count),
      states_(program.steps.size()),
      recyclers_(program.outputs.size()) {
  for (std::size_t i = 0; i < program.outputs.size(); ++i) slots_[program.outputs[i]].output = i;
  for (const auto& [value, tensor] : program.constants) slots_[value].tensor = tensor;
  for (std::size_t i = 0; i < states_.size(); ++i) {
    for (const int value : program.steps[i].inputs) {
      states_[i].inputs.push_back(value == Program::kOmitted ? nullptr : &slots_[value].tensor);
    }
  }
  find_chains();
}

Execution::Execution(Execution&& other) noexcept = default;
Execution::~Execution() = default;

void Execution::find_chains() {
  constexpr std::size_t kLongestChain = 8;  // each step's result takes room in the cache
  const auto can_join = [&](std::size_t i) {
    const Program::Step& step = program_.steps[i];
    return step.works_on_rows && step.elements_needed && !step.settled;
  };
  for (std::size_t first = 0, end = 0; first < states_.size(); first = end = std::max(end, first + 1)) {
    while (end < std::min(states_.size(), first + kLongestChain) && can_join(end)) ++end;
    if (end - first > 1) chains_.emplace_back(first, end);
  }
}

void Execution::run(std::span<const Tensor* const> inputs, const RunContext& context,
                    std::span<Tensor* const> results, std::span<double> step_seconds) {
  const FloatScope standard_floats;
  for (Block& block : blocks_) block.users = 0;
  results_ = results;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    Slot& slot = slots_[program_.inputs[i]];
    set_type(slot, inputs[i]->dtype(), inputs[i]->shape());
    point_at(slot.tensor, *inputs[i]);
    slot.elements_changed = ++now_;
  }
  run_steps(context, step_seconds);
  // Views, constants and settled values were not computed in their results' memory.
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (detail::is_cache_view(output(i)) && !can_take(*results[i], output(i))) {
      *results[i] = output(i);
      continue;
    }
    std::byte* const target = result_memory(i);
    if (target != output(i).bytes()) std::copy_n(output(i).bytes(), output(i).byte_size(), target);
  }
}

void Execution::run_steps(const RunContext& context, std::span<double> step_seconds) {
  using Clock = std::chrono::steady_clock;
  // A chain needs all its steps' weights at once.
  auto chain = run_is_short_of_memory() ? chains_.end() : chains_.begin();
  for (std::size_t i = 0; i < states_.size();) {
    if (chain != chains_.end() && chain->first() == i) {
      const std::size_t end = chain->end();
      if ((chain++)->run(*this, context, step_seconds)) {
        while (i < end) release(program_.steps[i++]);
        continue;
      }
    }
    const Program::Step& step = program_.steps[i];
    const Clock::time_point start = step_seconds.empty() ? Clock::time_point() : Clock::now();
    with_context(step.description, [&] { run_step(step, states_[i], context); });
    release(step);
    if (!step_seconds.empty()) step_seconds[i] = std::chrono::duration<double>(Clock::now() - start).count();
    ++i;
  }
}

void Execution::release(const Program::Step& step) {
  for (const int value : step.releases) {
    const int block = std::exchange(slots_[value].block, kNoBlock);
    if (block != kNoBlock) --blocks_[block].users;
  }
}

void Execution::point_at(Tensor& tensor, const Tensor& source) {
  tensor.data_ = source.data_;
  tensor.cache_ = source.cache_;
  tensor.is_result_ = source.is_result_;
}

bool Execution::can_take(const Tensor& result, const Tensor& value) {
  return result.dtype() == value.dtype() && result.shape() == value.shape() && !result.cache_;
}

std::byte* Execution::result_memory(std::size_t i) {
  const Tensor& like = output(i);
  Tensor& result = *results_[i];
  if (!can_take(result, like)) {
    const std::shared_ptr<std::byte> memory = recyclers_[i].take(like.byte_size());
    result = Tensor(like.dtype(), like.shape(), memory.get(), memory);
    result.is_result_ = true;
  }
  return result.bytes();
}

void Execution::describe_step(std::size_t step, StepTime& record) const {
  describe_work(program_.steps[step], states_[step].prepared, states_[step].inputs, record);
}

void Execution::set_type(Slot& slot, DType dtype, const Shape& shape) {
  if (slot.tensor.dtype() == dtype && slot.tensor.shape() == shape) return;
  slot.tensor = Tensor(dtype, shape, nullptr);
  slot.type_changed = slot.elements_changed = ++now_;
}

void Execution::run_step(const Program::Step& step, StepState& state, const RunContext& context) {
  if (needs_preparing(step, state)) prepare(step, state, context);
  if (!step.elements_needed || is_up_to_date(step, state)) return;
  state.ran_at = 0;
  for (std::size_t i = 0; i < step.outputs.size(); ++i) place_output(step, state, i);
  if (state.has_work) {
    std::byte* const scratch = scratch_.reserve(state.prepared.scratch_bytes);
    const FloatScope floats(step.denormals);
    state.prepared.run({state.inputs, state.outputs, context.pool, scratch, context.watcher});
  }
  state.ran_at = now_;
}

bool Execution::needs_preparing(const Program::Step& step, const StepState& state) const {
  const auto type_is_newer = [&](int value) {
    return value != Program::kOmitted && slots_[value].type_changed > state.prepared_at;
  };
  const auto elements_are_newer = [&](std::size_t input) {
    return slots_[step.inputs[input]].elements_changed > state.prepared_at;
  };
  return state.prepared_at == 0 || state.prepared.lent || std::ranges::any_of(step.inputs, type_is_newer) ||
         std::ranges::any_of(state.values_used, elements_are_newer);
}

bool Execution::is_up_to_date(const Program::Step& step, const StepState& state) const {
  const auto is_newer = [&](int value) {
    return value != Program::kOmitted && slots_[value].elements_changed > state.ran_at;
  };
  return step.settled && state.ran_at != 0 &&
         (step.reads_shape_only || std::ranges::none_of(step.inputs, is_newer));
}

void Execution::prepare(const Program::Step& step, StepState& state, const RunContext& context) {
  state.prepared_at = state.ran_at = 0;  // stays so if the shape rule throws
  Inputs inputs(state.inputs, context, state.op_state);
  state.prepared = step.op->prepare(inputs);
  state.values_used = inputs.values_used();
  state.has_work = state.prepared.has_work();

  const std::vector<TensorType>& types = state.prepared.outputs;
  if (types.size() < step.outputs.size()) fail("output {} is not supported", types.size());
  state.outputs.clear();
  state.unwanted_outputs.resize(types.size() - step.outputs.size());
  for (std::size_t i = 0; i < types.size(); ++i) {
    if (i < step.outputs.size()) {
      set_type(slots_[step.outputs[i]], types[i].dtype, types[i].shape);
      state.outputs.push_back(&slots_[step.outputs[i]].tensor);
    } else {
      state.outputs.push_back(&state.unwanted_outputs[i - step.outputs.size()]);
      *state.outputs.back() = Tensor(types[i].dtype, types[i].shape);
    }
  }
  state.prepared_at = now_;
}

void Execution::place_output(const Program::Step& step, const StepState& state, std::size_t i) {
  Slot& slot = slots_[step.outputs[i]];
  slot.elements_changed = ++now_;
  slot.tensor.cache_.reset();
  if (state.prepared.lent) {
    slot.block = kNoBlock;
    point_at(slot.tensor, (*state.prepared.lent)[i]);
  } else if (state.prepared.is_view()) {
    slot.block = slots_[step.inputs[0]].block;
    slot.tensor.data_ = slots_[step.inputs[0]].tensor.bytes();
  } else if (step.settled) {
    slot.tensor.data_ = slot.own_memory.reserve(slot.tensor.byte_size());
  } else if (slot.output != kNoOutput && !results_.empty()) {
    slot.block = kNoBlock;
    slot.tensor.data_ = result_memory(slot.output);
  } else {
    slot.block = slot.last_block = choose_block(slot.tensor.byte_size(), slot.last_block);
    slot.tensor.data_ = blocks_[slot.block].memory.data();
  }
  if (slot.block != kNoBlock) ++blocks_[slot.block].users;
}

int Execution::choose_block(std::size_t bytes, int preferred) {
  const auto capacity = [&](int block) { return blocks_[block].memory.capacity(); };
  if (preferred != kNoBlock && blocks_[preferred].users == 0 && capacity(preferred) >= bytes &&
      blocks_[preferred].memory.data() != nullptr) {
    return preferred;
  }
  // The smallest free block that fits; failing that, the largest free one.
  int best = kNoBlock;
  for (int block = 0; block < std::ssize(blocks_); ++block) {
    if (blocks_[block].users != 0) continue;
    const bool better = best == kNoBlock || (capacity(best) < bytes ? capacity(block) > capacity(best)
                                                                    : capacity(block) >= bytes &&
                                                                          capacity(block) < capacity(best));
    if (better) best = block;
  }
  if (best == kNoBlock) {
    best = static_cast<int>(blocks_.size());
    blocks_.emplace_back();
  }
  // Growing by a quarter at least spares a cache that gains one token a call from moving on every call.
  const std::size_t had = capacity(best);
  blocks_[best].memory.reserve(had >= bytes ? had : std::max(bytes, had + had / 4));
  return best;
}

}  // namespace bitwright
