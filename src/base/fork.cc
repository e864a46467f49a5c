#include "base/fork.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

namespace bitwright {
namespace {

// The threads in a `ForkDelay`, and the gate that keeps more from entering. Entering takes no lock unless a
// fork is under way, since every run does it.
std::atomic<int> delaying_threads = 0;
std::atomic<bool> is_forking = false;
std::mutex fork_gate;
thread_local int delays_of_thread = 0;

std::atomic<int> forks_so_far = 0;

struct ProcessLock {
  std::mutex* mutex;
  void (*in_child)();
};

std::mutex process_locks_mutex;

std::vector<ProcessLock>& process_locks() {
  static auto& locks = *new std::vector<ProcessLock>;  // a program may fork while it exits
  return locks;
}

int own_delay() { return delays_of_thread > 0 ? 1 : 0; }

// The delays must end first, as their threads may need the locks.
void before_fork() {
  fork_gate.lock();
  is_forking = true;
  while (delaying_threads > own_delay()) std::this_thread::sleep_for(std::chrono::microseconds(100));
  process_locks_mutex.lock();
  for (const ProcessLock& lock : process_locks()) lock.mutex->lock();
}

void after_fork() {
  for (const ProcessLock& lock : process_locks()) lock.mutex->unlock();
  process_locks_mutex.unlock();
  is_forking = false;
  fork_gate.unlock();
}

void after_fork_in_child() {
  ++forks_so_far;
  delaying_threads = own_delay();
  for (const ProcessLock& lock : process_locks()) {
    if (lock.in_child != nullptr) lock.in_child();
  }
  after_fork();
}

[[maybe_unused]] const int fork_handlers_added = pthread_atfork(before_fork, after_fork, after_fork_in_child);

}  // namespace

int fork_count() { return forks_so_far.load(std::memory_order_relaxed); }

ForkDelay::ForkDelay() {
  if (delays_of_thread++ > 0) return;
  for (++delaying_threads; is_forking; ++delaying_threads) {
    --delaying_threads;
    const std::scoped_lock until_it_is_over(fork_gate);
  }
}

ForkDelay::~ForkDelay() {
  if (--delays_of_thread == 0) --delaying_threads;
}

void lock_during_forks(std::mutex& mutex, void (*in_child)()) {
  const std::scoped_lock lock(process_locks_mutex);
  process_locks().push_back({&mutex, in_child});
}

}  // namespace bitwright
