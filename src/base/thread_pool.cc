#include "base/thread_pool.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <optional>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/float_mode.h"
#include "base/fork.h"
#include "base/machine.h"
#include "base/memory.h"

namespace bitwright {
namespace {

using Clock = std::chrono::steady_clock;
using TaskBody = FunctionRef<void(Index, int)>;

constexpr int kMostThreads = 1024;
constexpr Index kMostTasks = (Index{1} << 31) - 1;  // a share keeps two task numbers in 64 bits
// Long enough to bridge a model's serial steps; waking a sleeper costs 50 microseconds or more.
constexpr std::chrono::microseconds kSpinTime{1000};
// Under a CPU quota that the threads can exhaust, time spent spinning is taken from the work.
constexpr std::chrono::microseconds kRationedSpinTime{50};

// Spins for 5 to 20 microseconds, or until `ready()`.
template <class Ready>
bool spin_briefly(const Ready& ready) {
  for (int i = 0; i < 256; ++i) {
    if (ready()) return true;
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // "yield" takes no time on most cores
#endif
  }
  return false;
}

// Where one thread sleeps. Whoever makes its condition true calls `wake` afterwards. Both that write and the
// condition's read must be sequentially consistent, so that one of the two threads sees the other.
// A sleeper may wake for no reason.
class Bed {
 public:
  template <class Ready>
  void sleep_unless(const Ready& ready) {
    taken_ = 1;
    if (!ready()) futex(FUTEX_WAIT_PRIVATE);
    taken_ = 0;
  }

  void wake() {
    if (taken_ != 0 && taken_.exchange(0) != 0) futex(FUTEX_WAKE_PRIVATE);
  }

 private:
  // Waits while the word is 1, or wakes one thread. std::atomic's own wait yields several times first.
  void futex(int operation) { syscall(SYS_futex, &taken_, operation, 1, nullptr, nullptr, 0); }

  std::atomic<std::uint32_t> taken_ = 0;
};

// The tasks [first, last) that are left of one thread's share.
class Share {
 public:
  void assign(Index first, Index last) { range_.store(pack(first, last), std::memory_order_release); }

  bool has_tasks() const {
    const std::uint64_t range = range_;
    return first_of(range) < last_of(range);
  }

  std::optional<Index> take(bool from_front) {
    std::uint64_t range = range_.load(std::memory_order_relaxed);
    while (true) {
      const Index first = first_of(range);
      const Index last = last_of(range);
      if (first >= last) return std::nullopt;
      const std::uint64_t rest = from_front ? pack(first + 1, last) : pack(first, last - 1);
      if (range_.compare_exchange_weak(range, rest, std::memory_order_acquire)) {
        return from_front ? first : last - 1;
      }
    }
  }

 private:
  static std::uint64_t pack(Index first, Index last) { return first << 32 | last; }
  static Index first_of(std::uint64_t range) { return static_cast<Index>(range >> 32); }
  static Index last_of(std::uint64_t range) { return static_cast<Index>(range & 0xffffffff); }

  std::atomic<std::uint64_t> range_ = 0;
};

// All that passes between the caller and one thread. A fork and join costs what it takes to move cache lines
// between cores, so this is one line. Its neighbour stays empty, as CPUs fetch lines in pairs.
struct alignas(2 * kCacheLine) Desk {
  Share share;
  // Read only after taking a task of the share: the job cannot end, nor another begin, until that is done.
  std::optional<TaskBody> body;
  FloatMode mode{};
  Bed bed;
  std::atomic<Index> finished = 0;  // tasks that this thread has run, of all jobs
  std::atomic<int> cpu = -1;        // where it is running tasks, or -1
};
static_assert(offsetof(Desk, cpu) < kCacheLine);

}  // namespace

class ThreadPool::Crew {
 public:
  explicit Crew(int threads)
      : desks_(threads),
        spin_time_(cpu_quota().value_or(threads) < threads ? kRationedSpinTime : kSpinTime) {}
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  ~Crew() {
    stopping_ = true;
    for (Desk& desk : desks_) desk.bed.wake();
    for (std::thread& worker : workers_) worker.join();
  }

  void start() {
    for (int thread = 1; thread < std::ssize(desks_); ++thread) {
      workers_.emplace_back(&Crew::serve, this, thread);
    }
  }

  bool is_from_before_a_fork() const { return forks_at_start_ != fork_count(); }

  std::exception_ptr run(Index tasks, TaskBody body) {
    deal(tasks, body);
    work(0);
    wait_for_workers();
    if (!failed_.load(std::memory_order_relaxed)) return nullptr;
    failed_ = false;
    return std::exchange(failure_, nullptr);
  }

