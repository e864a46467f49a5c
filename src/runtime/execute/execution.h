// One thread of control running a Program, with the memory and the prepared steps that it keeps between runs.
//
// Shapes: a step is prepared again only when the type of an input has changed, or the elements of an input
// that its shape rule looked at. So one mechanism serves fixed shapes, shapes that differ from call to call,
// and shapes that depend on data.
//
// Memory: the program knows when each value dies. A value takes the best-fitting free block, and remembers
// it. Blocks only grow, and there are as many as there are values alive at once, so a run with the shapes of
// the run before replays the same choices and allocates nothing.
#pragma once

#include "base/memory.h"
#include "bitwright/detail/profile.h"
#include "runtime/execute/program.h"

namespace bitwright {

using detail::StepTime;

/// Whether this thread is in a run whose weights may have to be loaded or evicted on its way. Whoever keeps
/// the run within a memory limit sets it.
bool& run_is_short_of_memory();

class Execution {
 public:
  explicit Execution(const Program& program);
  Execution(Execution&& other) noexcept;
  ~Execution();

  /// `inputs` and `results` are in the order of the program's. If there are `results`, each gets its output,
  /// in its own memory if that has the right type and shape; they must not overlap the inputs. If
  /// `step_seconds` is not empty, it gets each step's time.
  void run(std::span<const Tensor* const> inputs, const RunContext& context,
           std::span<Tensor* const> results = {}, std::span<double> step_seconds = {});

  /// A view that lasts until the next run. It may be a view of an input.
  const Tensor& output(std::size_t i) const { return slots_[program_.outputs[i]].tensor; }
  /// Fills in the step's shape and work, as they were in the last run.
  void describe_step(std::size_t step, StepTime& record) const;

 private:
  class RowChain;

  using Time = std::uint64_t;  // counts changes; 0 is never
  static constexpr int kNoBlock = -1;
  static constexpr std::size_t kNoOutput = -1;

  struct Slot {
    Tensor tensor;
    Time type_changed = 1;
    Time elements_changed = 1;
    int block = kNoBlock;
    int last_block = kNoBlock;
    std::size_t output = kNoOutput;  // its place among the program's outputs
    Buffer own_memory;               // for a value that outlasts the run
  };

  struct Block {
    Buffer memory;
    int users = 0;
  };

  struct StepState {
    Prepared prepared;
    bool has_work = false;
    Time prepared_at = 0;
    Time ran_at = 0;
    std::vector<std::size_t> values_used;
    std::vector<const Tensor*> inputs;
    std::vector<Tensor*> outputs;
    std::vector<Tensor> unwanted_outputs;
    std::any op_state;
  };

  static void point_at(Tensor& tensor, const Tensor& source);
  /// Whether a caller's tensor can be overwritten with the value.
  static bool can_take(const Tensor& result, const Tensor& value);

  void find_chains();
  void run_steps(const RunContext& context, std::span<double> step_seconds);
  void set_type(Slot& slot, DType dtype, const Shape& shape);
  void run_step(const Program::Step& step, StepState& state, const RunContext& context);
  bool needs_preparing(const Program::Step& step, const StepState& state) const;
  bool is_up_to_date(const Program::Step& step, const StepState& state) const;
  void prepare(const Program::Step& step, StepState& state, const RunContext& context);
  void place_output(const Program::Step& step, const StepState& state, std::size_t i);
  void release(const Program::Step& step);
  std::byte* result_memory(std::size_t i);
  int choose_block(std::size_t bytes, int preferred);

  const Program& program_;
  Time now_ = 1;
  std::vector<Slot> slots_;
  std::vector<StepState> states_;
  std::vector<RowChain> chains_;  // in order
  std::vector<Block> blocks_;
  Buffer scratch_;
  std::span<Tensor* const> results_;  // of the present run
  std::vector<Recycler> recyclers_;   // for each output
};

}  // namespace bitwright
