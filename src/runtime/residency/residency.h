// Which weights are in memory, for all the engines that have a limit.
//
// Eviction follows the order of execution. Idle engines go first. Within an engine, the weights that go are
// those needed latest, which in a loop over layers are the ones just used. So most layers stay where they
// are, and a run reloads only as much as does not fit. Dropping the least recently used would reload
// everything.
#pragma once

#include <atomic>
#include <chrono>

#include "base/memory_limit.h"
#include "runtime/residency/account.h"
#include "runtime/residency/step_weights.h"

namespace bitwright {

/// One engine's weights. Several threads may use it at once.
class Residency {
 public:
  explicit Residency(std::shared_ptr<MemoryAccount> account);
  Residency(const Residency&) = delete;
  Residency& operator=(const Residency&) = delete;
  ~Residency();

  /// Steps are added in the order of execution, before the first `Turn`.
  StepWeights& add(Node node, std::vector<BoundConstant> constants, int graph);

  /// Whatever loads weights holds one. It puts the limit in force, and waits until the memory that a run
  /// needs is not promised to others. So runs overlap where there is room, and otherwise go in order of
  /// arrival.
  class Turn {
   public:
    enum class Company : std::uint8_t { any, none };

    Turn(Residency& residency, Company company);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Residency& residency_;
    ThreadMemoryLimit limit_;
    std::uint64_t promised_ = 0;
  };

  /// Evicts if the rest of the process has grown. It seldom looks, so every run may call it.
  void follow_process();
  /// Loads one step of each kind, to learn its footprint. It does so once, and needs a turn alone.
  void measure_steps();
  /// The most that loading one step takes, once they are measured.
  std::uint64_t largest_peak() const { return largest_peak_; }
  /// Throws unless the limit has room for the largest step beside `activations` bytes, and is at least
  /// `opening_bytes`. It needs a turn alone.
  void require_room(std::uint64_t activations, std::string_view which_inputs, std::uint64_t opening_bytes);
  /// Sets room aside for that many bytes of activations in every later run.
  void expect_activations(std::uint64_t bytes);
  /// The most that activations could take.
  std::uint64_t room_for_activations() const;
  /// Whether the main graph's weights are all in memory, with room for twice the activations.
  bool has_ample_room() const;
  /// Loads the weights that will be able to stay, from the first step on.
  void fill(ThreadPool& pool);

  /// Loads the step if need be and then, on the other threads of `pool`, the missing steps that follow it.
  std::shared_ptr<LoadedStep> acquire(StepWeights& step, ThreadPool& pool);
  /// Null if it is not in memory.
  static std::shared_ptr<LoadedStep> find(const StepWeights& step);
  /// Says that the step has run, and so will not be needed for longest.
  void passed(const StepWeights& step) { next_.store(step.position + 1, std::memory_order_relaxed); }
  std::int64_t loaded_steps() const;

  /// Keeps an idle execution, with its activations, until it is taken back or evicted.
  void park(std::shared_ptr<void> execution);
  /// Null if there is none.
  std::shared_ptr<void> unpark();

 private:
  class Registry;
  using Garbage = std::vector<std::shared_ptr<void>>;  // to free once the lock is released

  static Registry& registry();

  std::shared_ptr<LoadedStep> load(StepWeights& step);
  std::shared_ptr<LoadedStep> load_together(std::span<StepWeights* const> steps, ThreadPool& pool);
  std::vector<StepWeights*> missing_from(StepWeights& first, std::size_t most, std::uint64_t room);
  void read_ahead(const StepWeights& last);
  StepWeights* needed_latest();
  std::uint64_t evict_step(Garbage& garbage);
  std::uint64_t evict_parked(Garbage& garbage);
  std::uint64_t working_bytes() const { return largest_peak_ + activations_; }

  const std::shared_ptr<MemoryAccount> account_;
  std::vector<std::unique_ptr<StepWeights>> steps_;
  std::atomic<std::size_t> next_ = 0;  // the step that is running, or runs next
  bool is_measured_ = false;
  std::string largest_step_;
  std::atomic<std::uint64_t> largest_peak_ = 0;
  std::atomic<std::uint64_t> activations_ = 0;
  std::atomic<std::uint64_t> fixed_bytes_ = 0;  // of the process, when last measured

  // The registry's lock guards these, and each step's `loaded`.
  int turns_ = 0;
  int last_graph_ = 0;
  std::chrono::steady_clock::time_point measured_at_;
  std::vector<std::shared_ptr<void>> parked_;
};

}  // namespace bitwright
