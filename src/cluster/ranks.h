// The processes that share a job. Every rank runs the same code, and makes the same calls here in the same
// order. Without a cluster there is one rank, and each call returns at once.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "bitwright/detail/cluster.h"
#include "cluster/bytes.h"

namespace bitwright {

class Ranks {
 public:
  Ranks() = default;
  /// `cluster` may be null. A rank that waits sleeps, and calls `while_waiting`, which may throw to cancel.
  Ranks(detail::Cluster* cluster, std::function<void()> while_waiting);
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;

  /// Inside a trial (trials.h) a rank is on its own: it is rank 0 of 1.
  int rank() const { return is_alone() ? 0 : cluster_->rank(); }
  int size() const { return is_alone() ? 1 : cluster_->size(); }
  bool is_first() const { return rank() == 0; }
  /// Deals out the items of a stream, such as batches or tensors, in turn.
  bool owns(std::int64_t item) const { return item % size() == rank(); }

  /// Rank 0 gets every rank's bytes, in order of rank. The others get nothing.
  std::vector<Bytes> gather(Bytes own);
  /// Every rank gets rank 0's bytes.
  Bytes broadcast(Bytes first);
  /// Every rank gets every rank's bytes.
  std::vector<Bytes> all_gather(Bytes own);

  /// Throws if another rank has failed, as every call that waits does. For long loops that make no such call.
  void check();

  /// Ends the shared work, before anything is written. Rank 0 goes on as the only rank, so that no other's
  /// death can cut its file short. The others throw `Dismissed`.
  void disband();
  struct Dismissed {};

 private:
  friend class Trials;

  /// A message's last byte. Messages pass only between rank 0 and another.
  enum class Kind : char { gathered, broadcast, assignment, result, finished };

  bool is_alone() const { return cluster_ == nullptr || in_trial_; }
  void send(int to, Kind kind, Bytes bytes);
  void sort_arrivals();
  std::optional<Bytes> poll(int from, Kind kind);
  Bytes await(int from, Kind kind);

  detail::Cluster* cluster_ = nullptr;
  std::function<void()> while_waiting_;
  std::vector<std::deque<Bytes>> arrived_;  // by sender
  bool in_trial_ = false;
};

/// Sleeps between two looks for a message: briefly at first, when one is likeliest, then for longer.
class Backoff {
 public:
  void sleep();

 private:
  std::int64_t slept_microseconds_ = 0;
};

}  // namespace bitwright
