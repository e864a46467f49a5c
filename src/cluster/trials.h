// Numbered pieces of work, divided among the ranks and remembered in a checkpoint.
#pragma once

#include "base/function_ref.h"
#include "cluster/ranks.h"

namespace bitwright {

class Checkpoint;

/// Every rank makes the same calls in the same order, and gets the same results. A job that resumes makes
/// them all again, and those that were recorded return at once. So whatever steers a job must be
/// deterministic, or come from `once`; and no later code may count on a trial having run on this rank.
class Trials {
 public:
  using Run = FunctionRef<Bytes(std::int64_t trial)>;
  using OnProgress = std::function<void(std::string_view stage, std::int64_t done, std::int64_t total)>;

  /// `checkpoint` may be null, and is used on rank 0 alone.
  explicit Trials(Ranks& ranks, Checkpoint* checkpoint = nullptr, OnProgress progress = {})
      : ranks_(ranks), checkpoint_(checkpoint), progress_(std::move(progress)) {}

  Ranks& ranks() const { return ranks_; }

  /// The results of trials 0 to `count` - 1, in order. A result must depend only on the trial's number, not
  /// on which trials ran before it. A rank that is free takes the lowest trial left, so each sees rising
  /// numbers on the calling thread; put long trials first, and work that shares a cache in one trial.
  /// Progress is reported under `stage`. Inside a trial, this is a plain loop.
  std::vector<Bytes> map(std::string_view stage, std::int64_t count, Run run);

  /// For what differs from run to run, such as a time: rank 0 computes it while the others sleep.
  Bytes once(std::string_view stage, FunctionRef<Bytes()> run);

 private:
  class Dealer;

  std::uint64_t next_question(std::string_view stage, std::int64_t count);
  Bytes run_alone(Run run, std::int64_t trial);
  std::vector<Bytes> lead(std::string_view stage, std::uint64_t question, std::int64_t count, Run run);
  void follow(std::string_view stage, std::uint64_t question, Run run);

  Ranks& ranks_;
  Checkpoint* checkpoint_;
  OnProgress progress_;
  std::uint64_t calls_ = 0;
};

}  // namespace bitwright
