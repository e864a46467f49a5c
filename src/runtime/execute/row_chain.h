// Neighbouring steps that each work on every row by itself, such as a transformer's from one attention to the
// next. With many rows, a thread takes a band of them through all the steps. What lies between the steps then
// stays in its cache, and the threads meet once. The bits are the same.
#pragma once

#include "runtime/execute/execution.h"

namespace bitwright {

class Execution::RowChain {
 public:
  /// Of the steps [first, end), which all work on rows.
  RowChain(std::size_t first, std::size_t end);

  std::size_t first() const { return first_; }
  std::size_t end() const { return end_; }

  /// Runs the steps and returns true, or leaves them to be run one by one. Their values are not released.
  bool run(Execution& execution, const RunContext& context, std::span<double> step_seconds);

 private:
  /// A value that has a row for each of the chain's.
  struct Rows {
    int slot;
    Index row_bytes;
    std::optional<Index> offset;  ///< in a thread's memory, if nothing outside the chain reads it
  };

  /// The steps' operands as one thread has them, for one height of band.
  struct Operands {
    std::vector<Tensor> rows;
    std::vector<std::vector<const Tensor*>> inputs;
    std::vector<std::vector<Tensor*>> outputs;
  };

  /// The steps, prepared for one height of band.
  struct Band {
    std::vector<Prepared> steps;
    std::vector<Operands> threads;
  };

  bool is_stale() const;
  void plan(int threads);
  bool find_rows();
  bool is_inner(int slot) const;
  std::vector<Rows>::const_iterator find(int slot) const;
  Band prepare_band(Index rows, int threads);
  Operands make_operands(Index rows) const;
  void place_outputs();
  void run_band(Index index, int thread, std::byte* scratch, bool is_timed);
  void share_time(double seconds, std::span<double> step_seconds) const;

  Execution* execution_ = nullptr;  // of the present run; an execution can move
  std::size_t first_;
  std::size_t end_;
  std::unique_ptr<ThreadPool> one_thread_;
  std::vector<std::any> op_states_;

  Time planned_at_ = 0;
  Shape leading_;  // all but the last axis, of every value in `rows_`
  Index row_count_ = 0;
  Index band_rows_ = 0;  // 0 if the shapes do not allow bands
  std::vector<Rows> rows_;
  Band whole_band_;
  Band last_band_;
  Index values_bytes_ = 0;  // of a thread's memory; its steps' scratch follows
  Index thread_bytes_ = 0;
  std::vector<double> seconds_;  // [thread][step]
};

}  // namespace bitwright
