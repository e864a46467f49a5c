#include "runtime/execute/row_chain.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "base/cpu.h"
#include "ops/operands.h"

namespace bitwright {
namespace {

// Every band reads all the weights, and shorter ones would wait for them.
constexpr Index kShortBand = 64;
constexpr Index kTallBand = 128;
// Bands cannot be divided, so there must be enough for the threads to finish together.
constexpr Index kLeastBandsPerThread = 8;

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Shape leading_axes(const Shape& shape) { return sub_shape(shape, 0, std::max<Index>(rank_of(shape) - 1, 0)); }

// 0 for rows so long that no band stays near the core. Their products outweigh their traffic anyway.
Index choose_band_rows(Index rows, Index longest_row_bytes, int threads) {
  const auto l2 = static_cast<Index>(cache_sizes().l2);
  if (rows >= kLeastBandsPerThread * threads * kTallBand && kTallBand * longest_row_bytes <= l2)
    return kTallBand;
  return kShortBand * longest_row_bytes <= 2 * l2 ? kShortBand : 0;
}

}  // namespace

Execution::RowChain::RowChain(std::size_t first, std::size_t end)
    : first_(first), end_(end), one_thread_(std::make_unique<ThreadPool>(1)), op_states_(end - first) {}

bool Execution::RowChain::run(Execution& execution, const RunContext& context,
                              std::span<double> step_seconds) {
  execution_ = &execution;
  const int threads = context.pool.threads();
  const Shape& input = execution_->states_[first_].inputs[0]->shape();
  if (input.size() < 2 ||
      element_count(input, 0, rank_of(input) - 1) < kLeastBandsPerThread * threads * kShortBand)
    return false;
  for (std::size_t i = first_; i < end_; ++i) {
    const Program::Step& step = execution_->program_.steps[i];
    if (execution_->needs_preparing(step, execution_->states_[i]))
      with_context(step.description, [&] { execution_->prepare(step, execution_->states_[i], context); });
  }
  if (is_stale() || seconds_.size() != threads * (end_ - first_)) plan(threads);
  if (band_rows_ == 0) return false;

  const auto start = std::chrono::steady_clock::now();
  place_outputs();
  std::ranges::fill(seconds_, 0);
  std::byte* const scratch = execution_->scratch_.reserve(threads * thread_bytes_);
  context.pool.run(ceil_div(row_count_, band_rows_), [&](Index band, int thread) {
    run_band(band, thread, scratch + thread * thread_bytes_, !step_seconds.empty());
  });
  if (!step_seconds.empty()) share_time(seconds_since(start), step_seconds);
  return true;
}

bool Execution::RowChain::is_stale() const {
  return std::any_of(&execution_->states_[first_], &execution_->states_[end_ - 1] + 1,
                     [&](const StepState& state) { return state.prepared_at > planned_at_; });
}

void Execution::RowChain::plan(int threads) {
  planned_at_ = 0;  // stays so if a shape rule throws
  seconds_.resize(threads * (end_ - first_));
  band_rows_ = find_rows() ? choose_band_rows(
                                 row_count_, std::ranges::max(rows_, {}, &Rows::row_bytes).row_bytes, threads)
                           : 0;
  if (band_rows_ > 0) {
    values_bytes_ = 0;
    for (Rows& rows : rows_) {
      if (is_inner(rows.slot))
        rows.offset = std::exchange(values_bytes_, values_bytes_ + band_rows_ * rows.row_bytes);
    }
    thread_bytes_ = values_bytes_;
    whole_band_ = prepare_band(band_rows_, threads);
    last_band_ = prepare_band((row_count_ - 1) % band_rows_ + 1, threads);
  }
  planned_at_ = execution_->now_;
}

// Every result must have the first input's rows. So must every other input, unless it is one row for all.
bool Execution::RowChain::find_rows() {
  leading_ = leading_axes(execution_->states_[first_].inputs[0]->shape());
  row_count_ = element_count(leading_);
  rows_.clear();
  const auto take = [&](int slot, bool may_be_shared) {
    if (slot == Program::kOmitted || find(slot) != rows_.end()) return true;
    const Tensor& tensor = execution_->slots_[slot].tensor;
    if (leading_axes(tensor.shape()) != leading_)
      return may_be_shared && element_count(leading_axes(tensor.shape())) == 1;
    rows_.push_back({slot, static_cast<Index>(byte_size(tensor.dtype(), tensor.shape().back()))});
    return tensor.size() > 0 && dtype_bits(tensor.dtype()) >= 8;
  };
  for (std::size_t i = first_; i < end_; ++i) {
    const Program::Step& step = execution_->program_.steps[i];
    const StepState& state = execution_->states_[i];
    if (!state.has_work || !state.unwanted_outputs.empty() ||
        !std::ranges::all_of(step.inputs, [&](int slot) { return take(slot, true); }) ||
        !std::ranges::all_of(step.outputs, [&](int slot) { return take(slot, false); })) {
      return false;
    }
  }
  return true;
}

bool Execution::RowChain::is_inner(int slot) const {
  const std::span steps = std::span(execution_->program_.steps).subspan(first_, end_ - first_);
  const auto lists_it = [&](std::vector<int> Program::Step::* list) {
    return std::ranges::any_of(
        steps, [&](const Program::Step& step) { return std::ranges::count(step.*list, slot) > 0; });
  };
  return lists_it(&Program::Step::outputs) && lists_it(&Program::Step::releases);
}

std::vector<Execution::RowChain::Rows>::const_iterator Execution::RowChain::find(int slot) const {
  return std::ranges::find(rows_, slot, &Rows::slot);
}

Execution::RowChain::Band Execution::RowChain::prepare_band(Index rows, int threads) {
  Band band;
  for (int thread = 0; thread < threads; ++thread) band.threads.push_back(make_operands(rows));
  const RunContext context{*one_thread_};
  for (std::size_t i = 0; i < end_ - first_; ++i) {
    Inputs inputs(band.threads[0].inputs[i], context, op_states_[i]);
    band.steps.push_back(execution_->program_.steps[first_ + i].op->prepare(inputs));
    const auto scratch_bytes = static_cast<Index>(band.steps.back().scratch_bytes);
    thread_bytes_ = std::max(thread_bytes_, values_bytes_ + round_up(scratch_bytes, kCacheLine));
  }
  return band;
}

// The tensors keep their ranks, so that what broadcast against them still does.
Execution::RowChain::Operands Execution::RowChain::make_operands(Index rows) const {
  Operands operands;
  for (const Rows& value : rows_) {
    const Tensor& whole = execution_->slots_[value.slot].tensor;
    const Shape shape = joined({Shape(leading_.size() - 1, 1), {rows, whole.shape().back()}});
    operands.rows.emplace_back(whole.dtype(), shape, nullptr);
  }
  for (std::size_t i = first_; i < end_; ++i) {
    const Program::Step& step = execution_->program_.steps[i];
    std::vector<const Tensor*>& inputs = operands.inputs.emplace_back(execution_->states_[i].inputs);
    for (std::size_t j = 0; j < inputs.size(); ++j) {
      if (const auto found = find(step.inputs[j]); found != rows_.end())
        inputs[j] = &operands.rows[found - rows_.begin()];
    }
    std::vector<Tensor*>& outputs = operands.outputs.emplace_back();
    for (const int slot : step.outputs) outputs.push_back(&operands.rows[find(slot) - rows_.begin()]);
  }
  return operands;
}

// All at once, and before anything is released, since the steps now overlap in time.
void Execution::RowChain::place_outputs() {
  for (std::size_t i = first_; i < end_; ++i) {
    const Program::Step& step = execution_->program_.steps[i];
    for (const Tensor* input : execution_->states_[i].inputs) {
      if (input != nullptr) input->bytes();  // a cache's view becomes dense here, and not on several threads
    }
    for (std::size_t j = 0; j < step.outputs.size(); ++j) {
      if (!find(step.outputs[j])->offset) execution_->place_output(step, execution_->states_[i], j);
    }
  }
}

void Execution::RowChain::run_band(Index index, int thread, std::byte* scratch, bool is_timed) {
  const Index first_row = index * band_rows_;
  Band& band = first_row + band_rows_ < row_count_ ? whole_band_ : last_band_;
  Operands& operands = band.threads[thread];
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    const Rows& rows = rows_[i];
    operands.rows[i].data_ = rows.offset
                                 ? scratch + *rows.offset
                                 : execution_->slots_[rows.slot].tensor.bytes() + first_row * rows.row_bytes;
  }
  for (std::size_t i = 0; i < band.steps.size(); ++i) {
    const auto start = is_timed ? std::chrono::steady_clock::now() : std::chrono::steady_clock::time_point();
    const Program::Step& step = execution_->program_.steps[first_ + i];
    const FloatScope floats(step.denormals);
    with_context(step.description, [&] {
      band.steps[i].run({operands.inputs[i], operands.outputs[i], *one_thread_, scratch + values_bytes_});
    });
    if (is_timed) seconds_[thread * band.steps.size() + i] += seconds_since(start);
  }
}

void Execution::RowChain::share_time(double seconds, std::span<double> step_seconds) const {
  const std::span<double> own = step_seconds.subspan(first_, end_ - first_);
  const double total = std::reduce(seconds_.begin(), seconds_.end());
  std::ranges::fill(own, 0);
  for (std::size_t i = 0; i < seconds_.size(); ++i) own[i % own.size()] += seconds * seconds_[i] / total;
}

}  // namespace bitwright