 private:
  void deal(Index tasks, TaskBody body) {
    const FloatMode mode = current_float_mode();
    const Index threads = std::ssize(desks_);
    dealt_ += tasks;
    for (Index i = threads - 1; i >= 0; --i) {
      Desk& desk = desks_[i];
      desk.body = body;
      desk.mode = mode;
      desk.share.assign(ceil_div(tasks * i, threads), ceil_div(tasks * (i + 1), threads));
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (Index i = 1; i < threads; ++i) {
      if (ceil_div(tasks * i, threads) < ceil_div(tasks * (i + 1), threads)) desks_[i].bed.wake();
    }
  }

  void serve(int thread) {
    Desk& desk = desks_[thread];
    const auto is_called = [&] { return desk.share.has_tasks() || stopping_; };
    while (!stopping_) {
      const auto bedtime = Clock::now() + spin_time_;
      while (!spin_briefly(is_called)) {
        if (Clock::now() > bedtime) {
          desk.bed.sleep_unless(is_called);
          break;
        }
        std::this_thread::yield();
      }
      desk.cpu.store(sched_getcpu(), std::memory_order_relaxed);
      work(thread);
      desk.cpu.store(-1, std::memory_order_relaxed);
    }
  }

  // Its own share from the front, and then the others' from the back.
  void work(int thread) {
    const Index threads = std::ssize(desks_);
    for (Index i = 0; i < threads; ++i) {
      Desk& owner = desks_[thread + i < threads ? thread + i : thread + i - threads];
      Index done = 0;
      while (const std::optional<Index> task = owner.share.take(i == 0)) {
        if (done++ == 0 && thread != 0) set_float_mode(owner.mode);
        try {
          (*owner.body)(*task, thread);  // NOLINT(bugprone-unchecked-optional-access)
        } catch (...) {
          if (!failed_.exchange(true)) failure_ = std::current_exception();
        }
      }
      if (done == 0) continue;
      desks_[thread].finished += done;
      if (thread != 0) callers_bed_.wake();
    }
  }

  // The caller does not yield, which on a busy machine costs a whole time slice. If a task is long overdue,
  // its thread has probably been descheduled; the caller then sleeps, so that the system can move it here.
  void wait_for_workers() {
    const auto all_finished = [&] {
      Index finished = 0;
      for (const Desk& desk : desks_) finished += desk.finished;
      return finished == dealt_;
    };
    if (spin_briefly(all_finished)) return;
    const auto bedtime = Clock::now() + spin_time_ / 2;
    while (!spin_briefly(all_finished)) {
      if (Clock::now() > bedtime || is_in_a_workers_way()) callers_bed_.sleep_unless(all_finished);
    }
  }

  bool is_in_a_workers_way() const {
    const int here = sched_getcpu();
    return here >= 0 && std::ranges::any_of(desks_, [&](const Desk& desk) { return desk.cpu == here; });
  }

  // What the workers read all the time, and is seldom written.
  std::vector<Desk> desks_;
  std::chrono::microseconds spin_time_;
  std::atomic<bool> stopping_ = false;
  Bed callers_bed_;

  alignas(2 * kCacheLine) Index dealt_ = 0;  // tasks of all jobs
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
  int forks_at_start_ = fork_count();
};

// Whoever passes owns the crew until they leave.
struct ThreadPool::Gate {
  // An owner from before a fork does not exist in the child, and would never leave.
  bool try_to_pass() {
    const int forks = fork_count();
    return owners_forks.exchange(forks, std::memory_order_acquire) != forks;
  }
  void leave() { owners_forks.store(kNoOwner, std::memory_order_release); }

  // After a fork the workers' handles cannot be joined, so the crew is leaked.
  void abandon_crew_if_forked() {
    if (crew && crew->is_from_before_a_fork()) std::ignore = crew.release();
  }

  static constexpr int kNoOwner = -1;
  std::atomic<int> owners_forks = kNoOwner;
  std::unique_ptr<Crew> crew;
};

ThreadPool::ThreadPool(int threads, int cpus)
    : threads_(threads == 0 ? available_cores() : threads), cpus_(cpus), gate_(std::make_unique<Gate>()) {
  if (threads < 0 || threads > kMostThreads) {
    fail("threads must be from 1 to {}, or 0 for all cores; found {}", kMostThreads, threads);
  }
}

ThreadPool::~ThreadPool() { gate_->abandon_crew_if_forked(); }

ThreadPool::Crew& ThreadPool::crew() {
  gate_->abandon_crew_if_forked();
  if (!gate_->crew) {
    const int cpus = cpus_ > 0 ? cpus_ : static_cast<int>(allowed_cpus().size());
    auto crew = std::make_unique<Crew>(std::min(threads_, cpus));
    crew->start();
    gate_->crew = std::move(crew);
  }
  return *gate_->crew;
}

void ThreadPool::run(Index tasks, FunctionRef<void(Index, int)> body) {
  if (tasks <= 1 || tasks > kMostTasks || threads_ == 1 || !gate_->try_to_pass()) {
    for (Index task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  std::exception_ptr failure;
  try {
    failure = crew().run(tasks, body);
  } catch (...) {  // the system refused a thread
    failure = std::current_exception();
  }
  gate_->leave();
  if (failure) std::rethrow_exception(failure);
}

void ThreadPool::run_ranges(Index count, Index grain, FunctionRef<void(Index, Index)> body) {
  if (count <= 0) return;
  constexpr Index kRangesPerThread = 4;  // leaves something for an early finisher to take
  Index ranges = std::clamp<Index>(count / std::max<Index>(grain, 1), 1, threads_ * kRangesPerThread);
  if (ranges > threads_) ranges -= ranges % threads_;
  if (threads_ == 1) ranges = 1;
  run(ranges, [&](Index range, int) { body(count * range / ranges, count * (range + 1) / ranges); });
}

}  // namespace bitwright
