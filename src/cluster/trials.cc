#include "cluster/trials.h"

#include <mutex>
#include <thread>

#include "base/error.h"
#include "cluster/checkpoint.h"

namespace bitwright {
namespace {

constexpr std::int64_t kNoMoreTrials = -1;

struct TrialAssignment {
  std::uint64_t question;
  std::int64_t trial;
};

}  // namespace

// Rank 0's book of one `map`. Rank 0 runs trials too, so a second thread answers the others meanwhile. That
// thread alone touches the cluster while it lives.
class Trials::Dealer {
 public:
  Dealer(Trials& trials, std::uint64_t question, std::int64_t count)
      : ranks_(trials.ranks_),
        checkpoint_(trials.checkpoint_),
        question_(question),
        results_(count),
        given_(ranks_.size()) {
    for (std::int64_t trial = 0; trial < count; ++trial) {
      std::optional<Bytes> known =
          checkpoint_ != nullptr ? checkpoint_->find({question, trial}) : std::nullopt;
      if (known) {
        results_[trial] = *std::move(known);
        ++done_;
      } else {
        left_.push_back(trial);
      }
    }
  }

  void start_serving() {
    if (given_.size() > 1) server_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
  }

  /// The next trial to run, if more than `reserve` are left.
  std::optional<std::int64_t> take(std::size_t reserve = 0) {
    const std::scoped_lock lock(mutex_);
    if (left_.size() <= reserve) return std::nullopt;
    const std::int64_t trial = left_.front();
    left_.pop_front();
    return trial;
  }

  void enter(std::int64_t trial, Bytes result) {
    const std::scoped_lock lock(mutex_);
    if (checkpoint_ != nullptr) checkpoint_->record({question_, trial}, result);
    results_[trial] = std::move(result);
    ++done_;
  }

  /// How many results are in. Throws what the other thread met.
  std::int64_t done() {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    return done_;
  }

  std::vector<Bytes> finish() {
    server_ = {};
    done();
    for (int other = 1; other < std::ssize(given_); ++other) assign(other, kNoMoreTrials);
    return std::move(results_);
  }

 private:
  void assign(int other, std::int64_t trial) {
    ranks_.send(other, Ranks::Kind::assignment, to_bytes(TrialAssignment{question_, trial}));
  }

  void serve(const std::stop_token& stop) {
    try {
      for (Backoff backoff; !stop.stop_requested(); backoff.sleep()) {
        ranks_.sort_arrivals();
        for (int other = 1; other < std::ssize(given_); ++other) {
          if (attend_to(other)) backoff = {};
        }
      }
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      failure_ = std::current_exception();
    }
  }

  // Returns whether a result came. Until near the end, a rank holds a spare trial so that it never waits.
  bool attend_to(int other) {
    std::deque<std::int64_t>& given = given_[other];
    std::optional<Bytes> result = given.empty() ? std::nullopt : ranks_.poll(other, Ranks::Kind::result);
    const bool has_result = result.has_value();
    if (result) {
      enter(given.front(), *std::move(result));
      given.pop_front();
    }
    while (given.size() < 2) {
      const std::optional<std::int64_t> trial = take(given.empty() ? 0 : 4 * given_.size());
      if (!trial) break;
      given.push_back(*trial);
      assign(other, *trial);
    }
    return has_result;
  }

  Ranks& ranks_;
  Checkpoint* checkpoint_;
  std::uint64_t question_;
  std::mutex mutex_;  // guards the next four, and the checkpoint
  std::vector<Bytes> results_;
  std::deque<std::int64_t> left_;
  std::int64_t done_ = 0;
  std::exception_ptr failure_;
  std::vector<std::deque<std::int64_t>> given_;  // by rank: the trials whose results are awaited
  std::jthread server_;
};

std::vector<Bytes> Trials::map(std::string_view stage, std::int64_t count, Run run) {
  std::vector<Bytes> results;
  if (ranks_.in_trial_) {
    for (std::int64_t trial = 0; trial < count; ++trial) results.push_back(run(trial));
    return results;
  }
  const std::uint64_t question = next_question(stage, count);
  if (ranks_.is_first()) {
    results = lead(stage, question, count, run);
  } else {
    follow(stage, question, run);
  }
  return ranks_.size() == 1 ? results : from_bytes<std::vector<Bytes>>(ranks_.broadcast(to_bytes(results)));
}

Bytes Trials::once(std::string_view stage, FunctionRef<Bytes()> run) {
  if (ranks_.in_trial_) return run();
  const Checkpoint::Key key{next_question(stage, -1), 0};
  ranks_.gather({});  // so that no rank is still busy while this one measures
  if (!ranks_.is_first()) return ranks_.broadcast({});
  std::optional<Bytes> result = checkpoint_ != nullptr ? checkpoint_->find(key) : std::nullopt;
  if (!result) {
    result = run_alone([&](std::int64_t) { return run(); }, 0);
    if (checkpoint_ != nullptr) checkpoint_->record(key, *result);
  }
  return ranks_.broadcast(*std::move(result));
}

std::uint64_t Trials::next_question(std::string_view stage, std::int64_t count) {
  return Digest().add(to_bytes(calls_++, stage, count)).value();
}

Bytes Trials::run_alone(Run run, std::int64_t trial) {
  ranks_.in_trial_ = true;
  try {
    Bytes result = run(trial);
    ranks_.in_trial_ = false;
    return result;
  } catch (...) {
    ranks_.in_trial_ = false;
    throw;
  }
}

std::vector<Bytes> Trials::lead(std::string_view stage, std::uint64_t question, std::int64_t count, Run run) {
  Dealer dealer(*this, question, count);
  const auto is_finished = [&] {
    const std::int64_t done = dealer.done();
    if (progress_) progress_(stage, done, count);
    return done == count;
  };
  std::optional<std::int64_t> trial = dealer.take();
  dealer.start_serving();
  for (Backoff backoff; !is_finished(); trial = dealer.take()) {
    if (trial) {
      dealer.enter(*trial, run_alone(run, *trial));
    } else {
      backoff.sleep();
    }
  }
  return dealer.finish();
}

void Trials::follow(std::string_view stage, std::uint64_t question, Run run) {
  while (true) {
    const auto assignment = from_bytes<TrialAssignment>(ranks_.await(0, Ranks::Kind::assignment));
    if (assignment.question != question) fail("it has fallen out of step with rank 0, at \"{}\"", stage);
    if (assignment.trial == kNoMoreTrials) return;
    ranks_.send(0, Ranks::Kind::result, run_alone(run, assignment.trial));
    if (progress_) progress_(stage, 0, 0);
  }
}

}  // namespace bitwright
